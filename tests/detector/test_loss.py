import pytest
import torch

from yolov8_lite import Targets, compute_loss, compute_sampled_loss
from yolov8_lite.assigner import TOP_K
from yolov8_lite.fusion import make_fused_copy

TARGETS = Targets(torch.tensor([0, 1]), torch.tensor([2, 0]), torch.tensor([[0.0, 0, 60, 64], [20, 0, 96, 64]]))
IGNORE_REGIONS = Targets(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.0, 0, 50, 64]]))


@pytest.mark.parametrize("boxes", [[], [[1.0, 1, 2, 2]]], ids=["no box", "box without an anchor"])
def test_image_without_positives_has_only_class_loss(make_outputs, boxes):
    outputs, zeros = make_outputs(0), torch.zeros(len(boxes)).long()
    outputs.class_logits.requires_grad_()
    loss = compute_loss(outputs, Targets(zeros, zeros, torch.tensor(boxes).reshape(-1, 4)))
    loss.sum_weighted().backward()
    assert loss.box == loss.dfl == 0
    assert (outputs.class_logits.grad > 0).all()


def test_ignore_regions_reduce_class_loss(make_outputs):
    outputs = make_outputs(0)
    assert compute_loss(outputs, TARGETS, ignore_regions=IGNORE_REGIONS).cls < compute_loss(outputs, TARGETS).cls


@pytest.mark.parametrize("level_count", [1, 2, 3])
def test_sampled_loss_has_dense_gradient_if_all_anchors_are_sampled(detector, images, level_count):
    detector.set_active_levels(level_count)
    network = make_fused_copy(detector)
    features = network.neck(network.backbone(images))
    with torch.no_grad():
        detached_outputs = network.detect(features)
    dense = compute_loss(network.detect(features), TARGETS, 16, IGNORE_REGIONS, 1)
    sampled = compute_sampled_loss(
        network.detect, features, detached_outputs, TARGETS, 16, IGNORE_REGIONS, 1, 10**12, torch.Generator()
    )
    for weight in (network.backbone.p1.conv.weight, network.detect.cls[0].hidden[0].conv.weight):
        expected, actual = (
            torch.autograd.grad(loss.sum_weighted(), weight, retain_graph=True)[0] for loss in (dense, sampled)
        )
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_softmax_term_favors_true_class_on_positive_anchors_only(make_outputs):
    outputs = make_outputs(0, image_count=1)
    outputs.class_logits.requires_grad_()
    targets = Targets(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.0, 0, 32, 64]]))
    term = compute_loss(outputs, targets, softmax_gain=1).cls - compute_loss(outputs, targets).cls
    gradient = torch.autograd.grad(term, outputs.class_logits)[0][0]
    is_affected = gradient.abs().sum(1) > 1e-4
    assert 0 < is_affected.sum() <= TOP_K
    assert (gradient[is_affected].sign() == torch.tensor([1, -1, 1])).all()
