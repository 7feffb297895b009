"""The metadata and tensor layout of exported models, which follow the conventions of Ultralytics' YOLOv8 exports."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import ConfigDict, field_validator

from fsod.config.validation import Fraction, ImageSize, Options
from fsod.errors import InputError
from fsod.records.model_metadata import ModelMetadata

METADATA_FILE = "metadata.yaml"  # in an OpenVINO directory
# The tensor with the raw logits of one branch ("box" or "cls") and pyramid level. Stored exports have these names.
HEAD_OUTPUT_NAME = "/network/detect/{branch}.{level}/output/Conv_output_0"
_LONG_SIDE_KEY = "long_side"  # our `imgsz`; the key `imgsz` holds the input's height and width


class ExportInfo(NamedTuple):
    """What an export states about its model."""

    classes: list[str]
    imgsz: int
    metadata: ModelMetadata


class _PublicEntries(Options):
    """The entries that other programs read and that users may edit. They override those in `ModelMetadata`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    names: list[str] | dict[int, str]
    thresholds: dict[str, Fraction] | None = None
    pixel_range: tuple[float, float] | None = None
    imgsz: tuple[int, int] | None = None
    long_side: ImageSize | None = None

    @property
    def classes(self) -> list[str]:
        return cast(list[str], self.names)  # `_order_names` converts a mapping

    @field_validator("names")
    @classmethod
    def _order_names(cls, names: list[str] | dict[int, str]) -> list[str]:
        by_label = names if isinstance(names, dict) else dict(enumerate(names))
        if sorted(by_label) != list(range(len(set(by_label.values())))):
            raise ValueError("it should have one unique name for each label from 0")
        return [by_label[label] for label in range(len(by_label))]


def is_export(path: Path) -> bool:
    """Return whether `path` is an ONNX file or an OpenVINO directory."""
    return path.suffix.lower() == ".onnx" or (path / METADATA_FILE).is_file()


def build_export_metadata(info: ExportInfo, input_wh: tuple[int, int]) -> dict[str, Any]:
    """Return the metadata entries of an export."""
    return {
        "names": dict(enumerate(info.classes)),
        "imgsz": list(input_wh[::-1]),
        "stride": 32,
        "batch": 1,
        "task": "detect",
        "channels": 3,
        _LONG_SIDE_KEY: info.imgsz,
        "thresholds": json.dumps(info.metadata.thresholds),
        "pixel_range": json.dumps(info.metadata.pixel_range),
    } | info.metadata.to_file_metadata()


def parse_export(
    entries: Mapping[str, Any], input_shape: list[Any], output_shape: list[Any], path: Path
) -> tuple[ExportInfo, tuple[int, int]]:
    """Return an export's description and its input (width, height), or raise `InputError` if it is not YOLOv8's."""
    if (
        len(input_shape) != 4
        or input_shape[:2] != [1, 3]
        or not all(isinstance(size, int) and size > 0 for size in input_shape)
    ):
        raise InputError(f"{path}: the input shape is {input_shape}; export it with the fixed shape [1, 3, H, W]")
    public = _parse_public_entries(entries, path)
    classes, input_wh = public.classes, (input_shape[3], input_shape[2])
    if len(output_shape) != 3 or output_shape[1] != 4 + len(classes):
        raise InputError(
            f"{path}: the output shape is {output_shape}, expected [1, {4 + len(classes)}, anchors] for its `names`"
        )
    if public.imgsz not in (None, input_wh[::-1]):
        raise InputError(f"{path}: `imgsz` must be the input's {input_shape[2:]}; export it with --input-size instead")
    metadata = ModelMetadata.from_file_metadata(entries)
    metadata.thresholds = _resolve_thresholds(public, metadata.thresholds, path)
    if "pixel_range" in entries:
        metadata.pixel_range = public.pixel_range
    return ExportInfo(classes, public.long_side or max(input_wh), metadata), input_wh


def _parse_public_entries(entries: Mapping[str, Any], path: Path) -> _PublicEntries:
    """ONNX metadata holds only strings, which are JSON or Python literals."""

    def parse_literal(value: Any) -> Any:
        for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
            with suppress(ValueError, SyntaxError):
                return parse(value)
        return value

    try:
        values = {key: parse_literal(entries[key]) for key in _PublicEntries.model_fields if key in entries}
        return _PublicEntries.parse_values(**{"names": None} | values)
    except InputError as error:
        raise InputError(f"{path}: its metadata has an {error}") from None


def _resolve_thresholds(public: _PublicEntries, exported: dict[str, float], path: Path) -> dict[str, float]:
    """Return the public thresholds. `exported` has the original names in order, so a renamed class keeps its value."""
    classes, values = public.classes, public.thresholds or {}
    new_names = dict(zip(exported, classes, strict=False))
    if not values.keys() <= new_names.keys():
        new_names |= {name: name for name in classes}
    if unknown_names := values.keys() - new_names.keys():
        raise InputError(f"{path}: `thresholds` has {min(unknown_names)!r}, which is not among its `names`")
    defaults = dict(zip(classes, exported.values(), strict=False))
    return defaults | {new_names[name]: value for name, value in values.items()}


def to_input_array(pixels: np.ndarray) -> np.ndarray:
    """Convert (H, W, 3) uint8 pixels to a (1, 3, H, W) float32 input in [0, 1]."""
    return np.multiply(pixels.transpose(2, 0, 1)[None], np.float32(1 / 255), order="C")


def parse_output(output: np.ndarray, min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the xyxy boxes and the scores of the anchors above `min_score`, from a (1, 4 + K, A) cxcywh output."""
    centers, sizes, scores = np.split(output[0][:, output[0, 4:].max(0) > min_score].T, [2, 4], axis=1)
    return np.hstack([centers - sizes / 2, centers + sizes / 2]), scores
