"""Loading and saving a detector, and replacing its classes. A mismatched tensor is an error, and is never skipped."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from yolov8_lite.model import SCALES, Detector
from yolov8_lite.ultralytics_checkpoint import check_architecture, read_ultralytics_checkpoint, to_ultralytics_key

FORMAT_VERSION = 3


class CheckpointError(ValueError):
    """The file is missing, is corrupt, or does not hold a YOLOv8 detector."""


class TransferReport(NamedTuple):
    """What `replace_classes` took from the base model."""

    loaded_keys: list[str]
    new_keys: list[str]
    reused_classes: list[str]  # the classes whose output rows were copied


def load(path: str | os.PathLike[str]) -> Detector:
    """Return a detector in eval mode, from a `.safetensors` file of `save` or from an Ultralytics `.pt` file."""
    path = Path(path)
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file; expected a .safetensors or .pt checkpoint")
    try:
        return _load_safetensors(path) if path.suffix.lower() == ".safetensors" else _load_ultralytics(path)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt archive can raise any exception
        reason = str(error).split("\n")[0].split(". ")[0] or type(error).__name__
        raise CheckpointError(f"{path} is corrupt or is not a YOLOv8 detection checkpoint: {reason}") from error


def save(detector: Detector, path: str | os.PathLike[str]) -> None:
    """Write the weights, classes, image size and `detector.metadata` to a `.safetensors` file."""
    metadata = detector.metadata | {
        "format_version": str(FORMAT_VERSION),
        "classes": json.dumps(detector.classes),
        "imgsz": str(detector.image_size_px),
    }
    tensors = {key: tensor.cpu().contiguous() for key, tensor in detector.state_dict().items()}
    Path(path).write_bytes(safetensors.torch.save(tensors, metadata))


def replace_classes(
    base: Detector, classes: Sequence[str], keep_class_branch: bool = True, seed: int = 0
) -> tuple[Detector, TransferReport]:
    """Return a copy of `base`, in eval mode, that predicts `classes`. New layers are initialized from `seed`.

    With `keep_class_branch`, only the output layers are new, and the rows of classes that `base` has are copied.
    Otherwise the class branches take the default width for the class count, and are reinitialized if it differs.
    """
    detector = Detector(classes, base.scale, base.class_width if keep_class_branch else None, base.image_size_px, seed)
    state = detector.state_dict()
    new_keys = [key for key in state if key.startswith("detect.cls.")]
    if detector.class_width == base.class_width:
        new_keys = [key for key in new_keys if ".output." in key]
    detector.load_state_dict(base.state_dict() | {key: state[key] for key in new_keys})

    base_rows = {name.casefold(): row for row, name in enumerate(base.classes)} if keep_class_branch else {}
    rows = {row: base_rows[name.casefold()] for row, name in enumerate(classes) if name.casefold() in base_rows}
    for key in new_keys if rows else []:
        state[key][list(rows)] = base.get_parameter(key).detach()[list(rows.values())]
    loaded_keys = [key for key in state if key not in new_keys]
    return detector.eval(), TransferReport(loaded_keys, new_keys, [classes[row] for row in rows])


def _load_safetensors(path: Path) -> Detector:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if missing := {"format_version", "classes", "imgsz"} - metadata.keys():
            raise ValueError(f"its metadata lacks {', '.join(sorted(missing))}")
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"format_version {metadata['format_version']} is too new; upgrade fsod-energy")
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    detector = _build_detector(tensors, json.loads(metadata.pop("classes")), int(metadata.pop("imgsz")), str)
    detector.metadata = metadata
    return detector


def _load_ultralytics(path: Path) -> Detector:
    checkpoint = read_ultralytics_checkpoint(path)
    detector = _build_detector(checkpoint.tensors, checkpoint.classes, checkpoint.image_size_px, to_ultralytics_key)
    check_architecture(checkpoint.layers, detector)
    detector.metadata = checkpoint.metadata
    return detector


def _build_detector(
    tensors: Mapping[str, Tensor], classes: list[str], image_size_px: int, to_stored_key: Callable[[str], str]
) -> Detector:
    def get_tensor(key: str) -> Tensor:
        if to_stored_key(key) not in tensors:
            raise ValueError(f"tensor {to_stored_key(key)} is missing")
        return tensors[to_stored_key(key)]

    scales = {scale.widths[0]: name for name, scale in SCALES.items()}
    if (stem_width := len(get_tensor("backbone.p1.conv.weight"))) not in scales:
        raise ValueError(f"its first layer has {stem_width} channels, expected one of {list(scales)}")
    class_width = get_tensor("detect.cls.0.output.weight").shape[1]
    detector = Detector(classes, scales[stem_width], class_width, image_size_px, seed=None)
    state = detector.state_dict()
    for key, target in state.items():
        source = get_tensor(key).flatten() if key == "detect.bins" else get_tensor(key)
        if source.shape != target.shape:
            raise ValueError(f"tensor {key} has shape {list(source.shape)}, expected {list(target.shape)}")
        if not target.copy_(source).isfinite().all():
            raise ValueError(f"tensor {key} contains NaN or infinity")
    if unexpected := sorted(tensors.keys() - set(map(to_stored_key, state))):
        raise ValueError(f"it has {len(unexpected)} unexpected tensors, such as {unexpected[0]}")
    detector.restore_active_levels()
    return detector.eval()
