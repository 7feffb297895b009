"""Checks of the metrics, the predictions and the thresholds."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fsod.audits.context import AuditContext
from fsod.audits.results import CheckResult, compare_values
from fsod.evaluation.coco_eval import compute_iou_matrix, compute_map
from fsod.evaluation.metrics import compute_task_metrics
from fsod.evaluation.thresholds import select_thresholds, shift_scores
from fsod.inference.backends.pytorch import predict_samples
from fsod.inference.postprocess import NMS_IOU
from fsod.record_builder import compute_baseline_ap
from fsod.records.run import PREDICTIONS_FILE
from fsod.records.schema import Metrics
from fsod.structures.detections import Detections
from fsod.training.model_setup import initialize_detector

# Another CPU rounds differently, which can change an NMS decision that is close to the threshold.
_MAP_TOLERANCE, _CLASS_AP_TOLERANCE, _THRESHOLD_TOLERANCE, _SCORE_TOLERANCE = 0.05, 0.5, 0.03, 0.002
_INTERVAL_TOLERANCE = 0.002
_COMPARED_DETECTIONS_PER_IMAGE = 20


def check_metrics(run: AuditContext) -> Iterator[CheckResult]:
    """Compute the metrics again from the stored predictions and ground truth."""
    record, recorded = run.record, run.record.metrics
    # Cross-validated metrics select thresholds per fold, which depends on the scale of the scores.
    predictions = run.raw_predictions if record.task.is_cross_validated else run.predictions
    max_detections = run.rules.max_detections_per_class
    actual = compute_task_metrics(record.task, run.ground_truth, predictions, record.class_thresholds, max_detections)
    if recorded is None or actual is None:
        mismatches = compare_values("metrics", recorded, actual)
        yield CheckResult.from_mismatches("score", mismatches, "the run has no query set and no metrics")
        return
    claim = f"pycocotools gives mAP50-95 {actual.map50_95:.2f} and mAP50 {actual.map50:.2f} for the stored files"
    yield CheckResult.from_mismatches("score", _compare_metrics("metrics", recorded, actual), claim)


def check_predictions(run: AuditContext) -> Iterator[CheckResult]:
    """Run the stored model on the query set, and compare its output with the stored predictions."""
    if run.record.task.is_cross_validated:
        yield CheckResult.from_skip_reason("predictions", "the fold models are not stored; --rerun trains them again")
    elif run.inference_skip_reason:
        yield CheckResult.from_skip_reason("predictions", run.inference_skip_reason)
    elif run.record.metrics:
        max_detections = run.rules.max_detections_per_image
        actual = predict_samples(run.detector, run.task.query, run.recipe.preprocess, run.config, max_detections)
        claim = f"the stored model reproduces the {sum(map(len, run.predictions)):,} stored predictions"
        yield CheckResult.from_mismatches("predictions", compare_predictions(run, actual), claim)


def check_thresholds(run: AuditContext) -> Iterator[CheckResult]:
    """Select the thresholds again from the images that they were selected on."""
    if run.record.task.is_cross_validated:
        actual = select_thresholds(run.ground_truth, run.raw_predictions)
    elif reason := run.data_skip_reason or ("the fold models are not stored" if run.record.task.folds else None):
        yield CheckResult.from_skip_reason("thresholds", reason)
        return
    else:
        predictions = predict_samples(run.detector, run.task.threshold_images, run.recipe.preprocess, run.config)
        actual = select_thresholds(run.task.get_threshold_ground_truth(), predictions)
    actual = {name: shift_scores(threshold, run.metadata.logit_offset) for name, threshold in actual.items()}
    mismatches = _compare_by_class("thresholds", run.record.thresholds, actual, _THRESHOLD_TOLERANCE)
    yield CheckResult.from_mismatches("thresholds", mismatches, "they follow from images that did not train the model")


def check_baseline_ap(run: AuditContext) -> Iterator[CheckResult]:
    """Evaluate the base model again on the classes that it already had."""
    if not run.record.base:
        return
    recorded = run.record.base.ap_before_tuning
    if reason := run.inference_skip_reason or run.base_skip_reason:
        yield from [CheckResult.from_skip_reason("before tuning", reason)] if recorded else []
        return
    reused_classes = initialize_detector(run.base, run.task.classes, run.recipe, seed=0)[1].reused_classes
    actual = compute_baseline_ap(run.create_job(run.config), reused_classes)
    if recorded or actual:
        is_exact = run.has_same_arithmetic and not run.other_release
        mismatches = _compare_by_class("ap_before_tuning", recorded, actual, 0 if is_exact else _CLASS_AP_TOLERANCE)
        yield CheckResult.from_mismatches("before tuning", mismatches, "the base model has the recorded AP")


def compare_predictions(run: AuditContext, actual: Sequence[Detections]) -> list[str]:
    """Return the differences between the stored predictions and `actual` that rounding cannot explain."""
    stored = run.raw_predictions
    stored_map, actual_map = (compute_map(run.ground_truth, predictions).map50_95 for predictions in (stored, actual))
    mismatches = [f"the model's mAP is {actual_map:.2f}, but that of {PREDICTIONS_FILE} is {stored_map:.2f}"] * (
        abs(stored_map - actual_map) > _MAP_TOLERANCE
    )
    return mismatches + [
        f"the model does not reproduce the stored predictions for {sample.name}"
        for sample, first, second in zip(run.ground_truth.samples, stored, actual, strict=True)
        if _has_unmatched_detection(first, second) or _has_unmatched_detection(second, first)
    ]


def _compare_metrics(name: str, recorded: Metrics, actual: Metrics) -> list[str]:
    """Compare the stored fields. Of `unscored`, only the class names are compared, because its values are sentences."""
    fields = recorded.model_fields_set - {"unscored"}
    mismatches = (
        compare_values(f"{name}.unscored", sorted(recorded.unscored), sorted(actual.unscored))
        if "unscored" in recorded.model_fields_set
        else []
    )
    if (
        recorded.interval
        and actual.interval
        and np.allclose(recorded.interval, actual.interval, atol=_INTERVAL_TOLERANCE)
    ):
        fields.remove("interval")
    if recorded.without_shared_scenes and actual.without_shared_scenes:
        fields.remove("without_shared_scenes")
        subsets = recorded.without_shared_scenes, actual.without_shared_scenes
        mismatches += _compare_metrics(f"{name}.without_shared_scenes", *subsets)
    return compare_values(name, recorded.model_dump(include=fields), actual.model_dump(include=fields)) + mismatches


def _compare_by_class(
    name: str, recorded: Mapping[str, float | None], actual: Mapping[str, float | None], tolerance: float
) -> list[str]:
    close_values = {
        key: value
        for key, value in recorded.items()
        if value is not None and (other := actual.get(key)) is not None and abs(value - other) < tolerance
    }
    return compare_values(name, recorded, dict(actual) | close_values)


def _has_unmatched_detection(detections: Detections, references: Detections) -> bool:
    """Return whether a top detection is neither among `references` nor at the NMS threshold with one of them."""
    detections = detections[:_COMPARED_DETECTIONS_PER_IMAGE]
    detections = detections[(detections.scores > 0.01) & (detections.boxes_xywh[:, 2:].min(1) >= 1)]
    ious = compute_iou_matrix(detections.boxes_xywh, references.boxes_xywh)
    score_differences = references.scores - detections.scores[:, None]
    is_equal = (ious > 0.95) & (np.abs(score_differences) < _SCORE_TOLERANCE)
    is_borderline = (np.abs(ious - NMS_IOU) < 0.005) & (score_differences > 0)
    return not ((is_equal | is_borderline) & (references.labels == detections.labels[:, None])).any(1).all()
