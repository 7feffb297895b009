"""A dataset's predefined splits, and stratified holdout and k-fold splits with scenes as groups."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fsod.data.scenes import SceneIds, Scenes, find_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.data.time_blocks import assign_time_blocks, remove_gaps
from fsod.enums import QueryRule
from fsod.errors import InputError
from fsod.structures.dataset import Dataset, Sample, collect_labels, remap_labels

SPLIT_SEED = 0  # independent of the task's seed, so that all tasks of a dataset have the same query set
HOLDOUT_FRACTION = 0.2
MAX_IMAGES_GROUPED_BY_CONTENT = 5000  # a larger pool is grouped by name, so that a task need not decode all of it
_MAX_HOLDOUT_OVERSHOOT = 1.5  # a class may exceed its holdout target by this factor, to keep a scene together
_MAX_FOLD_OVERSHOOT = 1.25  # a fold's size, relative to an even split


class Splits(NamedTuple):
    """The pool that the support set is sampled from, and the images that are available for evaluation."""

    pool: list[Sample]
    validation: list[Sample]
    query: list[Sample]
    query_rule: QueryRule
    gap: tuple[str, ...] = ()  # the names of the frames between the pool and a held-out query set

    def remap_labels(self, old_classes: list[str], new_classes: list[str]) -> Splits:
        """Return the splits with labels that index `new_classes`."""
        pool, validation, query = (
            remap_labels(samples, old_classes, new_classes) for samples in (self.pool, self.validation, self.query)
        )
        return Splits(pool, validation, query, self.query_rule, self.gap)


def get_predefined_splits(dataset: Dataset) -> Splits:
    """Return the splits. One that has no objects or repeats another is dropped, so `query` may be empty."""
    pool, validation, test = (dataset.splits.get(name, []) for name in ("train", "val", "test"))
    if not pool:
        raise InputError(f"{dataset.root}: expected a train split, found only {' and '.join(dataset.splits)}")
    if _is_alias(test, pool) or not collect_labels(test):
        test = []
    if _is_alias(validation, pool) or _is_alias(validation, test) or not collect_labels(validation):
        validation = []
    if test:
        return Splits(pool, validation, test, QueryRule.TEST_SPLIT)
    return Splits(pool, [], validation, QueryRule.VALIDATION_SPLIT if validation else QueryRule.HOLDOUT)


def ensure_query_split(splits: Splits, thumbnail_cache: ThumbnailCache) -> Splits:
    """Return `splits` if they have a query set, and otherwise hold one out from the pool."""
    if splits.query:
        return splits
    pool, query = split_holdout(splits.pool, HOLDOUT_FRACTION, thumbnail_cache)
    used = {*pool, *query}
    return Splits(
        pool, [], query, QueryRule.HOLDOUT, tuple(sample.name for sample in splits.pool if sample not in used)
    )


def split_holdout(
    samples: list[Sample], fraction: float, thumbnail_cache: ThumbnailCache
) -> tuple[list[Sample], list[Sample]]:
    """Return the remaining and the held-out samples. Frames in the gap between the two are in neither."""
    candidates = (
        remove_gaps(_hold_out_groups(samples, group_ids, fraction), scenes)
        for scenes, group_ids in _list_groupings(samples, thumbnail_cache, round(1 / fraction))
    )
    label_count, results = len(collect_labels(samples)), []
    for remaining, held_out in candidates:
        if len(collect_labels(remaining)) == label_count:
            if 2 * len(collect_labels(held_out)) >= label_count:
                return remaining, held_out
            results.append((remaining, held_out))
    return max(results, key=lambda parts: len(collect_labels(parts[1])), default=(samples, []))


def split_folds(
    samples: list[Sample], fold_count: int, thumbnail_cache: ThumbnailCache
) -> tuple[list[list[Sample]], Scenes]:
    """Return the folds, or none if no class could be evaluated, and the scenes. Frames in a gap are in no fold."""
    label_count, results = len(collect_labels(samples)), []
    for scenes, group_ids in _list_groupings(samples, thumbnail_cache, fold_count):
        folds = list(filter(None, remove_gaps(assign_folds(samples, group_ids, fold_count), scenes)))
        fold_counts = Counter(label for fold in folds for label in collect_labels(fold))
        evaluable_count = sum(count > 1 for count in fold_counts.values())
        results.append((evaluable_count, folds if evaluable_count else [], scenes))
        if 2 * evaluable_count >= label_count:
            break
    return max(results, key=lambda result: result[0])[1:]


def _list_groupings(
    samples: list[Sample], thumbnail_cache: ThumbnailCache, block_count: int
) -> Iterator[tuple[Scenes, SceneIds]]:
    """Yield the groups to split by, strictest first. Later ones are for classes that occur in only one group."""
    compares_content = len(samples) <= MAX_IMAGES_GROUPED_BY_CONTENT
    scenes = find_scenes(samples, thumbnail_cache, compares_content=compares_content)
    yield scenes, assign_time_blocks(scenes, block_count)
    if scenes.recordings:
        scenes = find_scenes(samples, thumbnail_cache, links_recordings=False, compares_content=compares_content)
        yield from ((scenes, assign_time_blocks(scenes, factor * block_count)) for factor in (1, 2))


def _hold_out_groups(samples: list[Sample], scene_ids: SceneIds, fraction: float) -> tuple[list[Sample], list[Sample]]:
    """No group is divided, and each class is on both sides if possible."""
    scenes = _group_by_scene(samples, scene_ids)
    scene_counts = [Counter(label for sample in scene for label in sample.labels) for scene in scenes]
    total_counts = Counter(label for sample in samples for label in sample.labels)
    held_out_counts: Counter[int] = Counter()
    held_out_scenes: set[int] = set()

    def try_hold_out(index: int) -> None:
        leaves_every_class = all(
            held_out_counts[label] + count < total_counts[label] for label, count in scene_counts[index].items()
        )
        if index not in held_out_scenes and leaves_every_class:
            held_out_counts.update(scene_counts[index])
            held_out_scenes.add(index)

    scenes_by_label = defaultdict(list)
    for index, counts in enumerate(scene_counts):
        for label in counts:
            scenes_by_label[label].append(index)
    for label in sorted(total_counts, key=lambda label: (total_counts[label], label)):  # rarest first
        target = max(round(total_counts[label] * fraction), 1)
        for index in scenes_by_label[label]:
            if (
                held_out_counts[label] < target
                and held_out_counts[label] + scene_counts[index][label] <= _MAX_HOLDOUT_OVERSHOOT * target
            ):
                try_hold_out(index)
        for index in sorted(scenes_by_label[label], key=lambda index: len(scenes[index])):
            if not held_out_counts[label]:
                try_hold_out(index)
    background_scenes = [index for index, counts in enumerate(scene_counts) if not counts]
    held_out_scenes.update(background_scenes[: round(len(background_scenes) * fraction)])

    held_out = {sample for index in held_out_scenes for sample in scenes[index]}
    remaining_samples = [sample for sample in samples if sample not in held_out]
    return remaining_samples, [sample for sample in samples if sample in held_out]


def assign_folds(samples: list[Sample], scene_ids: SceneIds, fold_count: int) -> list[list[Sample]]:
    """Return a stratified group k-fold split, with scenes as groups, or no folds if there is only one scene.

    Ties are broken by a hash of the file name, so adding samples reassigns few of the existing ones.
    """
    scenes = _group_by_scene(samples, scene_ids)
    if (fold_count := min(fold_count, len(scenes))) < 2:
        return []
    scene_labels = [collect_labels(scene) for scene in scenes]
    totals = Counter(label for labels in scene_labels for label in labels)
    # No fold may take all scenes of a class, or that fold's model could not learn the class.
    max_scenes = {label: max(min(math.ceil(total / fold_count) + 1, total - 1), 1) for label, total in totals.items()}
    max_images = math.ceil(_MAX_FOLD_OVERSHOOT * len(samples) / fold_count)
    folds: list[list[Sample]] = [[] for _ in range(fold_count)]
    fold_counts: list[Counter[int]] = [Counter() for _ in range(fold_count)]

    def compute_penalty(scene_index: int, fold_index: int) -> tuple[bool, int, int, bytes]:
        scene, fold = scenes[scene_index], folds[fold_index]
        leaves_empty_fold = bool(fold) and len(scenes) - scene_index <= folds.count([])
        full_class_count = sum(
            fold_counts[fold_index][label] >= max_scenes[label] for label in scene_labels[scene_index]
        )
        excess_images = max(len(fold) + len(scene) - max_images, 0)
        tie_breaker = hashlib.sha256(_hash_file_name(scene[0], SPLIT_SEED) + bytes([fold_index])).digest()
        return leaves_empty_fold, full_class_count, excess_images, tie_breaker

    for scene_index, scene in enumerate(scenes):
        _, fold_index = min((compute_penalty(scene_index, index), index) for index in range(fold_count))
        folds[fold_index] += scene
        fold_counts[fold_index].update(scene_labels[scene_index])
    return folds


def shuffle_by_name(samples: Iterable[Sample], seed: int) -> list[Sample]:
    """Return the samples ordered by a seeded hash of each file name, independently of the input order."""
    return sorted(samples, key=lambda sample: (_hash_file_name(sample, seed), sample.name))


def _hash_file_name(sample: Sample, seed: int) -> bytes:
    return hashlib.sha256(os.fsencode(f"{seed}/{os.path.basename(sample.path)}")).digest()


def _group_by_scene(samples: Iterable[Sample], scene_ids: SceneIds) -> list[list[Sample]]:
    groups = defaultdict(list)
    for sample in shuffle_by_name(samples, SPLIT_SEED):
        groups[scene_ids[sample.path]].append(sample)
    return list(groups.values())


def _is_alias(split_a: list[Sample], split_b: list[Sample]) -> bool:
    """Return whether two splits have the same file names, file sizes and boxes."""

    def get_identity(sample: Sample) -> tuple[object, ...]:
        size_bytes = os.path.getsize(sample.path) if os.path.exists(sample.path) else 0
        return os.path.basename(sample.path), size_bytes, sample.boxes

    return len(split_a) == len(split_b) and set(map(get_identity, split_a)) == set(map(get_identity, split_b))
