import pytest
import torch

from yolov8_lite import sparse_head
from yolov8_lite.box_ops import decode_boxes, make_anchors
from yolov8_lite.fusion import make_frozen_copy


@pytest.mark.parametrize("max_sparse_fraction", [0, 1.1], ids=["dense", "sparse"])
@pytest.mark.parametrize("candidate_count", [0, 5, 100])
def test_candidates_match_dense_head(detector, images, monkeypatch, max_sparse_fraction, candidate_count):
    monkeypatch.setattr(sparse_head, "_MAX_SPARSE_FRACTION", max_sparse_fraction)
    network = make_frozen_copy(detector)
    outputs = network(images[:1])
    scores = outputs.class_logits[0].sigmoid().amax(1)
    min_score = 1.00001 * scores.sort(descending=True).values[candidate_count].item()
    boxes, _ = sparse_head.predict_candidates(network.detect, network.neck(network.backbone(images[:1])), min_score)
    expected = decode_boxes(outputs.box_logits[0], *make_anchors(outputs))[scores > min_score]
    assert len(expected) == candidate_count
    torch.testing.assert_close(boxes, expected, atol=0.01, rtol=0)
