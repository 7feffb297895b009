"""Task-aligned assignment of anchors to objects (TOOD, Feng et al. 2021).

It works on a list of (object, anchor inside the object) pairs, so its cost grows with the objects' area and not with
objects x anchors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolov8_lite.box_ops import compute_ciou, decode_boxes, make_anchors
from yolov8_lite.model import STRIDES, Outputs

TOP_K = 10  # positive anchors per object


class Targets(NamedTuple):
    """The M ground-truth objects of a batch."""

    image_indices: Tensor  # (M,) int64
    labels: Tensor  # (M,) int64
    boxes_xyxy: Tensor  # (M, 4) float, in input pixels


class Assignment(NamedTuple):
    """The P positive anchors of a batch. Each tensor is (P,)."""

    object_indices: Tensor
    anchor_indices: Tensor
    target_scores: Tensor  # the soft class target, which also weights the box losses


@torch.no_grad()
def assign_anchors(outputs: Outputs, targets: Targets, min_side_px: float = 0) -> Assignment:
    """Return the `TOP_K` best-aligned anchors of each object.

    For candidate selection, box sides are enlarged to `min_side_px`, so that a tiny box contains an anchor.
    """
    anchor_points, strides = make_anchors(outputs)
    objects, anchors = _find_candidate_pairs(targets.boxes_xyxy, outputs.feature_sizes_hw, min_side_px)
    images = targets.image_indices[objects]
    # A row is one anchor of one image. Each is decoded once, however many objects contain it.
    rows, pair_rows = (images * len(anchor_points) + anchors).unique(return_inverse=True)
    row_anchors = rows % len(anchor_points)
    box_logits = outputs.box_logits.flatten(0, 1).index_select(0, rows)
    predicted_boxes = decode_boxes(box_logits, anchor_points[row_anchors], strides[row_anchors])
    ious = compute_ciou(targets.boxes_xyxy[objects], predicted_boxes[pair_rows]).clamp(min=0)
    alignments = outputs.class_logits[images, anchors, targets.labels[objects]].float().sigmoid().sqrt() * ious**6

    mask = _rank_within_groups(objects, alignments) < TOP_K
    # An anchor that several objects select goes to the object with the highest IoU.
    selection_counts = torch.bincount(pair_rows[mask], minlength=len(rows))[pair_rows]
    conflicts = (selection_counts > 1).nonzero()[:, 0]
    mask[conflicts] = _rank_within_groups(pair_rows[conflicts], ious[conflicts]) == 0

    objects, anchors, ious, alignments = objects[mask], anchors[mask], ious[mask], alignments[mask]
    max_ious, max_alignments = (
        values.new_zeros(len(targets.labels)).scatter_reduce(0, objects, values, "amax")[objects]
        for values in (ious, alignments)
    )
    return Assignment(objects, anchors, alignments * max_ious / (max_alignments + 1e-9))


def _find_candidate_pairs(
    boxes_xyxy: Tensor, feature_sizes_hw: tuple[tuple[int, int], ...], min_side_px: float
) -> tuple[Tensor, Tensor]:
    """Return the object index and the anchor index of every pair whose anchor point lies inside the box."""
    padding = (min_side_px - (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2])).clamp(min=0) / 2
    strides = boxes_xyxy.new_tensor(STRIDES).view(1, 3, 1)
    sizes_wh = torch.tensor(feature_sizes_hw, device=boxes_xyxy.device).flip(1)
    # A window is the rectangle of locations that one box covers on one level.
    start = ((boxes_xyxy[:, :2] - padding)[:, None] / strides + 0.5).floor().long().clamp(min=0)
    end = ((boxes_xyxy[:, 2:] + padding)[:, None] / strides - 0.5).ceil().long().minimum(sizes_wh)
    start, window_wh = start.flatten(0, 1), (end - start).clamp(min=0).flatten(0, 1)

    window_areas, level_areas = window_wh.prod(1), sizes_wh.prod(1)
    windows = torch.repeat_interleave(window_areas)
    offsets = torch.arange(len(windows), device=windows.device) - (window_areas.cumsum(0) - window_areas)[windows]
    levels, widths = windows % 3, window_wh[windows, 0]
    x, y = start[windows, 0] + offsets % widths, start[windows, 1] + offsets // widths
    return windows // 3, (level_areas.cumsum(0) - level_areas)[levels] + y * sizes_wh[levels, 0] + x


def _rank_within_groups(groups: Tensor, values: Tensor) -> Tensor:
    """Return each value's descending rank within its group, from 0."""
    # The bits of a non-negative float sort as the float does, so one integer sort orders by group and value.
    order = ((groups << 32) - values.view(torch.int32)).argsort(stable=True)
    counts = torch.bincount(groups)
    ranks = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[groups[order]]
    return torch.empty_like(ranks).scatter_(0, order, ranks)
