"""Checks of which images were used, and of leakage between them."""

import json
from collections.abc import Iterator

from fsod.audits.context import AuditContext
from fsod.audits.results import CheckResult, compare_values
from fsod.data.duplicates import find_duplicates
from fsod.data.integrity import verify_task
from fsod.data.leakage import exclude_base_training_images
from fsod.data.task import build_task
from fsod.enums import QueryRule, Selection
from fsod.record_builder import build_task_entry
from fsod.records.run import GROUND_TRUTH_FILE
from fsod.records.schema import TaskEntry
from fsod.structures.coco import to_coco_ground_truth
from fsod.structures.dataset import count_boxes

# Sentences for people, and counts of files that are not part of the task.
_DESCRIPTIVE_FIELDS = {"query_origin", "left_out", "data_notes"}


def check_separation(run: AuditContext) -> Iterator[CheckResult]:
    """Verify by checksum that no query image was used to train the model or to select its checkpoint or thresholds."""
    task, options, mismatches = run.record.task, run.options, []
    used = run.base_training_images + task.validation + task.threshold_images
    used += [] if task.is_cross_validated else task.support
    query_checksums = {entry.sha256 for entry in task.query}
    leaked_paths = [entry.path for entry in used if entry.sha256 in query_checksums]
    mismatches += [f"{path} is in the query set, but also trained or selected the model" for path in leaked_paths]
    if isinstance(options.shots, int):
        distinct_count = len({entry.sha256 for entry in task.support})
        mismatches += compare_values("classes x shots", len(task.classes) * options.shots, distinct_count)
    if bool(task.validation) != (options.select is Selection.BEST):
        mismatches.append(f"{len(task.validation)} validation images are inconsistent with select={options.select}")
    claim = f"none of the {len(task.query)} query images was used to train or select the model"
    if task.is_cross_validated:
        mismatches += _find_fold_leaks(task)
        claim = f"each of {len(task.query)} images is in one of {len(task.folds)} folds, and no scene or file is in two"
    yield CheckResult.from_mismatches("separation", mismatches, claim)


def check_data(run: AuditContext) -> Iterator[CheckResult]:
    """Verify that the images and labels are unchanged, and that no query image duplicates a training image."""
    if run.recorded_task is None:
        yield CheckResult.from_skip_reason("data", str(run.data_skip_reason))
        return
    task, mismatches = run.task, list(run.recorded_task.mismatches)
    if not mismatches:
        if to_coco_ground_truth(task.get_query_ground_truth()) != json.loads(
            (run.directory / GROUND_TRUTH_FILE).read_bytes()
        ):
            mismatches.append(f"{GROUND_TRUTH_FILE} differs from the dataset's labels")
        box_counts = count_boxes(task.support, task.classes)
        mismatches += compare_values("task.support_boxes", run.record.task.support_boxes, box_counts)
    image_count = len({*task.support, *task.validation, *task.query, *task.threshold_images})
    claim = f"all {image_count} images and their labels are unchanged"
    references = task.support + task.validation
    duplicates = {} if task.is_cross_validated else find_duplicates(task.query, references, run.thumbnail_cache)
    leaks = [f"the query image {sample.name} is {matches[0]}" for sample, matches in duplicates.items()]
    if leaks and not run.rules.excludes_near_duplicates:
        yield CheckResult.from_mismatches("data", mismatches, claim)
        yield CheckResult.from_skip_reason(
            "copies",
            f"the run's release did not exclude near-duplicates, so its mAP may be too high: {'; '.join(leaks[:5])}",
        )
    else:
        yield CheckResult.from_mismatches("data", mismatches + leaks, f"{claim}, and no query image is a duplicate")


def check_task(run: AuditContext) -> Iterator[CheckResult]:
    """Sample the task again from the requested settings, which reveals a cherry-picked support or query set."""
    if run.data_skip_reason or not run.recorded_task:
        yield CheckResult.from_skip_reason("task", str(run.data_skip_reason))
        return
    dataset, recorded = run.recorded_task.dataset, run.record.task
    has_changed = recorded.data_sha256 not in (None, dataset.index_sha256)
    if recorded.query_rule is QueryRule.TEST_SPLIT and not has_changed:
        accounted = {entry.path for entry in recorded.query} | recorded.exclusions.keys()
        if missing := [
            sample.name for sample in dataset.splits.get("test", []) if sample.boxes and sample.name not in accounted
        ]:
            messages = [f"{name} is in the test split, but not in the query set" for name in missing]
            yield CheckResult.from_mismatches("task", messages)
            return
    change = "other images of the dataset were added, removed or relabelled" if has_changed else None
    if reason := run.rules.sampling_skip_reason or run.base_skip_reason or change:
        yield CheckResult.from_skip_reason("task", reason)
        return
    task = verify_task(build_task(dataset, run.record.requested_settings, run.thumbnail_cache))
    task = exclude_base_training_images(task, run.base_training_images, dataset, run.thumbnail_cache)
    ignored_fields = _DESCRIPTIVE_FIELDS | (TaskEntry.model_fields.keys() - recorded.model_fields_set)
    entries = (entry.model_dump(exclude=ignored_fields) for entry in (recorded, build_task_entry(task, dataset)))
    yield run.conclude_derivation("task", compare_values("task", *entries), "the settings sample exactly these images")


def _find_fold_leaks(task: TaskEntry) -> list[str]:
    if sorted(name for fold in task.folds for name in fold) != sorted(entry.path for entry in task.query):
        return ["the folds do not contain each query image exactly once"]
    fold_indices = {name: index for index, fold in enumerate(task.folds) for name in fold}
    first_fold: dict[int | str, int] = {}  # by scene id or checksum
    leaks = []
    for entry, scene_id in zip(task.query, task.query_scenes, strict=True):
        index = fold_indices[entry.path]
        if {first_fold.setdefault(scene_id, index), first_fold.setdefault(entry.sha256, index)} != {index}:
            leaks.append(f"{entry.path} shares a scene or a checksum with an image in another fold")
    return leaks
