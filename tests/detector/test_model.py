import pytest
import torch

import yolov8_lite
from yolov8_lite import Detector


@pytest.mark.parametrize(
    ("scale", "count"), [("n", 3_157_200), ("s", 11_166_560), ("m", 25_902_640), ("l", 43_691_520), ("x", 68_229_648)]
)
def test_parameter_count_matches_official_model(scale, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Detector(list(map(str, range(80))), scale).parameters()) == count


def test_initialization_depends_only_on_seed():
    rng_state = torch.get_rng_state()
    first, repeated, reseeded = (Detector(["a"], seed=seed).backbone.p1.conv.weight for seed in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, reseeded)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.fixture
def single_level_detector(tmp_path):
    detector = Detector(["a"])
    detector.set_active_levels(1)
    yolov8_lite.save(detector, tmp_path / "model.safetensors")
    return yolov8_lite.load(tmp_path / "model.safetensors")


def test_disabled_levels_are_not_computed_after_loading(single_level_detector, images):
    assert single_level_detector(images).feature_sizes_hw == ((8, 12), (0, 0), (0, 0))


def test_disabled_levels_score_zero_in_other_runtimes(single_level_detector, images):
    single_level_detector.neck.level_count = 3
    assert single_level_detector(images).class_logits[:, 96:].sigmoid().max() < 1e-9


def test_disabled_levels_can_be_enabled(single_level_detector, images):
    single_level_detector.set_active_levels(3)
    assert single_level_detector(images).class_logits[:, 96:].sigmoid().min() > 1e-4


def test_logit_offset_shifts_every_class_logit(detector, images):
    expected = detector(images).class_logits + 1.5
    detector.add_logit_offset(1.5)
    torch.testing.assert_close(detector(images).class_logits, expected)
