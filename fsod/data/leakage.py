"""Preventing leakage into evaluation: from duplicates, shared scenes and the base model's training images."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fsod.data.duplicates import find_duplicates
from fsod.data.integrity import verify_images
from fsod.data.scenes import find_shared_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.enums import ExclusionReason, QueryRule
from fsod.errors import InputError
from fsod.records.schema import ImageEntry
from fsod.structures.dataset import Dataset, Sample, collect_labels, remap_labels
from fsod.structures.task import Exclusion, Task


def exclude_duplicates(
    samples: list[Sample], references: list[Sample], thumbnail_cache: ThumbnailCache, usage: str
) -> tuple[list[Sample], dict[str, Exclusion]]:
    """Return the samples that duplicate no reference, and the others' exclusions, which read "not `usage`: ..."."""
    duplicates = find_duplicates(samples, references, thumbnail_cache)
    exclusions = {
        sample.name: Exclusion(ExclusionReason.DUPLICATE, f"not {usage}: {matches[0]}")
        for sample, matches in duplicates.items()
    }
    return [sample for sample in samples if sample not in duplicates], exclusions


def exclude_shared_scenes(task: Task) -> Task:
    """Return the task without query images that share a scene with the support set, unless no object would remain."""
    shared = find_shared_scenes(task.query, task.support, task.scene_ids)
    query = [sample for sample in task.query if sample not in shared]
    if not collect_labels(query):
        return task
    exclusions = {
        sample.name: Exclusion(ExclusionReason.SHARED_SCENE, f"not evaluated: in the same scene as {reference.name}")
        for sample, reference in shared.items()
    }
    return replace(task, query=query, exclusions=task.exclusions | exclusions)


def exclude_base_training_images(
    task: Task, entries: Sequence[ImageEntry], dataset: Dataset, thumbnail_cache: ThumbnailCache
) -> Task:
    """Return a verified task that evaluates none of `entries`, the training images of its base model."""
    if not entries:
        return task
    originals = remap_labels(locate_training_images(entries, dataset), dataset.classes, task.classes)
    evaluated = list(dict.fromkeys(task.query + task.validation + task.threshold_images + task.fold_samples))
    leaked = match_training_images(evaluated, entries, originals, thumbnail_cache)
    if task.is_cross_validated:  # folds never split a scene
        leaked |= find_shared_scenes(evaluated, leaked & set(task.support), task.scene_ids).keys()

    exclusion = Exclusion(ExclusionReason.IN_BASE_TRAINING_SET, "not evaluated: the base model was trained on it")
    exclusions = task.exclusions | {sample.name: exclusion for sample in task.query if sample in leaked}
    filtered = task.map_samples(lambda samples: [sample for sample in samples if sample not in leaked])
    nonempty_folds = [fold for fold in filtered.folds if fold]
    filtered = replace(filtered, support=task.support, folds=nonempty_folds, exclusions=exclusions)
    if task.is_cross_validated and not collect_labels(filtered.query):
        return replace(filtered, query=[], folds=[], query_rule=QueryRule.ALL_IN_BASE_TRAINING_SET)
    if task.query and not collect_labels(filtered.query):
        raise InputError("the base model was trained on every labelled query image; add images, or change --weights")
    if task.validation and not collect_labels(filtered.validation):
        raise InputError("the base model was trained on every labelled validation image; use --select last")
    return filtered


def locate_training_images(entries: Sequence[ImageEntry], dataset: Dataset) -> list[Sample]:
    """Return the verified samples of `dataset` that have the name and checksum of one of `entries`."""
    stems = {_get_original_stem(entry.path) for entry in entries}
    candidates = [sample for sample in dataset.samples if _get_original_stem(sample.name) in stems] if entries else []
    return filter_training_images(entries, verify_images(candidates)[0])


def filter_training_images(entries: Sequence[ImageEntry], samples: list[Sample]) -> list[Sample]:
    """Return those of the verified `samples` that have the name and checksum of one of `entries`."""
    stems, checksums = {_get_original_stem(entry.path) for entry in entries}, {entry.sha256 for entry in entries}
    return [sample for sample in samples if sample.sha256 in checksums and _get_original_stem(sample.name) in stems]


def match_training_images(
    samples: list[Sample], entries: Sequence[ImageEntry], originals: list[Sample], thumbnail_cache: ThumbnailCache
) -> set[Sample]:
    """Return the verified samples with an entry's checksum, or its name and boxes, or that duplicate an original."""
    checksums = {entry.sha256 for entry in entries}
    annotations = {(_get_original_stem(entry.path), entry.labels_sha256) for entry in entries}
    return find_duplicates(samples, originals, thumbnail_cache).keys() | {
        sample
        for sample in samples
        if sample.sha256 in checksums
        or (sample.boxes and (_get_original_stem(sample.name), sample.labels_sha256) in annotations)
    }


def _get_original_stem(path: str) -> str:
    """A new export may change the directory, the suffix and Roboflow's digest."""
    return os.path.splitext(os.path.basename(path))[0].partition(".rf.")[0]
