"""A model's errors at its thresholds, the confusion matrix, and probable label errors."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from statistics import median
from typing import NamedTuple

import numpy as np

from fsod.evaluation.coco_eval import compute_iou_matrix, match_boxes
from fsod.evaluation.thresholds import MATCH_IOU
from fsod.structures.dataset import GroundTruth, Sample
from fsod.structures.detections import Detections

OVERLAP_IOU = 0.1
_DUPLICATE_LABEL_IOU = 0.9
# A label is questioned only for a class that the model has evidently learned.
_MIN_TRUE_POSITIVES = 3
_MIN_RECALL_FOR_SPURIOUS, _MAX_SCORE_FOR_SPURIOUS = 0.8, 0.01


class Match(NamedTuple):
    """An object and its detection, a missed object (no predicted label), or a false positive (no true label)."""

    image_index: int
    box_xywh: np.ndarray  # the object's, if there is one
    true_label: int | None
    predicted_label: int | None
    score: float  # for a missed object, the highest overlapping score of its class
    overlaps_object: bool = True

    @property
    def is_true_positive(self) -> bool:
        """Whether the object was detected with the right class."""
        return self.true_label == self.predicted_label


class LabelIssue(StrEnum):
    """A probable annotation error."""

    MISSING = "possibly a missing label"
    WRONG_CLASS = "possibly the wrong class"
    SPURIOUS = "possibly a label with no object"
    DUPLICATE = "possibly a duplicate label"


def list_matches(
    ground_truth: GroundTruth, predictions: Sequence[Detections], thresholds: Sequence[float]
) -> list[Match]:
    """Return a `Match` for each object, and for each unmatched detection above its class's threshold."""
    pairs = enumerate(zip(ground_truth.samples, predictions, strict=True))
    return [
        match for index, (sample, detections) in pairs for match in _match_image(index, sample, detections, thresholds)
    ]


def compute_confusion_matrix(matches: Sequence[Match], class_count: int) -> np.ndarray:
    """Return (K + 1, K + 1) counts with true classes as rows. The last row and column are the background."""
    counts = np.zeros((class_count + 1, class_count + 1), int)
    for match in matches:
        row, column = (class_count if label is None else label for label in (match.true_label, match.predicted_label))
        counts[row, column] += 1
    return counts


def find_label_issues(ground_truth: GroundTruth, matches: Sequence[Match]) -> list[tuple[Match, LabelIssue]]:
    """Return duplicate labels, and the errors that the model makes with at least its median true-positive score."""
    counts = compute_confusion_matrix(matches, len(ground_truth.classes))
    learned_labels = np.flatnonzero(counts.diagonal() >= _MIN_TRUE_POSITIVES).tolist()
    median_scores: dict[int | None, float] = {
        label: median(match.score for match in matches if match.is_true_positive and match.true_label == label)
        for label in learned_labels
    }
    high_recall_labels = {
        label for label in learned_labels if counts[label, label] >= _MIN_RECALL_FOR_SPURIOUS * counts[label].sum()
    }

    issues = []
    for index, sample in enumerate(ground_truth.samples):
        boxes_xywh, labels, _ = sample.to_arrays()
        for row in np.flatnonzero(
            (np.tril(compute_iou_matrix(boxes_xywh, boxes_xywh), -1) >= _DUPLICATE_LABEL_IOU).any(1)
        ):
            issues.append((Match(index, boxes_xywh[row], int(labels[row]), None, 0), LabelIssue.DUPLICATE))
    for match in sorted(matches, key=lambda match: -match.score):
        is_confident = match.score >= median_scores.get(match.predicted_label, np.inf)
        if is_confident and match.true_label is None and not match.overlaps_object:
            issues.append((match, LabelIssue.MISSING))
        elif is_confident and match.true_label is not None and not match.is_true_positive:
            issues.append((match, LabelIssue.WRONG_CLASS))
        elif (
            match.predicted_label is None
            and match.true_label in high_recall_labels
            and match.score < _MAX_SCORE_FOR_SPURIOUS
        ):
            issues.append((match, LabelIssue.SPURIOUS))
    return issues


def _match_image(
    image_index: int, sample: Sample, detections: Detections, thresholds: Sequence[float]
) -> Iterator[Match]:
    """Match within each class first, as mAP does, and then match the remainder across classes."""
    target_xywh, target_labels, is_crowd = sample.to_arrays()
    detections = detections[detections.is_top1]
    boxes_xywh, scores, labels = detections.boxes_xywh, detections.scores, detections.labels.tolist()
    ious = compute_iou_matrix(boxes_xywh, target_xywh, is_crowd)
    is_same_class = detections.labels[:, None] == target_labels

    rows, is_missed = np.flatnonzero(scores > np.array(thresholds)[detections.labels]), ~is_crowd
    for is_cross_class in (False, True):
        is_allowed = is_missed if is_cross_class else is_same_class[rows]
        columns = match_boxes(ious[rows] * is_allowed, is_crowd, [MATCH_IOU])[:, 0]
        for row, column in zip(rows, columns, strict=True):
            if column >= 0 and not is_crowd[column]:
                is_missed[column] = False
                yield Match(image_index, target_xywh[column], int(target_labels[column]), labels[row], scores[row])
        rows = rows[columns < 0]
    for row in rows:
        overlaps_object = bool(ious[row].max(initial=0) >= OVERLAP_IOU)
        yield Match(image_index, boxes_xywh[row], None, labels[row], scores[row], overlaps_object)
    for column in np.flatnonzero(is_missed):
        overlapping_scores = scores[is_same_class[:, column] & (ious[:, column] >= OVERLAP_IOU)]
        top_score = overlapping_scores.max(initial=0)
        yield Match(image_index, target_xywh[column], int(target_labels[column]), None, top_score)
