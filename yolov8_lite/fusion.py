"""Conv-BatchNorm fusion. A fused copy is faster, and has no running statistics that training could change."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_lite.blocks import Conv, Conv2d


class FusedConv(nn.Module):
    """A trainable `Conv` block whose BatchNorm is fused into the weight and bias."""

    def __init__(self, block: Conv) -> None:
        super().__init__()
        source = block.conv
        kernel_size = source.kernel_size[0]
        self.conv = Conv2d(source.in_channels, source.out_channels, kernel_size, source.stride[0], kernel_size // 2)
        self.conv.weight, self.conv.bias = map(nn.Parameter, _fuse_weights(block))

    def forward(self, x: Tensor) -> Tensor:
        needs_grad = torch.is_grad_enabled() and (x.requires_grad or self.conv.weight.requires_grad)
        if needs_grad or type(self.conv) is not Conv2d or not _can_use_onednn(x):
            return F.silu(self.conv(x))
        weight, bias = (tensor.to(x.dtype) for tensor in self.get_weight_and_bias())
        return _run_onednn_conv_silu(x, weight, bias, self.conv.kernel_size[0], self.conv.stride[0])

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the fused (out, in, k, k) weight and (out,) bias."""
        return self.conv.weight, self.get_parameter("conv.bias")

    @torch.no_grad()
    def unfuse_into(self, block: Conv) -> None:
        """Make `block` compute the same function as this module, without changing its running statistics."""
        block.norm.weight.masked_fill_(block.norm.weight.abs() < 1e-6, 1e-6)
        scale, mean = _get_scale_and_mean(block)
        block.conv.weight.copy_(self.conv.weight / scale.view(-1, 1, 1, 1))
        block.norm.bias.copy_(self.get_parameter("conv.bias") + mean * scale)


class FrozenConv(nn.Module):
    """A fused `Conv` block with no parameters. On a CPU, oneDNN runs the convolution and SiLU as one kernel."""

    def __init__(self, block: Conv, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = (tensor.to(dtype) for tensor in _fuse_weights(block))
        self.stride = block.conv.stride[0]
        self._packed_weights: dict[int, Tensor] = {}  # by thread count

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        kernel_size = self.weight.shape[-1]
        if x.requires_grad or not _can_use_onednn(x):
            return F.silu(F.conv2d(x, self.weight, self.bias, self.stride, kernel_size // 2))
        # oneDNN's weight layout depends on the thread count, and it repacks a mismatched layout at every call.
        threads = torch.get_num_threads()
        if threads not in self._packed_weights:
            geometry = _get_geometry(kernel_size, self.stride)
            packed_weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
            self._packed_weights[threads] = packed_weight
        return _run_onednn_conv_silu(x, self._packed_weights[threads], self.bias, kernel_size, self.stride)

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the fused (out, in, k, k) weight and (out,) bias."""
        return self.weight, self.bias


def make_frozen_copy(module: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Return a fused copy of `module` that cannot be trained."""
    fused = _replace_convs(copy.deepcopy(module), lambda block: FrozenConv(block, dtype))
    frozen = fused.requires_grad_(False).to(dtype)
    vars(frozen)["is_frozen"] = True  # `copy_trained_weights` skips it
    return frozen


def make_fused_copy(module: nn.Module) -> nn.Module:
    """Return a fused, trainable copy of `module`."""
    return _replace_convs(copy.deepcopy(module), FusedConv)


@torch.no_grad()
def copy_trained_weights(source: nn.Module, target: nn.Module) -> None:
    """Copy the weights of `source`, a fused or unfused copy of `target`, into `target`. Frozen copies are skipped."""
    if getattr(source, "is_frozen", False):
        return
    if isinstance(source, FusedConv) and isinstance(target, Conv):
        source.unfuse_into(target)
    elif isinstance(source, nn.Conv2d | nn.BatchNorm2d):
        target.load_state_dict(source.state_dict())
    else:
        for name, child in source.named_children():
            copy_trained_weights(child, target.get_submodule(name))


def _can_use_onednn(x: Tensor) -> bool:
    """During export, `x` is a tensor subclass. `torch.compiler.is_exporting` would also affect other threads."""
    return type(x) is Tensor and x.is_cpu and torch.backends.mkldnn.is_available()


def _run_onednn_conv_silu(x: Tensor, weight: Tensor, bias: Tensor, kernel_size: int, stride: int) -> Tensor:
    geometry = _get_geometry(kernel_size, stride)
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "swish", [], "")


def _get_geometry(kernel_size: int, stride: int) -> tuple[list[int], list[int], list[int], int]:
    """Return the padding, stride, dilation and group count."""
    return [kernel_size // 2] * 2, [stride] * 2, [1, 1], 1


def _replace_convs(module: nn.Module, convert: Callable[[Conv], nn.Module]) -> nn.Module:
    if isinstance(module, Conv):
        return convert(module)
    for name, child in module.named_children():
        setattr(module, name, _replace_convs(child, convert))
    return module


def _get_scale_and_mean(block: Conv) -> tuple[Tensor, Tensor]:
    norm = block.norm
    assert norm.running_var is not None and norm.running_mean is not None
    return norm.weight / (norm.running_var + norm.eps).sqrt(), norm.running_mean


@torch.no_grad()
def _fuse_weights(block: Conv) -> tuple[Tensor, Tensor]:
    scale, mean = _get_scale_and_mean(block)
    weight = block.conv.weight * scale.view(-1, 1, 1, 1)
    return weight.contiguous(memory_format=torch.channels_last), block.norm.bias - mean * scale
