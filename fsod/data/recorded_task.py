"""Rebuilding a stored run's task from the dataset as it is now."""

import os
from typing import NamedTuple

from fsod.data.integrity import verify_images
from fsod.data.loader import read_merged_dataset
from fsod.records.migrations import get_format_rules
from fsod.records.schema import ImageEntry, RunRecord
from fsod.structures.dataset import Dataset, Sample, remap_labels
from fsod.structures.task import Exclusion, Task
from fsod.utils.paths import PathsLike, to_path_list


class RecordedTask(NamedTuple):
    """A run's task with verified samples, and how its images differ from the record."""

    dataset: Dataset
    task: Task
    mismatches: list[str]


def load_recorded_task(record: RunRecord, data: PathsLike | None = None) -> RecordedTask | None:
    """Return the task, or None if the dataset does not exist. `data` overrides the recorded location."""
    paths, entry = to_path_list(data or record.options.data), record.task
    if not all(map(os.path.exists, paths)):
        return None
    dataset = read_merged_dataset(paths, strict=False, unlabelled=record.options.unlabelled)
    image_entries = entry.support + entry.validation + entry.query + entry.threshold_images
    names = dict.fromkeys(image.path for image in image_entries)
    present = {sample.name: sample for sample in dataset.samples if sample.name in names}
    samples = remap_labels(present.values(), dataset.classes, entry.classes)
    samples, errors = verify_images(samples, drop_repeated_boxes=get_format_rules(record).drops_repeated_boxes)
    verified = {sample.name: sample for sample in samples}
    mismatches = [f"{name} is missing from the dataset" for name in names if name not in present] + errors

    def get_samples(images: list[ImageEntry]) -> list[Sample]:
        pairs = [(image, verified[image.path]) for image in images if image.path in verified]
        for image, sample in pairs:
            if sample.sha256 != image.sha256:
                mismatches.append(f"the image {sample.name} has changed")
            if sample.labels_sha256 != image.labels_sha256:
                mismatches.append(f"the labels of {sample.name} have changed")
        return [sample for _, sample in pairs]

    task = Task(
        entry.classes,
        support=get_samples(entry.support),
        query=get_samples(entry.query),
        query_rule=entry.query_rule,
        validation=get_samples(entry.validation),
        threshold_images=get_samples(entry.threshold_images),
        folds=[[verified[name] for name in fold if name in verified] for fold in entry.folds],
        exclusions={name: Exclusion(reason, entry.left_out.get(name, "")) for name, reason in entry.exclusions.items()},
    )
    return RecordedTask(dataset, task, list(dict.fromkeys(mismatches)))
