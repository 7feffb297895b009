"""The YOLOv8 loss: CIoU and distribution focal loss (DFL) for boxes, and binary cross-entropy (BCE) for classes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yolov8_lite.assigner import Assignment, Targets, assign_anchors
from yolov8_lite.box_ops import compute_ciou, decode_boxes, make_anchors
from yolov8_lite.model import DFL_BINS, DetectionHead, FeaturePyramid, Outputs
from yolov8_lite.sparse_head import compute_logits_at


class Loss(NamedTuple):
    """The unweighted scalar loss terms, each divided by `max(target_score_sum, 1)`."""

    box: Tensor
    cls: Tensor
    dfl: Tensor
    target_score_sum: Tensor

    def sum_weighted(self, box_gain: float = 7.5, cls_gain: float = 0.5, dfl_gain: float = 1.5) -> Tensor:
        """Return the scalar to minimize. The default gains are YOLOv8's."""
        return box_gain * self.box + cls_gain * self.cls + dfl_gain * self.dfl


def compute_loss(
    outputs: Outputs,
    targets: Targets,
    min_side_px: float = 0,
    ignore_regions: Targets | None = None,
    softmax_gain: float = 0,
) -> Loss:
    """Return the loss over all anchors.

    Within `ignore_regions`, the region's class may be present without a label, so it gets no negative gradient.
    `softmax_gain` weights a cross-entropy over classes on the positive anchors, which is added to the class term.
    """
    assignment, class_logits = assign_anchors(outputs, targets, min_side_px), outputs.class_logits.float()
    target_scores, valid_mask = _build_class_targets(outputs, targets, assignment, ignore_regions)
    class_loss = _compute_class_loss(class_logits, target_scores, valid_mask, softmax_gain)
    rows = targets.image_indices[assignment.object_indices] * class_logits.shape[1] + assignment.anchor_indices
    box_logits = outputs.box_logits.flatten(0, 1).index_select(0, rows).float()
    return _add_box_losses(box_logits, class_loss, outputs, targets, assignment)


def compute_sampled_loss(
    head: DetectionHead,
    features: FeaturePyramid,
    outputs: Outputs,
    targets: Targets,
    min_side_px: float,
    ignore_regions: Targets | None,
    softmax_gain: float,
    negatives_per_image: int,
    generator: torch.Generator,
) -> Loss:
    """Return an unbiased estimate of `compute_loss`, by importance sampling of the negative anchors.

    `outputs` is `head(features)` without gradients, and `head` is fused. The head runs again, with gradients, on the
    positives and on negatives sampled in proportion to their scores.
    """
    assignment = assign_anchors(outputs, targets, min_side_px)
    positives = targets.image_indices[assignment.object_indices], assignment.anchor_indices
    target_scores, valid_mask = _build_class_targets(outputs, targets, assignment, ignore_regions)
    scores = outputs.class_logits.float().sigmoid()
    negative_scores = (scores if valid_mask is None else scores * valid_mask).sum(2)
    negative_scores.index_put_(positives, scores.new_zeros(()))
    negative_count = negatives_per_image * len(negative_scores)
    probabilities = (negative_scores * (negative_count / (negative_scores.sum() + 1e-12))).clamp(max=1)
    probabilities[positives] = 1
    uniform = torch.rand(probabilities.shape, generator=generator).to(probabilities.device)
    sampled = (uniform < probabilities).nonzero(as_tuple=True)
    weights = (1 if valid_mask is None else valid_mask[sampled]) / probabilities[sampled][:, None]
    class_logits = compute_logits_at(head.cls, features, *sampled)
    class_loss = _compute_class_loss(class_logits, target_scores[sampled], weights, softmax_gain)
    nan_or_zero = 0 * negative_scores.sum()  # NaN scores are never sampled, but must reach the loss
    box_logits = compute_logits_at(head.box, features, *positives)
    return _add_box_losses(box_logits, class_loss + nan_or_zero, outputs, targets, assignment)


def _compute_class_loss(logits: Tensor, target_scores: Tensor, weights: Tensor | None, softmax_gain: float) -> Tensor:
    """While all scores are low, BCE has almost no gradient on a wrong class. The softmax term supplies one."""
    loss = F.binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="sum")
    if not softmax_gain:
        return loss
    is_positive = target_scores.any(-1)
    return loss + softmax_gain * F.cross_entropy(logits[is_positive], target_scores[is_positive], reduction="sum")


def _build_class_targets(
    outputs: Outputs, targets: Targets, assignment: Assignment, ignore_regions: Targets | None
) -> tuple[Tensor, Tensor | None]:
    """Return the (N, A, K) target scores, and a mask of that shape that is 0 for ignored entries, if there are any."""
    objects, anchors, scores = assignment
    target_scores = torch.zeros_like(outputs.class_logits, dtype=torch.float32)
    target_scores.index_put_((targets.image_indices[objects], anchors, targets.labels[objects]), scores)
    if ignore_regions is None or not len(ignore_regions.labels):
        return target_scores, None
    valid_mask, points = torch.ones_like(target_scores), make_anchors(outputs)[0]
    for image_index, label, region in zip(*ignore_regions, strict=True):
        valid_mask[image_index, ((points >= region[:2]) & (points < region[2:])).all(1), label] = 0
    # A positive anchor is a valid negative for every other class.
    return target_scores, valid_mask.masked_fill_(target_scores.sum(2, keepdim=True) > 0, 1)


def _add_box_losses(
    box_logits: Tensor, class_loss: Tensor, outputs: Outputs, targets: Targets, assignment: Assignment
) -> Loss:
    objects, anchors, weights = assignment
    target_boxes = targets.boxes_xyxy[objects]
    points, strides = (values[anchors] for values in make_anchors(outputs))
    ciou = compute_ciou(decode_boxes(box_logits, points, strides) / strides, target_boxes / strides)
    ciou_loss = (1 - ciou) * weights

    # DFL (Li et al. 2020): the target distribution interpolates linearly between the two nearest bins.
    distances = torch.cat([points - target_boxes[:, :2], target_boxes[:, 2:] - points], dim=1) / strides
    bins = torch.arange(DFL_BINS, device=distances.device)
    target_distributions = (1 - (distances.clamp(0, DFL_BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    dfl = -(target_distributions * box_logits.unflatten(1, (4, DFL_BINS)).log_softmax(2)).sum((1, 2)) / 4 * weights

    normalizer = weights.sum().clamp(min=1)
    return Loss(ciou_loss.sum() / normalizer, class_loss / normalizer, dfl.sum() / normalizer, weights.sum())
