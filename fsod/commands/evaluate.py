"""`fsod.evaluate`: the metrics of any model on any dataset."""

import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fsod.data.integrity import verify_images
from fsod.data.leakage import filter_training_images, locate_training_images, match_training_images
from fsod.data.loader import read_dataset
from fsod.data.scenes import find_scenes, find_shared_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.data.splits import get_predefined_splits
from fsod.data.time_blocks import find_scope
from fsod.enums import Precision
from fsod.errors import InputError, format_count, raise_if_errors
from fsod.evaluation.metrics import compute_metrics
from fsod.inference.model import Model, resolve_model
from fsod.records.schema import Metrics
from fsod.structures.dataset import Dataset, GroundTruth, Sample, collect_labels, remap_labels
from fsod.structures.detections import Detections
from fsod.utils.paths import PathLike, get_dataset_root, to_path_list

logger = logging.getLogger("fsod")


class Evaluation(NamedTuple):
    """A model's results on some images, for the classes that the model and the dataset share."""

    metrics: Metrics
    ground_truth: GroundTruth
    predictions: list[Detections]
    thresholds: list[float]  # by label
    scene_ids: list[int]  # by image


def evaluate(
    model: Model | PathLike,
    data: PathLike,
    split: str | None = None,
    *,
    unlabelled: str | None = None,
    **load_options: Any,
) -> Metrics:
    """Return the metrics on `split`, by default the test or validation split, or else all images.

    Classes are matched by name, and the training images of the model and of its parents are excluded. `load_options`
    are those of `fsod.load`.
    """
    dataset = read_dataset(data, unlabelled=unlabelled)
    model = resolve_model(model, load_options, precision=Precision.FP32)
    return evaluate_models([model], dataset, split)[0].metrics


def select_split(dataset: Dataset, split: str | None) -> list[Sample]:
    """Return the images of `split`, or by default those of the query split, or all of a dataset that has none."""
    if split is not None:
        if split not in dataset.splits:
            raise InputError(f"invalid value {split!r} for split: the dataset has only {' and '.join(dataset.splits)}")
        return dataset.splits[split]
    if "train" not in dataset.splits:
        return list(dataset.splits.values())[-1]
    splits = get_predefined_splits(dataset)
    return splits.query or splits.pool


def evaluate_models(models: Sequence[Model], dataset: Dataset, split: str | None = None) -> list[Evaluation]:
    """Evaluate each model on the images of `split` that none was trained or validated on, or raise `InputError`."""
    thread_count = models[0].options.threads
    samples, errors = verify_images(select_split(dataset, split), thread_count)
    raise_if_errors(errors)
    entries = [entry for model in models for entry in model.metadata.training_images]
    originals, thumbnail_cache = locate_training_images(entries, dataset), ThumbnailCache(thread_count)
    leaked = match_training_images(samples, entries, originals, thumbnail_cache)
    subject = "the model" if len(models) == 1 else "one of the models"
    if samples and len(leaked) == len(samples):
        raise InputError(f"{subject} was trained or validated on all {len(samples)} images; use other images")
    if leaked:
        logger.info("Excluded %s that %s was trained or validated on", format_count(len(leaked), "image"), subject)
    samples = [sample for sample in samples if sample not in leaked]
    return [_evaluate_model(model, dataset, samples, originals, thumbnail_cache) for model in models]


def _evaluate_model(
    model: Model, dataset: Dataset, samples: list[Sample], originals: list[Sample], thumbnail_cache: ThumbnailCache
) -> Evaluation:
    """Run the model on verified samples. `originals` includes those of its training images that are in `dataset`."""
    by_casefold = {name.casefold(): name for name in dataset.classes}
    dataset_names = [name if name in dataset.classes else by_casefold.get(name.casefold()) for name in model.classes]
    if not (classes := list(dict.fromkeys(filter(None, dataset_names)))):
        model_classes, data_classes = ", ".join(model.classes[:10]), ", ".join(dataset.classes[:10])
        raise InputError(f"the model's classes ({model_classes}) include none of the dataset's ({data_classes})")
    if not dataset.has_class_list:  # its images are negatives for the model's other classes, as they are in training
        dataset_names = [match or name for match, name in zip(dataset_names, model.classes, strict=True)]
        classes = list(dict.fromkeys(filter(None, dataset_names)))

    entries = model.metadata.training_images
    training_samples = remap_labels(filter_training_images(entries, originals), dataset.classes, classes)
    samples = remap_labels(samples, dataset.classes, classes)
    scenes = find_scenes(training_samples + samples, thumbnail_cache, samples)
    scene_ids = [scenes.ids[sample.path] for sample in samples]
    training_paths, data_root = [sample.path for sample in training_samples], _get_data_root(model)
    training_paths += [os.path.join(data_root, entry.path) for entry in entries]
    threshold_checksums = set(model.metadata.threshold_sha256 or ())
    threshold_images = [sample.name for sample in samples if sample.sha256 in threshold_checksums]
    if len(threshold_images) == len(samples):
        logger.info("The thresholds were selected on these images, which inflates precision and recall")

    label_map = np.array([classes.index(name) if name else -1 for name in dataset_names])
    predictions = [detections.remap_labels(label_map, classes) for detections in model.predict_for_evaluation(samples)]
    thresholds_by_name = dict(zip(dataset_names, model.thresholds.values(), strict=True))
    ground_truth, thresholds = GroundTruth(classes, samples), [thresholds_by_name[name] for name in classes]
    metrics = compute_metrics(
        ground_truth,
        predictions,
        thresholds,
        scene_ids,
        shared_scene_images=[sample.name for sample in find_shared_scenes(samples, training_samples, scenes.ids)],
        threshold_images=threshold_images,
        scope=find_scope([(samples, training_paths)], scenes.recordings),
    )
    labelled_names = [dataset.classes[label] for label in sorted(collect_labels(dataset.samples))]
    metrics.unscored |= {name: "the model has no such class" for name in labelled_names if name not in classes}
    return Evaluation(metrics, ground_truth, predictions, thresholds, scene_ids)


def _get_data_root(model: Model) -> str:
    """Return the directory that the model's image names are relative to, if its record is available."""
    return os.path.commonpath(map(get_dataset_root, to_path_list(model.record.options.data))) if model.record else "/"
