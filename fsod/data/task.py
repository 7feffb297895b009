"""Building a task from a dataset: one policy each for the splits, the support set, validation and evaluation."""

from collections.abc import Sequence
from dataclasses import replace

from fsod.config.settings import Settings
from fsod.data.leakage import exclude_duplicates, exclude_shared_scenes
from fsod.data.sampler import sample_support
from fsod.data.scenes import Scenes, find_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.data.splits import (
    HOLDOUT_FRACTION,
    SPLIT_SEED,
    Splits,
    ensure_query_split,
    get_predefined_splits,
    shuffle_by_name,
    split_folds,
    split_holdout,
)
from fsod.data.time_blocks import find_scope
from fsod.enums import ExclusionReason, QueryRule, Selection
from fsod.errors import InputError
from fsod.structures.dataset import Dataset, collect_labels
from fsod.structures.task import Exclusion, Task

DEFAULT_FOLD_COUNT = 3
MIN_IMAGES_FOR_HOLDOUT = 300  # with fewer, a holdout set is too small, so the task is cross-validated
MAX_SPARE_VALIDATION_IMAGES = 200
MAX_THRESHOLD_IMAGES = 48


def build_task(dataset: Dataset, settings: Settings, thumbnail_cache: ThumbnailCache | None = None) -> Task:
    """Return the task that `shots`, `seed`, `classes`, `select` and `folds` define. Its images are not yet verified."""
    classes = select_classes(dataset, settings.classes)
    thumbnail_cache = thumbnail_cache or ThumbnailCache(settings.threads)
    splits = _select_splits(dataset, settings, thumbnail_cache).remap_labels(dataset.classes, classes)
    if settings.shot_count:
        support, exclusions = sample_support(splits, classes, settings.shot_count, settings.seed, thumbnail_cache)
        task = Task(classes, support, exclusions=exclusions)
    else:
        task = _use_entire_pool(dataset, splits, classes, thumbnail_cache)
    task = replace(task, warning_counts=_count_warnings(dataset, splits, classes, settings))
    if splits.query:
        return _add_held_out_evaluation(task, splits, settings, thumbnail_cache)
    fold_count = DEFAULT_FOLD_COUNT if settings.folds is None else settings.folds
    return _add_cross_validation(task, fold_count, thumbnail_cache)


def select_classes(dataset: Dataset, requested: Sequence[str] | None) -> list[str]:
    """Return the validated requested classes, or by default those that have a box."""
    if requested is None:
        used_labels = {box.label for sample in dataset.samples for box in sample.boxes}
        return [name for label, name in enumerate(dataset.classes) if label in used_labels or not used_labels]
    if unknown_names := [name for name in requested if name not in dataset.classes]:
        raise InputError(
            f"unknown class {unknown_names[0]!r} in --classes; the dataset has {', '.join(dataset.classes)}"
        )
    if not requested or len(set(requested)) < len(requested):
        raise InputError(f"invalid value {list(requested)} for classes: it should have one or more unique names")
    return list(requested)


def _select_splits(dataset: Dataset, settings: Settings, thumbnail_cache: ThumbnailCache) -> Splits:
    """Use the predefined splits. Without them, hold out a query set unless cross-validation applies."""
    splits = get_predefined_splits(dataset)
    is_large = settings.folds is None and len(splits.pool) >= MIN_IMAGES_FOR_HOLDOUT
    needs_query = settings.shot_count or settings.select == Selection.BEST or is_large
    return ensure_query_split(splits, thumbnail_cache) if needs_query else splits


def _use_entire_pool(dataset: Dataset, splits: Splits, classes: list[str], thumbnail_cache: ThumbnailCache) -> Task:
    """Train on all images of the classes and all backgrounds. Drop duplicates of the query set if no class is lost."""
    background_paths = {sample.path for sample in dataset.samples if not sample.labels}
    pool = [sample for sample in splits.pool if sample.labels or sample.path in background_paths]
    if missing_labels := set(range(len(classes))) - collect_labels(pool):
        missing_name = classes[min(missing_labels)]
        raise InputError(f"class {missing_name!r} has no training image; label one, or omit the class with --classes")
    support, exclusions = exclude_duplicates(pool, splits.query, thumbnail_cache, "trained on")
    has_every_class = len(collect_labels(support)) == len(classes)
    return Task(classes, support, exclusions=exclusions) if has_every_class else Task(classes, pool)


def _add_cross_validation(task: Task, fold_count: int, thumbnail_cache: ThumbnailCache) -> Task:
    if not fold_count:
        return replace(task, query_rule=QueryRule.FOLDS_DISABLED)
    task, scenes = _add_folds(task, fold_count, thumbnail_cache)
    if not task.folds:
        is_single_scene = len(set(scenes.ids.values())) == 1 < len(task.support)
        return replace(task, query_rule=QueryRule.SINGLE_SCENE if is_single_scene else QueryRule.TOO_FEW_SCENES)
    splits = ((fold, [sample.path for sample in task.hold_out(fold).support]) for fold in task.folds)
    return replace(
        task,
        query=task.fold_samples,
        query_rule=QueryRule.CROSS_VALIDATION,
        scene_ids=scenes.ids,
        scope=find_scope(splits, scenes.recordings),
    )


def _add_folds(task: Task, fold_count: int, thumbnail_cache: ThumbnailCache) -> tuple[Task, Scenes]:
    folds, scenes = split_folds(task.support, fold_count, thumbnail_cache)
    in_folds = {sample for fold in folds for sample in fold}
    exclusion = Exclusion(ExclusionReason.TIME_GAP, "in no fold: too close or similar to a frame of another fold")
    gap = {sample.name: exclusion for sample in task.support if folds and sample not in in_folds}
    return replace(task, folds=folds, exclusions=task.exclusions | gap), scenes


def _add_held_out_evaluation(task: Task, splits: Splits, settings: Settings, thumbnail_cache: ThumbnailCache) -> Task:
    query, exclusions = exclude_duplicates(splits.query, task.support, thumbnail_cache, "evaluated")
    gap_exclusion = Exclusion(ExclusionReason.TIME_GAP, "not used: too close or similar to a frame across the split")
    gap = dict.fromkeys(splits.gap, gap_exclusion)
    task = replace(task, query=query, query_rule=splits.query_rule, exclusions=task.exclusions | exclusions | gap)
    if settings.select == Selection.BEST:
        task = _add_validation_set(task, splits, settings, thumbnail_cache)
    # A holdout set with a gap was split by time, so its recordings are on both sides by design.
    scenes = find_scenes(task.support + task.query, thumbnail_cache, task.query, links_recordings=not splits.gap)
    scope = find_scope([(task.query, [sample.path for sample in task.support])], scenes.recordings)
    task = replace(task, scene_ids=scenes.ids, scope=scope)
    if splits.query_rule is QueryRule.HOLDOUT:  # a large pool was split by name only; a user's split is never changed
        task = exclude_shared_scenes(task)
    if not collect_labels(task.query):
        raise InputError(f"the query set has no object of {', '.join(task.classes)}; label more, or change --classes")
    if settings.folds:
        return _add_folds(task, settings.folds, thumbnail_cache)[0]
    spare = task.validation or splits.validation or set(splits.pool) - set(task.support)
    candidates = shuffle_by_name(spare, SPLIT_SEED)[:MAX_THRESHOLD_IMAGES]
    threshold_images, _ = exclude_duplicates(candidates, task.support + task.query, thumbnail_cache, "used")
    return replace(task, threshold_images=threshold_images)


def _add_validation_set(task: Task, splits: Splits, settings: Settings, thumbnail_cache: ThumbnailCache) -> Task:
    """Validate on half of a query set that is not a test split, on the validation split, or on part of the pool."""
    if splits.query_rule is not QueryRule.TEST_SPLIT:
        validation, query = split_holdout(task.query, 0.5, thumbnail_cache)
        if not query:
            raise InputError("--select best needs each class in two scenes of the query set; use --select last")
        is_holdout = splits.query_rule is QueryRule.HOLDOUT
        query_rule = QueryRule.HALF_OF_HOLDOUT if is_holdout else QueryRule.HALF_OF_VALIDATION_SPLIT
        task = replace(task, query=query, query_rule=query_rule)
    elif splits.validation:
        validation = splits.validation
    elif settings.shot_count:
        validation = shuffle_by_name(set(splits.pool) - set(task.support), SPLIT_SEED)[:MAX_SPARE_VALIDATION_IMAGES]
    else:
        support, validation = split_holdout(task.support, HOLDOUT_FRACTION, thumbnail_cache)
        task = replace(task, support=support)
    validation, exclusions = exclude_duplicates(validation, task.support + task.query, thumbnail_cache, "validated on")
    if not collect_labels(validation):
        raise InputError("--select best needs labelled validation images, and none remain; use --select last")
    return replace(task, validation=validation, exclusions=task.exclusions | exclusions)


def _count_warnings(dataset: Dataset, splits: Splits, classes: list[str], settings: Settings) -> dict[str, int]:
    counts = dataset.warning_counts.copy()
    if settings.classes is None:
        counts["classes with no box skipped"] = len(dataset.classes) - len(classes)
        if settings.shot_count:
            counts["background images not sampled as shots"] = sum(not sample.boxes for sample in splits.pool)
    return dict(+counts)
