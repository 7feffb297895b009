"""Winograd F(4 x 4, 3 x 3) convolution (Lavin and Gray 2016), which needs a quarter of the multiplications.

On AVX2, direct convolution already runs at the CPU's peak rate, so only less arithmetic is faster. The input transform
maps each 6 x 6 tile to 36 components, each component takes one matrix product, and the output transform gives 4 x 4
pixels. Both transforms are sparse matrix products over rows of channels, which `embedding_bag` computes in one pass.
"""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_lite.blocks import Conv2d
from yolov8_lite.fusion import FrozenConv

_TRANSFORMS_1D = {
    "input": [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
              [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
    "output": [[0, 1, 0, 0, 0, 0], [0, 1, 1, 1, 1, 0], [0, 1, -1, 1, -1, 0],
               [0, 1, 2, 4, 8, 0], [0, 1, -2, 4, -8, 0], [0, 0, 0, 0, 1, 0]],
    "filter": [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
               [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
}  # fmt: skip
_TRANSFORMS = {name: torch.kron(*[torch.tensor(rows).float()] * 2) for name, rows in _TRANSFORMS_1D.items()}
_BIAS_COMPONENT = 7  # contributes equally to every output pixel of a tile
_CHUNK_PIXELS = 2 * 80 * 80  # the components of this many pixels fit in the CPU cache
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"

type _TileTransform = Literal["input", "output"]


def enable_winograd(network: nn.Module) -> nn.Module:
    """On an AVX2 CPU, replace the 3 x 3, stride-1 convolutions of `network` in place. Return `network`."""
    if not _IS_AVX2:
        return network
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)):
                setattr(parent, name, _WinogradConv2d(layer))
            elif isinstance(layer, FrozenConv) and (layer.weight.shape[-1], layer.stride) == (3, 1):
                setattr(parent, name, _FrozenWinogradConv(layer))
    return network


class _WinogradConv2d(Conv2d):
    def __init__(self, direct: nn.Conv2d) -> None:
        super().__init__(direct.in_channels, direct.out_channels, 3, padding=1)
        self.weight, self.bias = direct.weight, direct.bias

    def forward(self, x: Tensor) -> Tensor:
        if _is_faster_than_direct(x, self.weight):
            return _WinogradFunction.apply(x, self.weight, self.bias)
        return super().forward(x)


class _FrozenWinogradConv(nn.Module):
    def __init__(self, direct: FrozenConv) -> None:
        super().__init__()
        self._direct, self.get_weight_and_bias = direct, direct.get_weight_and_bias
        self._filters: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.get_weight_and_bias()
        if not _is_faster_than_direct(x, weight):
            return self._direct(x)
        if x.requires_grad:
            return F.silu(_WinogradFunction.apply(x, weight, bias))
        if self._filters is None:
            self._filters = _transform_filters(weight).contiguous()
        return F.silu(_convolve_tiles(x, self._filters, bias), inplace=True)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _convolve_tiles(x, _transform_filters(weight), bias)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """The input gradient is a convolution with flipped filters, and the weight gradient reuses its components."""
        x, weight = context.saved_tensors
        needs_x, needs_weight, needs_bias = context.needs_input_grad
        flipped_filters = _transform_filters(weight.flip(2, 3)).mT if needs_x else None
        grad_filters = x.new_zeros(36, *weight.shape[:2]) if needs_weight else None
        grad_x_chunks, grad_bias = [], x.new_zeros(len(weight))
        for grad_chunk, x_chunk in zip(_split_batch(grad_output), _split_batch(x), strict=True):
            components = _transform_tiles(grad_chunk, "input")
            if grad_filters is not None:
                grad_filters.baddbmm_(components.mT, _transform_tiles(x_chunk, "output"))
            if flipped_filters is not None:
                grad_x_chunks.append(_apply_filters(components, flipped_filters, None, grad_chunk.shape))
            if needs_bias:
                grad_bias += grad_chunk.sum((0, 2, 3))
        grad_weight = None
        if grad_filters is not None:
            taps = _TRANSFORMS["filter"].flip(1).T @ grad_filters.flatten(1)
            grad_weight = taps.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return _concatenate_chunks(grad_x_chunks) if needs_x else None, grad_weight, grad_bias if needs_bias else None


def _is_faster_than_direct(x: Tensor, weight: Tensor) -> bool:
    """With few channels the tile transforms dominate, and with few pixels the filter transform does."""
    batch_size, channels, height, width = x.shape
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and channels >= (32 if needs_grad and weight.requires_grad else 64)
        and batch_size * height * width >= (800 if needs_grad else 200)
        and height * width <= 2 * _CHUNK_PIXELS
    )


def _convolve_tiles(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    chunks = [_apply_filters(_transform_tiles(chunk, "input"), filters, bias, chunk.shape) for chunk in _split_batch(x)]
    return _concatenate_chunks(chunks)


def _split_batch(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(_CHUNK_PIXELS // (x.shape[2] * x.shape[3]), 1))


def _concatenate_chunks(chunks_nhwc: list[Tensor]) -> Tensor:
    return (torch.cat(chunks_nhwc) if len(chunks_nhwc) > 1 else chunks_nhwc[0]).permute(0, 3, 1, 2)


def _transform_filters(weight: Tensor) -> Tensor:
    """Return (36, in, out) components of an (out, in, 3, 3) weight."""
    taps = weight.permute(2, 3, 0, 1)
    return (_TRANSFORMS["filter"] @ taps.reshape(9, -1)).view(36, *taps.shape[2:]).mT


def _transform_tiles(x: Tensor, transform: _TileTransform) -> Tensor:
    """Return (36, tiles, C) components of an (N, C, H, W) tensor."""
    batch_size, channels, height, width = x.shape
    rows = _build_transform_matrix(transform, batch_size, height, width) @ x.permute(0, 2, 3, 1).flatten(0, 2)
    return rows.view(-1, 36, channels).transpose(0, 1)


def _apply_filters(components: Tensor, filters: Tensor, bias: Tensor | None, shape: torch.Size) -> Tensor:
    """Return the (N, H, W, out) result for the components of an input of the given (N, C, H, W) shape."""
    batch_size, _, height, width = shape
    products = components @ filters
    if bias is not None:
        products[_BIAS_COMPONENT] += bias
    rows = _build_transform_matrix("output", batch_size, height, width, transposed=True) @ products.flatten(0, 1)
    return rows.view(batch_size, height, width, -1)


class _CsrMatrix(NamedTuple):
    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    def __matmul__(self, dense: Tensor) -> Tensor:
        rows = dense.detach().contiguous()
        return F.embedding_bag(self.column_indices, rows, self.row_offsets, mode="sum", per_sample_weights=self.values)


@lru_cache(96)
def _build_transform_matrix(
    transform: _TileTransform, batch_size: int, height: int, width: int, transposed: bool = False
) -> _CsrMatrix:
    """Return the matrix from pixels to tile components or, if `transposed`, from components to pixels."""
    components, positions = _TRANSFORMS[transform].nonzero().T
    indices = torch.arange(batch_size * height * width, dtype=torch.int32).view(batch_size, height, width)
    padded = F.pad(indices, (1, 1 + -width % 4, 1, 1 + -height % 4), value=-1)
    pixels = padded.unfold(1, 6, 4).unfold(2, 6, 4).reshape(-1, 36)[:, positions]
    tiles, is_inside = torch.arange(len(pixels))[:, None], pixels >= 0
    values = _TRANSFORMS[transform][components, positions].expand_as(pixels)[is_inside]
    if transposed:
        rows, order = pixels[is_inside].sort(stable=True)
        columns, values, row_count = (components * len(tiles) + tiles)[is_inside][order], values[order], indices.numel()
    else:
        rows, columns, row_count = (tiles * 36 + components)[is_inside], pixels[is_inside], 36 * len(tiles)
    return _CsrMatrix(columns.int(), torch.searchsorted(rows, torch.arange(row_count), out_int32=True), values)
