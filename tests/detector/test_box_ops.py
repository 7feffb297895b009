import pytest
import torch
from torchvision.ops import complete_box_iou

from yolov8_lite import Outputs, decode_detections
from yolov8_lite.box_ops import compute_ciou


def test_ciou_matches_torchvision():
    corners = torch.rand(2, 50, 2, 2, generator=torch.Generator().manual_seed(0)) * 100
    first, second = torch.cat([corners.amin(2), corners.amax(2) + 1], dim=2)
    torch.testing.assert_close(compute_ciou(first, second), complete_box_iou(first, second).diagonal())


@pytest.fixture
def outputs():
    """Three adjacent anchors in the first image, whose boxes extend by 5 strides. The second image is empty."""
    box_logits, class_logits = torch.zeros(2, 3, 4, 16), torch.full((2, 3, 2), -20.0)
    box_logits[..., 5] = 50
    class_logits[0, [0, 1, 2], [0, 0, 1]] = torch.tensor([0.6, 0.9, 0.5]).logit()
    return Outputs(box_logits.flatten(2), class_logits, ((1, 3), (0, 0), (0, 0)))


def test_decode_detections_suppresses_overlaps_within_each_class(outputs):
    detections, empty = decode_detections(outputs)
    expected = {
        "boxes": torch.tensor([[-28.0, -36, 52, 44], [-20, -36, 60, 44]]),
        "scores": torch.tensor([0.9, 0.5]),
        "labels": torch.tensor([0, 1]),
    }
    torch.testing.assert_close(detections, expected)
    assert empty["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "count"), [({"min_score": 0.55}, 1), ({"iou_threshold": 0.9}, 3), ({"max_detections": 1}, 1)]
)
def test_decode_detections_applies_options(outputs, options, count):
    assert len(decode_detections(outputs, **options)[0]["scores"]) == count
