"""The results that a run's report shows: its stored evaluation, or a new one on other labelled images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fsod.commands.evaluate import evaluate_models, select_split
from fsod.data.integrity import verify_images
from fsod.data.loader import read_dataset
from fsod.data.recorded_task import load_recorded_task
from fsod.errors import InputError, raise_if_errors
from fsod.evaluation.metrics import compute_metrics
from fsod.inference.model import load
from fsod.records.run import read_evaluation_files, read_record
from fsod.records.schema import EvaluatedRecord, Metrics, RunRecord
from fsod.structures.dataset import Dataset, GroundTruth, Sample
from fsod.structures.detections import Detections
from fsod.utils.paths import PathLike


class LoadedRun(NamedTuple):
    """A run and its evaluation. A sample of `ground_truth` has no path if its image is unavailable."""

    name: str
    record: RunRecord
    metrics: Metrics
    ground_truth: GroundTruth
    predictions: list[Detections]
    thresholds: list[float]  # by label
    scene_ids: list[int]  # by image
    new_data: str | None = None  # the dataset that it was evaluated on, if that is not its own
    data_warning: str | None = None

    @property
    def image_kind(self) -> str:
        """How the evaluated images relate to the training."""
        return "new" if self.new_data else str(self.record.task.scored_by)


def load_runs(directories: list[Path], data: PathLike | None) -> list[LoadedRun]:
    """Return the runs, evaluated on `data` if it has new images, and otherwise with their stored results."""
    parent = os.path.commonpath([directory.resolve().parent for directory in directories])
    names = [str(directory.resolve().relative_to(parent)) for directory in directories]
    records = list(map(read_record, directories))
    dataset = read_dataset(data, strict=False) if data else None
    if dataset is None or _is_own_dataset(records, dataset):
        return [_load_stored_results(*run, data) for run in zip(names, records, directories, strict=True)]

    raise_if_errors(dataset.errors)
    evaluations = evaluate_models([load(directory, precision="fp32") for directory in directories], dataset)
    return [
        LoadedRun(name, record, *evaluation, new_data=dataset.root.name)
        for name, record, evaluation in zip(names, records, evaluations, strict=True)
    ]


def _is_own_dataset(records: list[RunRecord], dataset: Dataset) -> bool:
    """Return whether the dataset has each run's query set, and no image to evaluate that the run did not use."""
    index_sha256 = dataset.index_sha256
    tasks = [record.task for record in records if record.task.data_sha256 != index_sha256]
    candidates = select_split(dataset, None) if tasks and dataset.splits else []
    checksums = {sample.sha256 for sample in verify_images(candidates)[0]}
    return all(
        checksums.issuperset(entry.sha256 for entry in task.query)
        and checksums.issubset(entry.sha256 for entry in task.support + task.validation + task.query)
        for task in tasks
    )


def _load_stored_results(name: str, record: RunRecord, directory: Path, data: PathLike | None) -> LoadedRun:
    metrics, (ground_truth, predictions) = EvaluatedRecord.from_record(record).metrics, read_evaluation_files(directory)
    thresholds, scene_ids = record.class_thresholds, record.task.query_scenes
    if not len(ground_truth.samples) == len(record.task.query) == len(scene_ids):
        raise InputError(f"{directory}: its files list different query sets; run `fsod audit` on it")
    if not metrics.interval:
        metrics = compute_metrics(ground_truth, predictions, thresholds, scene_ids)
    available, warning = _load_query_samples(record, data)
    paths = {(sample.name, sample.sha256): sample.path for sample in available}
    samples = [
        replace(sample, path=paths.get((entry.path, entry.sha256), ""), sha256=entry.sha256)
        for sample, entry in zip(ground_truth.samples, record.task.query, strict=True)
    ]
    ground_truth = ground_truth._replace(samples=samples)
    return LoadedRun(name, record, metrics, ground_truth, predictions, thresholds, scene_ids, data_warning=warning)


def _load_query_samples(record: RunRecord, data: PathLike | None) -> tuple[list[Sample], str | None]:
    """Return the query images that are still available, and a warning if some are not."""
    try:
        recorded = load_recorded_task(record, data)
    except InputError as error:
        return [], f"The errors have no images, because the dataset cannot be read: {error}"
    if recorded is None:
        return [], "The errors have no images, because the dataset has moved; pass --data."
    changes = "; ".join(recorded.mismatches[:3])
    return recorded.task.query, f"The dataset has changed since the run: {changes}." if changes else None
