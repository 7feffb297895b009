"""Writing a checkpoint that `YOLO(file)` loads. Importing Ultralytics changes global state, so a subprocess does it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import yolov8_lite
from fsod.errors import RunError
from fsod.utils.process import build_module_command
from yolov8_lite.ultralytics_checkpoint import METADATA_KEY, to_ultralytics_key


def save_ultralytics_checkpoint(detector: yolov8_lite.Detector, path: Path) -> None:
    """Write `detector` as an Ultralytics `.pt` file, with Ultralytics' network access disabled."""
    with tempfile.TemporaryDirectory() as directory:
        yolov8_lite.save(detector, source_path := Path(directory, "model.safetensors"))
        environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": directory}
        command = [*build_module_command(__name__), str(source_path), str(path)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RunError(f"Ultralytics could not build the model: {process.stderr.strip().splitlines()[-1]}")


def _convert_checkpoint(source_path: str, target_path: str) -> None:
    from ultralytics.nn.tasks import DetectionModel

    detector = yolov8_lite.load(source_path)
    class_count = len(detector.classes)
    # Ultralytics derives the class branch's width from `nc`, so build it at our width and replace the output layers.
    model = DetectionModel(f"yolov8{detector.scale}.yaml", nc=detector.class_width, verbose=False)
    head = model.model[-1]
    for branch in head.cv3:
        branch[-1] = torch.nn.Conv2d(detector.class_width, class_count, 1)
    head.no += class_count - head.nc
    head.nc = model.yaml["nc"] = class_count
    model.names = dict(enumerate(detector.classes))

    state = {to_ultralytics_key(key): tensor for key, tensor in detector.state_dict().items()}
    state[to_ultralytics_key("detect.bins")] = detector.detect.bins.detach().view(1, -1, 1, 1)
    model.load_state_dict(state)
    train_args = {"task": "detect", "imgsz": detector.image_size_px}
    torch.save({"model": model.eval(), "train_args": train_args, METADATA_KEY: detector.metadata}, target_path)


if __name__ == "__main__":
    _convert_checkpoint(*sys.argv[1:])
