"""Conversion to and from COCO's ground-truth and results formats.

This is the only module with COCO's ids. They start at 1, because pycocotools uses 0 for "unmatched".
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from pydantic import PositiveInt, TypeAdapter

from fsod.structures.boxes import Box
from fsod.structures.dataset import GroundTruth, Sample
from fsod.structures.detections import Detections


class _Image(TypedDict):
    id: int
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _Category(TypedDict):
    id: int
    name: str


class _Annotation(TypedDict):
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int


class _GroundTruth(TypedDict):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


class _Result(TypedDict):
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float
    runner_up: NotRequired[bool]


_GROUND_TRUTH_ADAPTER, _RESULT_ADAPTER = TypeAdapter(_GroundTruth), TypeAdapter(_Result)


def to_coco_ground_truth(ground_truth: GroundTruth) -> dict[str, Any]:
    """Return the contents of a COCO annotation file."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(ground_truth.samples, 1):
        width, height = sample.size_wh or (0, 0)
        images.append({"id": image_id, "file_name": sample.name, "width": width, "height": height})
        for bbox, label, is_crowd in zip(*(array.tolist() for array in sample.to_arrays()), strict=True):
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, "bbox": bbox}
            annotations.append(entry | {"area": bbox[2] * bbox[3], "iscrowd": int(is_crowd)})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(ground_truth.classes)]
    return {"info": {}, "licenses": [], "images": images, "annotations": annotations, "categories": categories}


def parse_coco_ground_truth(content: bytes) -> GroundTruth:
    """Return the inverse of `to_coco_ground_truth`, or raise `ValueError`. The samples have no paths."""
    document = _GROUND_TRUTH_ADAPTER.validate_json(content)
    labels = {category["id"]: label for label, category in enumerate(document["categories"])}
    sizes_wh = {image["id"]: (image["width"], image["height"]) for image in document["images"]}
    boxes: dict[int, list[Box]] = {image_id: [] for image_id in sizes_wh}
    for entry in document["annotations"]:
        if entry["image_id"] not in sizes_wh or entry["category_id"] not in labels:
            raise ValueError(f"no image {entry['image_id']} or no category {entry['category_id']}")
        (x, y, width, height), (image_width, image_height) = entry["bbox"], sizes_wh[entry["image_id"]]
        corners = x / image_width, y / image_height, (x + width) / image_width, (y + height) / image_height
        boxes[entry["image_id"]].append(Box(labels[entry["category_id"]], *corners, bool(entry["iscrowd"])))
    samples = [
        Sample("", image["file_name"], tuple(boxes[image["id"]]), sizes_wh[image["id"]]) for image in document["images"]
    ]
    return GroundTruth([category["name"] for category in document["categories"]], samples)


def round_for_storage(detections: Detections) -> Detections:
    """Return the detections at the precision of a results file, so that metrics can be reproduced from the file."""
    corners = detections.boxes_xyxy.astype(float)
    top_left, size = corners[:, :2].round(2), (corners[:, 2:] - corners[:, :2]).round(2)
    boxes_xyxy = np.hstack([top_left, top_left + size])
    return replace(detections, boxes_xyxy=boxes_xyxy, scores=detections.scores.astype(float).round(6))


def write_coco_results(path: Path, predictions: Sequence[Detections]) -> None:
    """Write a COCO results file. A detection that is not its anchor's top class has `"runner_up": true`."""
    with path.open("w") as file:
        file.write("[")
        separator = ""
        for image_id, detections in enumerate(predictions, 1):
            columns = detections.labels, detections.boxes_xywh, detections.scores, detections.is_top1
            entries = [
                {"image_id": image_id, "category_id": label + 1, "bbox": bbox, "score": score}
                | ({} if is_top1 else {"runner_up": True})
                for label, bbox, score, is_top1 in zip(*(column.tolist() for column in columns), strict=True)
            ]
            if entries:
                file.write(separator + json.dumps(entries, separators=(",", ":"))[1:-1])
                separator = ","
        file.write("]\n")


def read_coco_results(path: Path, ground_truth: GroundTruth) -> list[Detections]:
    """Return one `Detections` per sample of `ground_truth`, from a COCO results file."""

    def to_row(entry: dict[str, Any]) -> tuple[float, ...]:
        result = _RESULT_ADAPTER.validator.validate_python(entry)
        image_index, label = result["image_id"] - 1, result["category_id"] - 1
        return image_index, label, *result["bbox"], result["score"], result.get("runner_up", False)

    if not isinstance(rows := json.loads(path.read_bytes(), object_hook=to_row), list):
        raise ValueError(f"{path} is not a list")
    table = np.array(rows, float).reshape(len(rows), 8)
    if not ((table[:, :2] >= 0) & (table[:, :2] < (len(ground_truth.samples), len(ground_truth.classes)))).all():
        raise ValueError(f"{path} has an image_id or a category_id that the ground truth lacks")
    table = table[np.lexsort((-table[:, 6], table[:, 0]))]
    chunks = np.split(table, np.searchsorted(table[:, 0], range(1, len(ground_truth.samples))))
    return [
        Detections(
            sample.size_wh or (0, 0),
            np.hstack([chunk[:, 2:4], chunk[:, 2:4] + chunk[:, 4:6]]),
            chunk[:, 6],
            chunk[:, 1].astype(int),
            ground_truth.classes,
            is_top1=chunk[:, 7] == 0,
        )
        for sample, chunk in zip(ground_truth.samples, chunks, strict=False)
    ]
