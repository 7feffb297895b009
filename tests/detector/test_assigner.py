import numpy as np
import pytest
import torch

from yolov8_lite import Targets
from yolov8_lite.assigner import TOP_K, assign_anchors
from yolov8_lite.box_ops import compute_ciou, decode_boxes, make_anchors


@pytest.mark.parametrize("seed", range(12))
def test_assignment_matches_dense_reference(make_outputs, seed):
    outputs, rng = make_outputs(seed, image_count=1), np.random.default_rng(seed)
    corners = rng.uniform(0, 1, (5, 2, 2)) * (96, 64)
    boxes = torch.tensor(np.hstack([corners.min(1), corners.max(1) + 1])).float()
    labels = torch.tensor(rng.integers(0, 3, 5))
    points, strides = make_anchors(outputs)
    predicted = decode_boxes(outputs.box_logits[0], points, strides)
    is_inside = ((points > boxes[:, None, :2]) & (points < boxes[:, None, 2:])).all(2)
    ious = torch.stack([compute_ciou(box.expand_as(predicted), predicted).clamp(min=0) for box in boxes]) * is_inside
    alignments = outputs.class_logits[0].T[labels].sigmoid().sqrt() * ious**6
    top_anchors = (alignments - 1.0 * ~is_inside).argsort(dim=1, descending=True, stable=True)[:, :TOP_K]
    is_selected = torch.zeros_like(is_inside).scatter(1, top_anchors, True) & is_inside
    owners = torch.where(is_selected.sum(0) > 1, ious.argmax(0), is_selected.int().argmax(0))
    expected = {
        (int(owners[anchor]), anchor)
        for anchor in is_selected.any(0).nonzero()[:, 0].tolist()
        if ious[owners[anchor], anchor] > 0
    }

    objects, anchors, scores = assign_anchors(outputs, Targets(torch.zeros(5).long(), labels, boxes))
    assert set(zip(objects[scores > 0].tolist(), anchors[scores > 0].tolist(), strict=True)) == expected
