"""Assembling the reported `Metrics`: mAP, its confidence interval, precision, recall and F1."""

from collections.abc import Collection, Sequence

from fsod.enums import Scope
from fsod.evaluation.bootstrap import compute_map_interval
from fsod.evaluation.coco_eval import get_detection_limit, match_predictions, summarize_matches
from fsod.evaluation.thresholds import count_detections, count_out_of_fold, match_top1
from fsod.records.schema import Metrics, TaskEntry
from fsod.structures.dataset import GroundTruth, collect_labels
from fsod.structures.detections import Detections

SCOPE_DESCRIPTIONS = {
    Scope.SAME_RECORDING: "this recording only (or fixed-camera series), which also has the training images",
    Scope.SIMILAR_IMAGES: "images from the same source as the evaluated ones",
    Scope.OTHER_RECORDINGS: "other recordings like the evaluated ones, which the model was not trained on",
}
_MIN_RELIABLE_SCENES = 10
_MAX_RELIABLE_MARGIN = 10.0


def compute_metrics(
    ground_truth: GroundTruth,
    predictions: Sequence[Detections],
    thresholds: Sequence[float],
    scene_ids: Sequence[int],
    *,
    folds: Sequence[Collection[str]] = (),
    shared_scene_images: Collection[str] = (),
    threshold_images: Collection[str] = (),
    max_detections: int | None = None,
    scope: Scope | None = None,
) -> Metrics:
    """Return all metrics. `thresholds` is by label and `scene_ids` by image; the keyword arguments hold image names.

    With `folds`, the predictions are out-of-fold, and precision and recall use nested thresholds. They omit
    `threshold_images`, on which the thresholds were selected, unless no other image has an object.
    """
    classes, samples = ground_truth
    max_detections = max_detections or get_detection_limit(ground_truth)
    matches = match_predictions(ground_truth, predictions, max_detections)
    top1_matches = match_top1(ground_truth, predictions)
    metrics = summarize_matches(matches, classes, max_detections)
    indices = {sample.name: index for index, sample in enumerate(samples)}
    if folds:
        counts = count_out_of_fold(top1_matches, [[indices[name] for name in fold] for fold in folds], len(classes))
    else:
        unbiased = top1_matches.select_images([indices[name] for name in indices.keys() - set(threshold_images)])
        counts = count_detections(unbiased if len(unbiased.object_labels) else top1_matches, thresholds)

    metrics.images, metrics.scenes = len(samples), len(set(scene_ids))
    metrics.scope = scope
    metrics.interval = compute_map_interval(metrics.map50_95, matches, scene_ids, is_cross_validated=bool(folds))
    metrics.precision, metrics.recall, metrics.f1 = counts.precision, counts.recall, counts.f1
    reason = "it occurs in only one fold; label it in another scene" if folds else "no evaluated image contains it"
    metrics.unscored = {name: reason for name, ap in metrics.per_class.items() if ap is None}

    subset = sorted(indices[name] for name in indices.keys() - set(shared_scene_images))
    if shared_scene_images and collect_labels(samples[index] for index in subset):
        subset_scene_ids = [scene_ids[index] for index in subset]
        subset_inputs = select_images(ground_truth, predictions, subset)
        metrics.without_shared_scenes = compute_metrics(
            *subset_inputs, thresholds, subset_scene_ids, threshold_images=threshold_images
        )
    return metrics


def compute_task_metrics(
    task: TaskEntry,
    ground_truth: GroundTruth,
    predictions: Sequence[Detections],
    thresholds: Sequence[float],
    max_detections: int | None = None,
) -> Metrics | None:
    """Return the metrics of a run's query set, or None if it has no object."""
    if not collect_labels(ground_truth.samples):
        return None
    folds = task.folds if task.is_cross_validated else []
    return compute_metrics(
        ground_truth,
        predictions,
        thresholds,
        task.query_scenes,
        folds=folds,
        shared_scene_images=task.shared_scenes,
        max_detections=max_detections,
        scope=task.scope,
    )


def select_images(
    ground_truth: GroundTruth, predictions: Sequence[Detections], indices: Sequence[int]
) -> tuple[GroundTruth, list[Detections]]:
    """Return the ground truth and the predictions of the images at `indices`."""
    samples = [ground_truth.samples[index] for index in indices]
    return ground_truth._replace(samples=samples), [predictions[index] for index in indices]


def get_sample_size_warning(metrics: Metrics) -> str | None:
    """Return a warning if there are too few evaluated scenes for a reliable mAP."""
    if metrics.interval is None or metrics.scenes is None:
        return None
    low, high = metrics.interval
    if metrics.scenes >= _MIN_RELIABLE_SCENES and high - low <= 2 * _MAX_RELIABLE_MARGIN:
        return None
    return "The confidence interval is wide or rests on few scenes; label images of more scenes to narrow it."
