"""Box matching and mAP through pycocotools.

`COCOeval.evaluate` loops in Python over every detection, although most overlap no object. This module calls
`evaluateImg` and `accumulate` directly, with private attributes set, so the version of pycocotools is pinned.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask
from pycocotools.cocoeval import COCOeval, Params

from fsod.errors import InputError
from fsod.records.schema import COCO_MAX_DETECTIONS, Metrics
from fsod.structures.dataset import GroundTruth
from fsod.structures.detections import Detections

COCO_IOU_THRESHOLDS = tuple(Params("bbox").iouThrs)


class MatchTable(NamedTuple):
    """The D detections of a set of images, matched at T IoU thresholds, and its G objects, which exclude crowds."""

    image_indices: np.ndarray  # (D,)
    labels: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    is_true_positive: np.ndarray  # (D, T)
    is_ignored: np.ndarray  # (D, T): matched to a crowd region
    object_image_indices: np.ndarray  # (G,)
    object_labels: np.ndarray  # (G,)

    def select_rows(self, detection_mask: np.ndarray, object_mask: np.ndarray) -> MatchTable:
        """Return the selected detections and objects."""
        detection_columns = (column[detection_mask] for column in self[:5])
        return MatchTable(*detection_columns, *(column[object_mask] for column in self[5:]))

    def select_class(self, label: int) -> MatchTable:
        """Return the rows of one class."""
        return self.select_rows(self.labels == label, self.object_labels == label)

    def select_images(self, indices: Sequence[int]) -> MatchTable:
        """Return the rows of some images."""
        return self.select_rows(np.isin(self.image_indices, indices), np.isin(self.object_image_indices, indices))


class _QuietEvaluation(COCOeval):
    # Redirecting stdout would affect all threads, so `accumulate` is rebound to globals with a silent `print`.
    silent_globals = COCOeval.accumulate.__globals__ | {"print": lambda *_: None}
    accumulate = FunctionType(COCOeval.accumulate.__code__, silent_globals, argdefs=(None,))


def compute_map(
    ground_truth: GroundTruth, predictions: Sequence[Detections], max_detections: int | None = None
) -> Metrics:
    """Return mAP50-95, mAP50 and per-class AP, equal to those of `COCOeval.summarize`."""
    max_detections = max_detections or get_detection_limit(ground_truth)
    matches = match_predictions(ground_truth, predictions, max_detections)
    return summarize_matches(matches, ground_truth.classes, max_detections)


def get_detection_limit(ground_truth: GroundTruth) -> int:
    """Return COCO's limit per class and image, or twice the largest object count if that count exceeds it."""
    counts = (count for sample in ground_truth.samples for count in Counter(box.label for box in sample.boxes).values())
    max_count = max(counts, default=0)
    return COCO_MAX_DETECTIONS if max_count <= COCO_MAX_DETECTIONS else 2 * max_count


def compute_iou_matrix(
    boxes_xywh: np.ndarray, target_xywh: np.ndarray, is_crowd: np.ndarray | None = None
) -> np.ndarray:
    """Return the (N, M) IoU. For a crowd target, the denominator is the area of the first box."""
    crowd_flags = [False] * len(target_xywh) if is_crowd is None else is_crowd.tolist()
    return np.reshape(mask.iou(boxes_xywh, target_xywh, crowd_flags), (len(boxes_xywh), len(target_xywh)))


def match_boxes(ious: np.ndarray, is_crowd: np.ndarray, iou_thresholds: Sequence[float]) -> np.ndarray:
    """Return the (N, T) index of the target that COCO's greedy matching gives each detection, or -1.

    `ious` is (N, M), with the detections in descending order of score.
    """
    target_indices = np.full((len(ious), len(iou_thresholds)), -1)
    rows = np.flatnonzero(ious.max(1, initial=0) >= iou_thresholds[0])
    if len(rows):
        evaluation: Any = COCOeval(iouType="bbox")
        evaluation.params.iouThrs, evaluation.ious, key = iou_thresholds, {(0, 0): ious[rows]}, (0, 0)
        crowd_flags = enumerate(is_crowd.tolist(), 1)
        targets = [{"id": number, "iscrowd": flag, "ignore": flag, "area": 1} for number, flag in crowd_flags]
        evaluation._gts = {key: targets}
        evaluation._dts = {key: [{"id": row + 1, "score": -row, "area": 1} for row in rows.tolist()]}
        target_indices[rows] = evaluation.evaluateImg(*key, evaluation.params.areaRng[0], len(rows))["dtMatches"].T - 1
    return target_indices


def match_predictions(
    ground_truth: GroundTruth,
    predictions: Sequence[Detections],
    max_detections: int | None = None,
    iou_thresholds: Sequence[float] = COCO_IOU_THRESHOLDS,
) -> MatchTable:
    """Match the best `max_detections` detections of each class and image to the ground truth."""
    tables = []
    for index, (sample, detections) in enumerate(zip(ground_truth.samples, predictions, strict=True)):
        target_xywh, target_labels, is_crowd = sample.to_arrays()
        order = np.lexsort((-detections.scores, detections.labels))
        labels = detections.labels[order]
        order = order[np.arange(len(order)) - np.searchsorted(labels, labels) < (max_detections or len(order))]
        labels, boxes_xywh = detections.labels[order], detections.boxes_xywh[order]

        is_matched, is_ignored = np.zeros((2, len(order), len(iou_thresholds)), bool)
        for label in set(target_labels.tolist()):
            rows, columns = labels == label, target_labels == label
            ious = compute_iou_matrix(boxes_xywh[rows], target_xywh[columns], is_crowd[columns])
            target_indices = match_boxes(ious, is_crowd[columns], iou_thresholds)
            is_matched[rows] = target_indices >= 0
            is_ignored[rows] = is_matched[rows] & is_crowd[columns][target_indices]
        object_labels = target_labels[~is_crowd]
        is_true_positive, image_indices = is_matched & ~is_ignored, np.full(len(order), index)
        detection_columns = image_indices, labels, detections.scores[order], is_true_positive, is_ignored
        tables.append(MatchTable(*detection_columns, np.full(len(object_labels), index), object_labels))
    if not any(len(table.object_labels) for table in tables):
        raise InputError("the evaluated images contain no labelled object of the model's classes; use other images")
    return MatchTable(*map(np.concatenate, zip(*tables, strict=True)))


def summarize_matches(matches: MatchTable, classes: list[str], max_detections: int) -> Metrics:
    """Return mAP50-95, mAP50 and per-class AP from matches at `COCO_IOU_THRESHOLDS`."""
    evaluation: Any = _QuietEvaluation(iouType="bbox")
    params = evaluation.params
    # `accumulate` concatenates the images of a class, so they can be passed as one.
    params.imgIds, params.catIds = [0], list(range(len(classes)))
    params.areaRng, params.maxDets = params.areaRng[:1], [len(matches.scores)]
    evaluation._paramsEval = copy.deepcopy(params)
    evaluation.evalImgs = [
        {
            "dtScores": table.scores,
            "dtMatches": table.is_true_positive.T,
            "dtIgnore": table.is_ignored.T,
            "gtIgnore": np.zeros(len(table.object_labels)),
        }
        for table in map(matches.select_class, range(len(classes)))
    ]
    evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, :, 0, 0]  # (IoU thresholds, recall levels, classes)
    has_objects = precision[0, 0] >= 0
    per_class = {
        name: 100 * float(precision[:, :, label].mean()) if has_objects[label] else None
        for label, name in enumerate(classes)
    }
    map50_95, map50 = precision[:, :, has_objects].mean(), precision[0][:, has_objects].mean()
    return Metrics(map50_95=100 * map50_95, map50=100 * map50, per_class=per_class, max_detections=max_detections)
