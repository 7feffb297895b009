"""Anchor points, DFL decoding, CIoU and non-maximum suppression. Boxes are xyxy, in input pixels."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from yolov8_lite.model import DFL_BINS, STRIDES, Outputs


def make_anchors(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """Return the anchor points (A, 2) and their strides (A, 1), in pixels."""
    return _make_anchors(outputs.feature_sizes_hw, outputs.class_logits.device)


@lru_cache(64)
@torch.inference_mode(False)
def _make_anchors(feature_sizes_hw: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    points, strides = [], []
    for (height, width), stride in zip(feature_sizes_hw, STRIDES, strict=True):
        locations = torch.arange(height * width, device=device)
        points.append((torch.stack([locations % width, locations // width], dim=1) + 0.5) * stride)
        strides.append(torch.full((height * width, 1), float(stride), device=device))
    return torch.cat(points), torch.cat(strides)


def decode_boxes(box_logits: Tensor, anchor_points: Tensor, strides: Tensor) -> Tensor:
    """Return (..., 4) boxes from (..., 4 * DFL_BINS) logits. Each side is the expectation of its distribution."""
    bins = torch.arange(float(DFL_BINS), device=box_logits.device)
    distances = box_logits.float().unflatten(-1, (4, DFL_BINS)).softmax(-1) @ bins * strides
    return torch.cat([anchor_points - distances[..., :2], anchor_points + distances[..., 2:]], dim=-1)


def compute_ciou(boxes_a: Tensor, boxes_b: Tensor, eps: float = 1e-7) -> Tensor:
    """Return the (M,) complete IoU (Zheng et al. 2020) between corresponding rows of two (M, 4) tensors."""
    min_a, max_a, min_b, max_b = boxes_a[:, :2], boxes_a[:, 2:], boxes_b[:, :2], boxes_b[:, 2:]
    (width_a, height_a), (width_b, height_b) = (max_a - min_a).unbind(1), (max_b - min_b).unbind(1)
    overlap_width, overlap_height = (max_a.minimum(max_b) - min_a.maximum(min_b)).clamp(min=0).unbind(1)
    intersection = overlap_width * overlap_height
    iou = intersection / (width_a * height_a + width_b * height_b - intersection + eps)
    hull_x2, hull_y2 = (max_a.maximum(max_b) - min_a.minimum(min_b)).square().unbind(1)
    offset_x2, offset_y2 = (min_a + max_a - min_b - max_b).square().unbind(1)
    angle = torch.atan(width_b / (height_b + eps)) - torch.atan(width_a / (height_a + eps))
    aspect_penalty = 4 / math.pi**2 * angle.square()
    alpha = (aspect_penalty / (aspect_penalty - iou + 1 + eps)).detach()
    return iou - (offset_x2 + offset_y2) / 4 / (hull_x2 + hull_y2 + eps) - alpha * aspect_penalty


@torch.no_grad()
def decode_detections(
    outputs: Outputs, min_score: float = 0.25, iou_threshold: float = 0.7, max_detections: int | None = None
) -> list[dict[str, Tensor]]:
    """Decode each anchor's top class and apply per-class NMS.

    Return one dict per image as torchvision does, sorted by score: `boxes` (M, 4), `scores` (M,), `labels` (M,).
    """
    from torchvision.ops import batched_nms  # importing torchvision takes about a second

    anchor_points, strides = make_anchors(outputs)
    detections = []
    for box_logits, class_logits in zip(outputs.box_logits, outputs.class_logits, strict=True):
        scores, labels = class_logits.float().sigmoid().max(1)
        mask = scores > min_score
        boxes = decode_boxes(box_logits[mask], anchor_points[mask], strides[mask])
        scores = scores[mask]
        labels = labels[mask]
        keep = batched_nms(boxes, scores, labels, iou_threshold)[:max_detections]
        detections.append({"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]})
    return detections
