import os
import pickle

import pytest
import torch

import yolov8_lite
from fsod.utils.device import compute_module_sha256
from yolov8_lite import CheckpointError, Detector


class MaliciousPayload:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return os.mkdir, (str(self.marker_path),)


def test_save_and_load_preserve_weights_and_metadata(detector, tmp_path):
    detector.metadata = {"key": "value"}
    yolov8_lite.save(detector, tmp_path / "model.safetensors")
    loaded = yolov8_lite.load(tmp_path / "model.safetensors")
    assert compute_module_sha256(loaded) == compute_module_sha256(detector)
    assert loaded.classes == detector.classes
    assert loaded.metadata["key"] == "value"


def test_replace_classes_reuses_rows_of_known_classes(coco_weights):
    base = yolov8_lite.load(coco_weights)
    detector, transfer = yolov8_lite.replace_classes(base, ["helmet", "Person"])
    assert transfer.reused_classes == ["Person"]
    assert len(transfer.new_keys) == 6
    assert len(transfer.loaded_keys) == 349
    assert torch.equal(detector.detect.cls[1].output.weight[1], base.detect.cls[1].output.weight[0])


def test_replace_classes_can_reinitialize_class_branch(coco_weights):
    detector, transfer = yolov8_lite.replace_classes(
        yolov8_lite.load(coco_weights), list("abcde"), keep_class_branch=False
    )
    assert transfer.new_keys == [key for key in detector.state_dict() if key.startswith("detect.cls.")]
    assert sum(parameter.numel() for parameter in detector.detect.parameters() if parameter.requires_grad) == 752_271


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_pickled_code_is_not_executed(tmp_path, save):
    save({"model": MaliciousPayload(tmp_path / "marker")}, tmp_path / "bad.pt")
    with pytest.raises(CheckpointError):
        yolov8_lite.load(tmp_path / "bad.pt")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("truncated.pt", lambda path, content: path.write_bytes(content[:3_000_000])),
        ("zeroed.pt", lambda path, content: path.write_bytes(content[:3_000_000] + bytes(64) + content[3_000_064:])),
        ("page.safetensors", lambda path, _: path.write_text("<html>")),
        ("linear.pt", lambda path, _: torch.save(torch.nn.Linear(2, 2).state_dict(), path)),
    ],
)
def test_corrupt_file_is_named_in_error(tmp_path, coco_weights, name, write_file):
    write_file(tmp_path / name, coco_weights.read_bytes())
    with pytest.raises(CheckpointError, match=f"{name} is corrupt or is not a YOLOv8"):
        yolov8_lite.load(tmp_path / name)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda detector: delattr(detector.neck, "shrink3"), "neck.shrink3.conv.weight is missing"),
        (lambda detector: detector.register_buffer("extra", torch.ones(1)), "such as extra"),
        (lambda detector: detector.classes.append("b"), "has shape"),
    ],
)
def test_tensor_mismatch_is_rejected(tmp_path, mutate, message):
    detector = Detector(["a"])
    mutate(detector)
    yolov8_lite.save(detector, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        yolov8_lite.load(tmp_path / "model.safetensors")
