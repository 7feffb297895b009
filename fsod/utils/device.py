"""The device, precision and thread count of PyTorch computations."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from energy.host import count_usable_cores
from fsod.enums import Precision
from fsod.errors import InputError
from fsod.utils.allocator import raise_mmap_threshold
from fsod.utils.threads import SharedContext, parallel_map, single_threaded_opencv


@dataclass(frozen=True)
class DeviceConfig:
    """A resolved device, precision and thread count."""

    device: torch.device
    precision: Precision
    threads: int

    @classmethod
    def from_options(
        cls, device: str = "cpu", precision: Precision = Precision.AUTO, threads: int | None = None
    ) -> DeviceConfig:
        """Return the configuration for this machine. Raise `InputError` if the hardware does not support it."""
        torch_device = torch.device(device)
        is_cpu = torch_device.type == "cpu"
        if not is_cpu and (torch_device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {device} is unavailable: PyTorch finds {torch.cuda.device_count()} GPUs")
        if precision == Precision.BF16 and is_cpu and not _supports_bf16_training():
            raise InputError("--precision bf16 is not supported by this CPU; use fp32")
        if precision == Precision.AUTO:  # plain AVX-512 emulates bf16, which is slower than fp32
            is_native = is_cpu and torch.cpu._is_avx512_bf16_supported() and _supports_bf16_training()
            precision = Precision.BF16 if is_native else Precision.FP32
        return cls(torch_device, precision, threads or count_usable_cores())

    @property
    def dtype(self) -> torch.dtype:
        """The tensor type of `precision`."""
        return torch.bfloat16 if self.precision == Precision.BF16 else torch.float32

    def with_fp32(self) -> DeviceConfig:
        """Return this configuration with fp32 precision."""
        return replace(self, precision=Precision.FP32)

    def to_input_tensor(self, images: np.ndarray) -> torch.Tensor:
        """Convert (N, H, W, 3) uint8 images to a channels-last (N, 3, H, W) tensor in [0, 1]."""
        return torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2).to(self.dtype).div_(255)

    @contextmanager
    def use_threads(self) -> Iterator[None]:
        """Apply the thread count and, on a GPU, deterministic kernels. Restore the caller's settings on exit."""
        raise_mmap_threshold()
        determinism = _deterministic_cuda if self.device.type == "cuda" else nullcontext()
        with _restore_default_thread_count, _restore_thread_count(), single_threaded_opencv, determinism:
            torch.set_num_threads(self.threads)
            yield

    def map_images[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` with one item per core, which scales better than intra-op parallelism."""
        with self.use_threads():
            yield from parallel_map(function, items, self.threads, lambda: set_intra_op_threads(1))


def set_intra_op_threads(count: int) -> None:
    """Set PyTorch's thread count for operations that the calling thread starts."""
    torch.get_num_threads()  # the first call in a thread resets its count
    torch.set_num_threads(count)


def compute_module_sha256(module: torch.nn.Module) -> str:
    """Return the hexadecimal SHA-256 of the names and bytes of all parameters and buffers."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def _restore_thread_count() -> Iterator[None]:
    previous_count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


_restore_default_thread_count = SharedContext(_restore_thread_count)  # new threads start with the last count set


@SharedContext
@contextmanager
def _deterministic_cuda() -> Iterator[None]:
    """By default, cuDNN convolves in TF32, and the backward pass of `index_select` sums in a random order."""
    cudnn, conv = torch.backends.cudnn, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_flags, previous_mode = (cudnn.deterministic, conv.fp32_precision), torch.get_deterministic_debug_mode()
    cudnn.deterministic, conv.fp32_precision = True, "ieee"
    torch.set_deterministic_debug_mode(previous_mode or "warn")
    try:
        yield
    finally:
        cudnn.deterministic, conv.fp32_precision = previous_flags
        torch.set_deterministic_debug_mode(previous_mode)


@cache
def _supports_bf16_training() -> bool:
    """On AVX2-VNNI-2, oneDNN reports bf16 support but has no bf16 backward pass."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    ones = torch.ones(2, 2, 5, 5, dtype=torch.bfloat16)
    try:
        torch.ops.aten.convolution_backward(
            ones, ones, ones, None, [1, 1], [2, 2], [1, 1], False, [0, 0], 1, [True, True, False]
        )
    except RuntimeError:
        return False
    return True
