"""Grouping a study's runs, with means and confidence intervals. Incomparable energy values are never combined."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from fsod.enums import RecipeName, Selection, Strategy
from fsod.errors import InputError, format_count
from fsod.evaluation.bootstrap import get_t_quantile
from fsod.evaluation.coco_eval import compute_map
from fsod.evaluation.metrics import select_images
from fsod.records.run import read_evaluation_files, read_record
from fsod.records.schema import EvaluatedRecord, RunRecord, compute_efficiency_factor
from fsod.studies.manifest import Manifest, Trial


class Measure(StrEnum):
    """A reported value of a run. The values are the names of CSV files and columns."""

    MAP = "map"
    WH = "wh"
    EF = "ef"
    MAP50 = "map50"
    EF50 = "ef50"


class TrialResult(NamedTuple):
    """A finished trial."""

    trial: Trial
    record: EvaluatedRecord

    def get_value(self, measure: Measure) -> float:
        """Return the value in percent, or in Wh for the energy."""
        record = self.record
        values = record.metrics.map50_95, record.finetune.wh, record.ef, record.metrics.map50, record.ef50
        return dict(zip(Measure, values, strict=True))[measure]


class MeanAndSd(NamedTuple):
    """A mean over tasks, and the sample standard deviation, which is None for one task."""

    mean: float
    sd: float | None = None

    @classmethod
    def from_values(cls, values: Iterable[float]) -> MeanAndSd:
        """Return the statistics of one or more values."""
        values = list(values)
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def __format__(self, format_spec: str) -> str:
        mean = Decimal(format(self.mean, format_spec))  # the deviation gets the same number of decimals
        return f"{mean:f}" + ("" if self.sd is None else f" ± {Decimal(self.sd).quantize(mean):f}")


class MeanInterval(NamedTuple):
    """A mean with its 95% t-interval over `sample_count` tasks or datasets. `margin` is None for one value."""

    mean: float
    margin: float | None
    sample_count: int
    unit: str
    is_logarithmic: bool = False  # the values are logarithms of ratios, and are formatted as ratios

    @classmethod
    def from_datasets(cls, values_by_dataset: Iterable[list[float]]) -> MeanInterval | None:
        """Return the interval of per-task values, or None if there are none.

        The tasks of a dataset share a query set, so with several datasets, each contributes only its mean.
        """
        if not (groups := [values for values in values_by_dataset if values]):
            return None
        values, unit = (list(map(fmean, groups)), "dataset") if len(groups) > 1 else (groups[0], "task")
        margin = get_t_quantile(len(values)) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(fmean(values), margin, len(values), unit)

    def __format__(self, format_spec: str) -> str:
        values = (self.mean + sign * (self.margin or 0) for sign in (-1, 0, 1))
        low, mean, high = (format(math.exp(value) if self.is_logarithmic else value, format_spec) for value in values)
        if self.margin is None:
            return f"{mean}, from only one task"
        return f"{mean} [{low} to {high}] over {self.sample_count} {self.unit}s"


class TrialGroup(NamedTuple):
    """The trials that differ only in their seed."""

    dataset: str
    recipe: RecipeName
    select: Selection
    strategy: Strategy
    shots: int
    results: list[TrialResult]

    @property
    def label(self) -> str:
        """The setting, without the dataset."""
        return f"{self.recipe}, {self.strategy}, {self.select}, K = {self.shots}"

    def compute_statistics(self, measure: Measure) -> MeanAndSd:
        """Return the statistics over the tasks."""
        return MeanAndSd.from_values(result.get_value(measure) for result in self.results)

    def compute_mean(self, measure: Measure) -> float:
        """Return the mean over the tasks."""
        return self.compute_statistics(measure).mean


def group_by[Item, Key: Hashable](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return key -> items, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def group_trials(results: Iterable[TrialResult]) -> list[TrialGroup]:
    """Return the groups in the order of the paper's tables."""
    axes = TrialGroup._fields[:-1]
    by_setting = group_by(results, lambda result: tuple(getattr(result.trial, axis) for axis in axes))
    return sorted(
        (TrialGroup._make((*key, members)) for key, members in by_setting.items()),
        key=lambda group: (
            group.dataset,
            group.recipe,
            group.select == Selection.BEST,
            list(Strategy).index(group.strategy),
            group.shots,
        ),
    )


def get_energy_label(record: RunRecord) -> str:
    """Return a description of the probe, the machine and the release. Only runs with equal labels are comparable."""
    energy, machine = record.energy, record.machine
    details = [f"{energy.probe} probe"]
    if "tdp_watts" in energy.assumptions:
        details.append(f"TDP {energy.assumptions['tdp_watts']:g} W")
    details += [str(energy.assumptions[key]) for key in ("reference", "gpu_model") if key in energy.assumptions]
    # Virtual machines report one model name for different CPUs.
    cpu = f"{machine.cpu} ({machine.instruction_set})"
    threads = f"{format_count(machine.threads, 'thread')} of {machine.logical_cpus}"
    release = f"fsod-energy {machine.packages.get('fsod-energy', 'from source')}"
    source = "Measured" if energy.measured else "Estimated"
    return f"{source} energy ({', '.join(details)}) on {cpu}, {threads}, {record.options.precision}, {release}"


def read_results(study_directory: Path, manifest: Manifest) -> tuple[list[TrialResult], dict[str, str], list[str]]:
    """Return the finished trials, the error messages of failed or unreadable ones by name, and the pending names."""
    results, failures, pending = [], {}, []
    for trial in manifest.trials:
        if (run_directory := trial.get_run_directory(study_directory)).exists():
            try:
                results.append(TrialResult(trial, EvaluatedRecord.from_record(read_record(run_directory))))
            except InputError as error:
                failures[trial.name] = str(error)
        elif trial.name in manifest.failures:
            failures[trial.name] = manifest.failures[trial.name]
        else:
            pending.append(trial.name)
    return results, failures, pending


def align_query_sets(results: list[TrialResult], study_directory: Path) -> tuple[list[TrialResult], list[str]]:
    """Return the results with `last` evaluated on the query set of `best`, and notes on what that changed.

    Without a test split, `best` validates on half of the query set of `last`. The halves are the same in every task,
    so an easier half would look like a consistent gain.
    """
    aligned, notes = [], []
    for dataset, members in group_by(results, lambda result: result.trial.dataset).items():
        best_tasks = [record.task for trial, record in members if trial.select == Selection.BEST]
        validation_names = {entry.path for task in best_tasks for entry in task.validation}
        query_names, is_reevaluated = {entry.path for task in best_tasks for entry in task.query}, False
        for result in members:
            if result.trial.select == Selection.BEST or validation_names.isdisjoint(
                entry.path for entry in result.record.task.query
            ):
                aligned.append(result)
                continue
            try:
                aligned.append(_evaluate_subset(result, query_names, study_directory))
                is_reevaluated = True
            except InputError as error:
                notes.append(f"{result.trial.name} is excluded from the hypotheses, budgets and figures: {error}")
        if is_reevaluated:
            notes.append(
                f"{dataset} has no test split, so best is evaluated on only {len(query_names)} of the query images of "
                "last. The hypotheses, budgets and figures evaluate last on those too. Other tables are as recorded."
            )
    return aligned, notes


def find_pareto_front[Item](items: Iterable[Item], get_mean: Callable[[Item, Measure], float]) -> list[Item]:
    """Return, by ascending energy, the items with a higher mAP than every item that uses no more energy."""
    front: list[Item] = []
    for item in sorted(items, key=lambda item: (get_mean(item, Measure.WH), -get_mean(item, Measure.MAP))):
        if not front or get_mean(item, Measure.MAP) > get_mean(front[-1], Measure.MAP):
            front.append(item)
    return front


def _evaluate_subset(result: TrialResult, names: set[str], study_directory: Path) -> TrialResult:
    trial, record = result
    ground_truth, predictions = read_evaluation_files(trial.get_run_directory(study_directory))
    indices = [index for index, sample in enumerate(ground_truth.samples) if sample.name in names]
    metrics = compute_map(*select_images(ground_truth, predictions, indices), record.metrics.max_detections)
    ef, ef50 = (compute_efficiency_factor(value, record.finetune.wh) for value in (metrics.map50_95, metrics.map50))
    return TrialResult(trial, record.model_copy(update={"metrics": metrics, "ef": ef, "ef50": ef50}))
