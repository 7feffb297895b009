"""The building blocks of YOLOv8. Each maps (N, C, H, W) to (N, C', H', W').

Attribute names are tensor names in stored checkpoints, so they must not change.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv2d(nn.Conv2d):
    """A zero-initialized convolution. It never uses PyTorch's global generator, which all threads share."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def init_weights(self, generator: torch.Generator) -> None:
        """Apply PyTorch's default Kaiming-uniform initialization, sampled from `generator`."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5), generator=generator)
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight[0].numel())
            nn.init.uniform_(self.bias, -bound, bound, generator=generator)


class Conv(nn.Module):
    """Convolution, BatchNorm and SiLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(self.conv(x)))


class Bottleneck(nn.Module):
    """Two 3 x 3 convolutions, with a residual connection if `shortcut` is set."""

    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.first = Conv(channels, channels, 3)
        self.second = Conv(channels, channels, 3)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.shortcut else y


class C2f(nn.Module):
    """A cross-stage partial block. Half of the channels pass `depth` bottlenecks, and all outputs are concatenated."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, shortcut: bool) -> None:
        super().__init__()
        self.hidden_channels = out_channels // 2
        self.expand = Conv(in_channels, 2 * self.hidden_channels)
        self.chain = nn.ModuleList(Bottleneck(self.hidden_channels, shortcut) for _ in range(depth))
        self.merge = Conv((2 + depth) * self.hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.expand(x)]
        x = outputs[0][:, self.hidden_channels :].contiguous(memory_format=torch.channels_last)
        for bottleneck in self.chain:
            x = bottleneck(x)
            outputs.append(x)
        return self.merge(torch.cat(outputs, dim=1))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling: three 5 x 5 max pools in series equal pools of size 5, 9 and 13."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = Conv(channels, channels // 2)
        self.merge = Conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.reduce(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(pyramid, dim=1))
