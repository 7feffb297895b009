"""The YOLOv8 network: backbone, neck and detection head.

In tensor shapes, N is the batch size, A the number of anchors and K the number of classes. Attribute names are tensor
names in stored checkpoints, so they must not change.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_lite.blocks import SPPF, C2f, Conv, Conv2d

MODULE_NAMES = ("backbone", "neck", "detect")
STRIDES = (8, 16, 32)
DFL_BINS = 16  # each box side is a distribution over this many distances, in units of the stride
# Pyramid level -> the modules that only this level and the coarser ones use.
MODULES_BY_LEVEL = {
    1: ("neck.shrink3", "neck.bottom_up4", "detect.box.1", "detect.cls.1"),
    2: ("neck.shrink4", "neck.bottom_up5", "detect.box.2", "detect.cls.2"),
}
_DISABLED_LOGIT = -30.0

type FeaturePyramid = Sequence[Tensor]  # one (N, C, H, W) tensor per level, finest first


class ModelScale(NamedTuple):
    """The width and depth of one YOLOv8 size."""

    widths: tuple[int, int, int, int, int]  # channels at strides 2 to 32
    depth: int  # bottlenecks per C2f block


SCALES = {
    "n": ModelScale((16, 32, 64, 128, 256), 1),
    "s": ModelScale((32, 64, 128, 256, 512), 1),
    "m": ModelScale((48, 96, 192, 384, 576), 2),
    "l": ModelScale((64, 128, 256, 512, 512), 3),
    "x": ModelScale((80, 160, 320, 640, 640), 3),
}


class Outputs(NamedTuple):
    """The raw outputs of the head. Anchors are ordered by level, finest first, and then row-major."""

    box_logits: Tensor  # (N, A, 4 * DFL_BINS)
    class_logits: Tensor  # (N, A, K)
    feature_sizes_hw: tuple[tuple[int, int], ...]  # per level; (0, 0) for a disabled level


class Backbone(nn.Module):
    """CSPDarknet. It maps (N, 3, H, W) images to feature maps at strides 8, 16 and 32."""

    def __init__(self, scale: ModelScale) -> None:
        super().__init__()
        (c1, c2, c3, c4, c5), depth = scale
        self.p1 = Conv(3, c1, 3, stride=2)
        self.p2 = nn.Sequential(Conv(c1, c2, 3, stride=2), C2f(c2, c2, depth, shortcut=True))
        self.p3 = nn.Sequential(Conv(c2, c3, 3, stride=2), C2f(c3, c3, 2 * depth, shortcut=True))
        self.p4 = nn.Sequential(Conv(c3, c4, 3, stride=2), C2f(c4, c4, 2 * depth, shortcut=True))
        self.p5 = nn.Sequential(Conv(c4, c5, 3, stride=2), C2f(c5, c5, depth, shortcut=True), SPPF(c5))

    def forward(self, images: Tensor) -> FeaturePyramid:
        p3 = self.p3(self.p2(self.p1(images)))
        p4 = self.p4(p3)
        return p3, p4, self.p5(p4)


class Neck(nn.Module):
    """A top-down FPN followed by a bottom-up PAN. It returns the finest `level_count` levels."""

    def __init__(self, scale: ModelScale) -> None:
        super().__init__()
        (_, _, c3, c4, c5), depth = scale
        self.level_count = len(STRIDES)
        self.top_down4 = C2f(c5 + c4, c4, depth, shortcut=False)
        self.top_down3 = C2f(c4 + c3, c3, depth, shortcut=False)
        self.shrink3 = Conv(c3, c3, 3, stride=2)
        self.bottom_up4 = C2f(c3 + c4, c4, depth, shortcut=False)
        self.shrink4 = Conv(c4, c4, 3, stride=2)
        self.bottom_up5 = C2f(c4 + c5, c5, depth, shortcut=False)

    def forward(self, features: FeaturePyramid) -> FeaturePyramid:
        p3, p4, p5 = features
        p4 = self.top_down4(torch.cat([F.interpolate(p5, scale_factor=2.0), p4], dim=1))
        p3 = self.top_down3(torch.cat([F.interpolate(p4, scale_factor=2.0), p3], dim=1))
        if self.level_count == 1:
            return (p3,)
        p4 = self.bottom_up4(torch.cat([self.shrink3(p3), p4], dim=1))
        if self.level_count == 2:
            return p3, p4
        p5 = self.bottom_up5(torch.cat([self.shrink4(p4), p5], dim=1))
        return p3, p4, p5


class HeadBranch(nn.Module):
    """The box or class branch of one level. It maps (N, C, H, W) features to (N, H * W, out_channels) logits."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int, initial_bias: float) -> None:
        super().__init__()
        self.hidden = nn.Sequential(Conv(in_channels, hidden_channels, 3), Conv(hidden_channels, hidden_channels, 3))
        self.output = Conv2d(hidden_channels, out_channels, 1)
        self.initial_bias = initial_bias

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x)).permute(0, 2, 3, 1).flatten(1, 2)


class DetectionHead(nn.Module):
    """The anchor-free, decoupled head: one box branch and one class branch per level."""

    def __init__(self, scale: ModelScale, class_count: int, class_width: int) -> None:
        super().__init__()
        widths = scale.widths[2:]
        box_width = max(4 * DFL_BINS, widths[0] // 4)
        # The prior of each level is five objects per 640 px image.
        priors = [math.log(5 / class_count / (640 / stride) ** 2) for stride in STRIDES]
        self.box = nn.ModuleList(HeadBranch(width, box_width, 4 * DFL_BINS, initial_bias=1.0) for width in widths)
        level_arguments = zip(widths, priors, strict=True)
        self.cls = nn.ModuleList(HeadBranch(width, class_width, class_count, prior) for width, prior in level_arguments)
        # The distance of each DFL bin. It is constant, but the official parameter count includes it.
        self.bins = nn.Parameter(torch.arange(float(DFL_BINS)), requires_grad=False)

    def forward(self, features: FeaturePyramid) -> Outputs:
        box_logits = torch.cat([branch(x) for branch, x in zip(self.box, features, strict=False)], dim=1)
        class_logits = torch.cat([branch(x) for branch, x in zip(self.cls, features, strict=False)], dim=1)
        sizes_hw = tuple((x.shape[2], x.shape[3]) for x in features)
        return Outputs(box_logits, class_logits, sizes_hw + ((0, 0),) * (len(STRIDES) - len(sizes_hw)))


class Detector(nn.Module):
    """YOLOv8. It maps (N, 3, H, W) RGB images in [0, 1], with H and W multiples of 32, to `Outputs`.

    The weights are initialized from `seed`, or to zero if `seed` is None, for loading a checkpoint.
    """

    def __init__(
        self,
        classes: Sequence[str],
        scale: str = "n",
        class_width: int | None = None,
        image_size_px: int = 640,
        seed: int | None = 0,
    ) -> None:
        super().__init__()
        self.classes = list(classes)
        self.scale = scale
        self.class_width = class_width or max(SCALES[scale].widths[2], min(len(classes), 100))
        self.image_size_px = image_size_px  # the long side of the training images
        self.metadata: dict[str, str] = {}  # saved and loaded with the weights
        self.backbone = Backbone(SCALES[scale])
        self.neck = Neck(SCALES[scale])
        self.detect = DetectionHead(SCALES[scale], len(classes), self.class_width)
        if seed is not None:
            self._init_weights(torch.Generator().manual_seed(seed))

    def forward(self, images: Tensor) -> Outputs:
        return self.detect(self.neck(self.backbone(images)))

    def get_sequential(self, names: Sequence[str]) -> nn.Sequential:
        """Return the named top-level modules in sequence. They share their parameters with this detector."""
        return nn.Sequential(OrderedDict((name, self.get_submodule(name)) for name in names))

    @torch.no_grad()
    def set_active_levels(self, level_count: int) -> None:
        """Compute only the finest `level_count` levels, and make the others output a score of 0 in any runtime."""
        for level, branch in enumerate(self.detect.cls):
            if level >= level_count or self._is_disabled(level):
                bias = _DISABLED_LOGIT if level >= level_count else cast(HeadBranch, branch).initial_bias
                branch.get_parameter("output.weight").zero_()
                branch.get_parameter("output.bias").fill_(bias)
        self.neck.level_count = level_count

    def restore_active_levels(self) -> None:
        """Set the level count from the weights, after loading a checkpoint that has disabled levels."""
        active_levels = [level for level in range(len(STRIDES)) if not self._is_disabled(level)]
        self.neck.level_count = max(active_levels, default=0) + 1

    @torch.no_grad()
    def add_logit_offset(self, offset: float) -> None:
        """Add `offset` to every class logit, which changes the scores and preserves their order."""
        for branch in self.detect.cls[: self.neck.level_count]:
            branch.get_parameter("output.bias").add_(offset)

    def _is_disabled(self, level: int) -> bool:
        """One disabled row is enough, because a new head may inherit only some rows of a disabled one."""
        weight, bias = (self.detect.cls[level].get_parameter(f"output.{name}") for name in ("weight", "bias"))
        return bool(((bias < _DISABLED_LOGIT / 2) & (weight.flatten(1) == 0).all(1)).any())

    def _init_weights(self, generator: torch.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Conv2d):
                module.init_weights(generator)
        for module in self.modules():
            if isinstance(module, HeadBranch):
                nn.init.constant_(module.get_parameter("output.bias"), module.initial_bias)
