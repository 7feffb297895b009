from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import require_package

import fsod
import yolov8_lite
from benchmarks.ultralytics_baseline import import_offline_yolo
from fsod.media.image import read_image
from fsod.utils.device import compute_module_sha256
from yolov8_lite import CheckpointError, Targets, compute_loss

pytestmark = require_package("ultralytics")

LAYER_MUTATIONS = {
    "the activation of model.0 is ReLU": lambda layers: setattr(layers[0], "act", torch.nn.ReLU()),
    "the activation of model.9.cv1 is Identity": lambda layers: setattr(layers[9].cv1, "act", torch.nn.Identity()),
    "the shortcut of model.2.m.0 is False": lambda layers: setattr(layers[2].m[0], "add", False),
    "epsilon of model.1 is 1e-05": lambda layers: setattr(layers[1].bn, "eps", 1e-5),
    "upsampling of model.10 is bilinear": lambda layers: setattr(layers[10], "mode", "bilinear"),
}


@pytest.fixture
def reference_model(coco_weights):
    with import_offline_yolo() as (yolo, _), torch.no_grad():
        yield yolo(coco_weights).model.float().eval()


@pytest.fixture(scope="module")
def coco_batch(shared):
    """Four 640 x 480 images, and rows of image index, label and normalized corners."""
    samples = fsod.read_dataset(shared / "datasets/coco-val64").splits["val"][:4]
    pixels = np.stack([cv2.resize(read_image(sample.path)[0], (640, 480)) for sample in samples])
    rows = torch.tensor([[index, *box[:5]] for index, sample in enumerate(samples) for box in sample.boxes])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255, rows


def test_outputs_match(reference_model, coco_weights, coco_batch):
    expected, actual = reference_model(coco_batch[0])[1], yolov8_lite.load(coco_weights)(coco_batch[0])
    torch.testing.assert_close(actual.box_logits, expected["boxes"].transpose(1, 2), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(actual.class_logits, expected["scores"].transpose(1, 2), atol=1e-4, rtol=1e-5)


def test_losses_match(reference_model, coco_weights, coco_batch):
    from ultralytics.cfg import get_cfg

    (images, rows), reference_model.args = coco_batch, get_cfg()
    boxes_cxcywh = torch.cat([(rows[:, 2:4] + rows[:, 4:]) / 2, rows[:, 4:] - rows[:, 2:4]], 1)
    expected = reference_model.loss(
        {"img": images, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": boxes_cxcywh}
    )[1]
    targets = Targets(rows[:, 0].long(), rows[:, 1].long(), rows[:, 2:] * torch.tensor([640, 480] * 2))
    loss = compute_loss(yolov8_lite.load(coco_weights)(images), targets, min_side_px=16)
    actual = [7.5 * loss.box.item(), 0.5 * loss.cls.item(), 1.5 * loss.dfl.item()]
    assert actual == pytest.approx([term.item() for term in expected.values()], abs=1e-4)


@pytest.mark.parametrize("message", LAYER_MUTATIONS)
def test_different_architecture_with_same_tensors_is_rejected(reference_model, tmp_path, message):
    LAYER_MUTATIONS[message](reference_model.model)
    torch.save({"model": reference_model}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=message):
        yolov8_lite.load(tmp_path / "model.pt")


def test_checkpoint_may_contain_numpy_values_and_paths(reference_model, coco_weights, tmp_path):
    extras = {"best_fitness": np.float64(0.5), "curve": np.arange(3.0), "root": Path("/somewhere")}
    torch.save({"model": reference_model, "train_args": {"imgsz": np.int64(416)}} | extras, tmp_path / "model.pt")
    detector = yolov8_lite.load(tmp_path / "model.pt")
    assert detector.image_size_px == 416
    assert compute_module_sha256(detector) == compute_module_sha256(yolov8_lite.load(coco_weights))
