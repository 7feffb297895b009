import pytest
import torch

from yolov8_lite import Detector, Outputs


@pytest.fixture
def images():
    return torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def detector():
    """A random detector with calibrated BatchNorm statistics. Without them, its outputs would be only its biases."""
    detector = Detector(["a", "b", "c"]).train()
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.fill_(0.5)
    with torch.no_grad():
        detector(torch.rand(4, 3, 128, 128, generator=torch.Generator().manual_seed(1)))
    return detector.eval()


@pytest.fixture
def make_outputs():
    def make_random_outputs(seed, image_count=2, feature_sizes_hw=((8, 12), (4, 6), (2, 3))):
        generator = torch.Generator().manual_seed(seed)
        anchor_count = sum(height * width for height, width in feature_sizes_hw)
        box_logits = torch.randn(image_count, anchor_count, 4, 16, generator=generator) - 0.6 * torch.arange(16)
        return Outputs(
            box_logits.flatten(2), torch.randn(image_count, anchor_count, 3, generator=generator), feature_sizes_hw
        )

    return make_random_outputs
