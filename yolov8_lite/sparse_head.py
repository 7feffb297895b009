"""The fused detection head, evaluated at selected anchors only by sparse im2col convolution."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_lite.box_ops import decode_boxes
from yolov8_lite.model import DFL_BINS, STRIDES, DetectionHead, FeaturePyramid

_ROW_MULTIPLE = 64  # oneDNN compiles a kernel for each new shape
_MAX_SPARSE_FRACTION = 0.08  # of a level's locations; above this, the dense branch is as fast


def predict_candidates(head: DetectionHead, features: FeaturePyramid, min_score: float) -> tuple[Tensor, Tensor]:
    """Return the (M, 4) xyxy boxes and (M, K) scores of one image's anchors that have a score above `min_score`."""
    all_boxes, all_scores = [], []
    for box_branch, class_branch, x, stride in zip(head.box, head.cls, features, STRIDES, strict=False):
        (scores,) = class_branch(x).float().sigmoid()
        locations = (scores.amax(1) > min_score).nonzero()[:, 0]
        if not len(locations):
            box_logits = scores.new_empty(0, 4 * DFL_BINS)
        elif len(locations) < _MAX_SPARSE_FRACTION * len(scores):
            box_logits = _evaluate_branch_at(box_branch, x, locations)
        else:
            box_logits = box_branch(x)[0, locations]
        points = (torch.stack([locations % x.shape[3], locations // x.shape[3]], dim=1) + 0.5) * stride
        all_boxes.append(decode_boxes(box_logits, points, points.new_tensor(stride)))
        all_scores.append(scores[locations])
    return torch.cat(all_boxes), torch.cat(all_scores)


def compute_logits_at(branches: nn.ModuleList, features: FeaturePyramid, images: Tensor, anchors: Tensor) -> Tensor:
    """Return the (M, channels) logits of `branches` for M pairs of image index and anchor index."""
    logits: list[Tensor] = []
    row_indices, level_start = [], 0
    for branch, x in zip(branches, features, strict=False):
        location_count = x.shape[2] * x.shape[3]
        rows = ((anchors >= level_start) & (anchors < level_start + location_count)).nonzero()[:, 0]
        if len(rows) or not logits:
            logits.append(_evaluate_branch_at(branch, x, images[rows] * location_count + anchors[rows] - level_start))
            row_indices.append(rows)
        level_start += location_count
    return torch.cat(logits)[torch.cat(row_indices).argsort()]


def _evaluate_branch_at(branch: Any, x: Tensor, locations: Tensor) -> Tensor:
    """The second 3 x 3 layer needs the first at each location's neighbors, and the first needs `x` at theirs."""
    neighbor_table = _build_neighbor_table(x.shape[0], x.shape[2], x.shape[3], x.device)
    neighbors = neighbor_table[_pad_rows(locations)]
    hidden_locations, hidden_rows = neighbors.clamp(min=0).unique(return_inverse=True)
    input_rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    hidden = _convolve_at(branch.hidden[0], input_rows, neighbor_table[_pad_rows(hidden_locations)])
    hidden = _convolve_at(branch.hidden[1], hidden, torch.where(neighbors >= 0, hidden_rows, -1))
    return F.linear(
        hidden[: len(locations)].float(), branch.output.weight.flatten(1).float(), branch.output.bias.float()
    )


def _convolve_at(layer: Any, rows: Tensor, taps: Tensor) -> Tensor:
    """`taps` is (M, 9): the indices into `rows` for each output, with -1 for zero padding."""
    weight, bias = (tensor.to(rows.dtype) for tensor in layer.get_weight_and_bias())
    patches = F.pad(rows, (0, 0, 1, 0)).index_select(0, taps.flatten() + 1)
    return F.silu(F.linear(patches.view(len(taps), 9 * rows.shape[1]), weight.permute(0, 2, 3, 1).flatten(1), bias))


def _pad_rows(locations: Tensor) -> Tensor:
    return F.pad(locations, (0, -len(locations) % _ROW_MULTIPLE))


@lru_cache(24)
def _build_neighbor_table(batch_size: int, height: int, width: int, device: torch.device) -> Tensor:
    indices = torch.arange(batch_size * height * width, device=device).view(batch_size, height, width)
    return F.pad(indices, (1, 1, 1, 1), value=-1).unfold(1, 3, 1).unfold(2, 3, 1).reshape(-1, 9)
