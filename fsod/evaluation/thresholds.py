"""Per-class confidence thresholds, and the precision and recall that they give at IoU 0.5."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fsod.config.settings import DEFAULT_CONFIDENCE
from fsod.evaluation.coco_eval import MatchTable, match_predictions
from fsod.structures.dataset import GroundTruth, collect_labels
from fsod.structures.detections import Detections

MATCH_IOU = 0.5
_CANDIDATE_LOGITS = np.arange(-35, 41) / 10
_CANDIDATES = 1 / (1 + np.exp(-_CANDIDATE_LOGITS))
# Fitted for F1 on the validation splits of the 13 benchmark datasets, with 15 labelled images.
_PRIOR_LOGIT_MEAN, _PRIOR_LOGIT_STD = -0.4, 0.7
_TEMPERATURE_PER_SQRT_OBJECT = 0.2
_PRIOR_OBJECT_COUNT = 60  # the weight of the pooled classes in each class's threshold


class DetectionCounts(NamedTuple):
    """The counts behind micro-averaged precision, recall and F1, which are in percent."""

    true_positives: int
    detections: int
    objects: int

    @property
    def precision(self) -> float:
        """The percentage of detections that are correct."""
        return 100 * self.true_positives / max(self.detections, 1)

    @property
    def recall(self) -> float:
        """The percentage of objects that are detected."""
        return 100 * self.true_positives / max(self.objects, 1)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 200 * self.true_positives / max(self.detections + self.objects, 1)


def select_thresholds(ground_truth: GroundTruth, predictions: Sequence[Detections]) -> dict[str, float]:
    """Return class name -> threshold, or an empty dict if the ground truth has no object."""
    if not collect_labels(ground_truth.samples):
        return {}
    thresholds = optimize_thresholds(match_top1(ground_truth, predictions), len(ground_truth.classes))
    return dict(zip(ground_truth.classes, thresholds, strict=True))


def match_top1(ground_truth: GroundTruth, predictions: Sequence[Detections]) -> MatchTable:
    """Match, at IoU 0.5, the detections that `predict` could return. Those that match a crowd region are dropped."""
    candidates = [detections[detections.is_top1 & (detections.scores > _CANDIDATES[0])] for detections in predictions]
    matches = match_predictions(ground_truth, candidates, iou_thresholds=[MATCH_IOU])
    return matches.select_rows(~matches.is_ignored[:, 0], np.ones(len(matches.object_labels), bool))


def optimize_thresholds(matches: MatchTable, class_count: int) -> list[float]:
    """Return the per-class thresholds that maximize the micro-averaged F1 of `match_top1`, with a logit prior."""
    is_true_positive, is_above = matches.is_true_positive[:, 0], matches.scores[:, None] > _CANDIDATES
    true_positive_counts, object_count = (is_above & is_true_positive[:, None]).sum(0), len(matches.object_labels)
    if not true_positive_counts.any():
        return [DEFAULT_CONFIDENCE] * class_count

    # At the optimum, a detection improves F1 if it is correct with a probability above F1 / 2 (Lipton et al. 2014).
    utilities = is_true_positive - (true_positive_counts / (is_above.sum(0) + object_count)).max()
    class_masks = (matches.labels == label for label in range(class_count))
    gains = np.array([utilities[mask] @ is_above[mask] for mask in class_masks])
    gains = gains + gains.sum(0) * _PRIOR_OBJECT_COUNT / object_count
    # The posterior mean generalizes better than the argmax, which may depend on one or two detections.
    object_counts = np.bincount(matches.object_labels, minlength=class_count)
    temperatures = _TEMPERATURE_PER_SQRT_OBJECT * np.sqrt(object_counts + _PRIOR_OBJECT_COUNT)
    log_prior = -0.5 * ((_CANDIDATE_LOGITS - _PRIOR_LOGIT_MEAN) / _PRIOR_LOGIT_STD) ** 2
    log_posterior = gains / temperatures[:, None] + log_prior
    weights = np.exp(log_posterior - log_posterior.max(1, keepdims=True))
    return (1 / (1 + np.exp(-(weights @ _CANDIDATE_LOGITS) / weights.sum(1)))).round(4).tolist()


def count_detections(matches: MatchTable, thresholds: Sequence[float]) -> DetectionCounts:
    """Return the counts of `match_top1` above the per-class thresholds."""
    is_above = matches.scores > np.array(thresholds)[matches.labels]
    true_positive_count = int(matches.is_true_positive[is_above, 0].sum())
    return DetectionCounts(true_positive_count, int(is_above.sum()), len(matches.object_labels))


def count_out_of_fold(matches: MatchTable, folds: Sequence[Sequence[int]], class_count: int) -> DetectionCounts:
    """Return the summed counts of each fold's images at thresholds that were optimized on the remaining folds."""
    counts = []
    for fold in folds:
        other_indices = [index for other_fold in folds if other_fold is not fold for index in other_fold]
        remaining = matches.select_images(other_indices)
        counts.append(count_detections(matches.select_images(fold), optimize_thresholds(remaining, class_count)))
    return DetectionCounts(*np.sum(counts, axis=0).tolist())


def shift_scores(scores: Any, logit_offset: float) -> Any:
    """Return a score, or an array of scores, after adding `logit_offset` before the sigmoid."""
    odds = math.exp(logit_offset)
    return scores * odds / (1 + scores * (odds - 1))
