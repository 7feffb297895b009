"""`fsod.study`: plan a grid of trials, and run those that have not finished."""

import itertools
import logging
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from fsod.config.settings import Settings
from fsod.data.loader import read_dataset
from fsod.data.similarity import ThumbnailCache
from fsod.data.task import build_task, select_classes
from fsod.enums import Selection
from fsod.errors import InputError, format_count
from fsod.inference.weights import RANDOM_WEIGHTS, resolve_weights
from fsod.media.image import read_image_size
from fsod.structures.dataset import Dataset
from fsod.structures.task import Task
from fsod.studies.cluster import run_on_cluster
from fsod.studies.manifest import (
    MANIFEST_FILE,
    ContentHasher,
    InputEntry,
    Manifest,
    Trial,
    read_manifest,
    write_manifest,
)
from fsod.studies.worker import TrialJob, Worker
from fsod.training.presets import build_recipe
from fsod.utils.files import compute_file_sha256
from fsod.utils.locks import lock_host, lock_path
from fsod.utils.meters import create_meter
from fsod.utils.paths import PathLike, PathsLike, get_dataset_name, to_path_list
from fsod.utils.progress import Progress

logger = logging.getLogger("fsod")


@dataclass(frozen=True)
class Study:
    """The study directory, and the names of the requested trials by status."""

    folder: Path
    finished: list[str]
    pending: list[str]
    failures: dict[str, str]  # trial name -> error message


def study(
    data: PathsLike,
    out: PathLike,
    *,
    shots: Sequence[int] = (1, 2, 3, 5, 10, 30),
    strategies: Sequence[str] = ("det", "head", "full"),
    select: Sequence[str] = ("last", "best"),
    recipes: Sequence[str] = ("lean",),
    tasks: int = 3,
    seed: int = 0,
    weights: PathLike | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Run or resume the grid in `out`, and return its status. Task seeds start at `seed`. `options` are `train`'s."""
    directory, paths = Path(os.path.abspath(out)), list(map(os.path.abspath, to_path_list(data)))
    names = [_get_stable_name(directory, path) for path in paths]
    if len(set(names)) < len(names):
        raise InputError(f"datasets are identified by directory name, so these must differ: {', '.join(names)}")
    grid = itertools.product(names, shots, strategies, select, recipes, range(seed, seed + tasks))
    points = [dict(zip(Trial.model_fields, values, strict=True)) for values in dict.fromkeys(grid)]
    if not points:
        raise InputError(f"the grid is empty; set --tasks (now {tasks}) to 1 or more, and give every axis a value")
    for point in points:
        shared = Settings.parse_values(data=point["dataset"], **_omit_keys(point, "dataset"), **options)
    trials = list(map(Trial.model_validate, points))

    with lock_host():  # planning would add to the energy readings of another study
        named_paths = zip(names, paths, strict=True)
        datasets = {name: read_dataset(path, unlabelled=shared.unlabelled) for name, path in named_paths}
        for dataset in datasets.values():
            select_classes(dataset, shared.classes)
        if not scheduler:
            _check_hardware(shared)
        base_path, hasher = resolve_weights(weights), ContentHasher()
        manifest = Manifest(
            datasets={
                name: InputEntry(path=path, sha256=hasher.hash_dataset(datasets[name]))
                for name, path in zip(names, paths, strict=True)
            },
            weights=InputEntry(path=str(base_path), sha256=compute_file_sha256(base_path)) if base_path else None,
            settings=shared.model_dump(mode="json", exclude={"data", "weights", *Trial.model_fields}),
            trials=trials,
        )
        _merge_stored_manifest(manifest, directory)
        pending = [trial for trial in trials if not trial.get_run_directory(directory).exists()]
        random.Random(seed).shuffle(pending)  # so that thermal drift does not follow one axis
        jobs, failures = _create_jobs(pending, manifest, directory, datasets, hasher)

    axes = (",".join(map(str, values)) for values in (names, shots, strategies, select, recipes))
    logger.info("Grid       %s x shots %s x %s x %s x %s x %s", *axes, format_count(tasks, "task"))
    counts = len(trials), len(trials) - len(pending), len(jobs), len(failures)
    logger.info("Trials     %d in total: %d finished, %d to run, %d invalid", *counts)
    for message in dict.fromkeys(failures.values()):
        logger.info("           %s", message)

    if not dry_run:
        with _lock_study(directory):
            manifest = _merge_stored_manifest(manifest, directory)
            manifest.failures = _omit_keys(manifest.failures, *(trial.name for trial in trials)) | failures
            write_manifest(directory, manifest)
            jobs = {name: job for name, job in jobs.items() if not job.run_directory.exists()}
            with Progress("Running" if progress and jobs else None, len(jobs), "trials") as progress_bar:
                for name, error in run_on_cluster(scheduler, jobs) if scheduler and jobs else _run_locally(jobs):
                    if error:
                        failures[name] = manifest.failures[name] = error
                        write_manifest(directory, manifest)
                    progress_bar.update()
    finished = dict.fromkeys(trial.name for trial in trials if trial.get_run_directory(directory).exists())
    remaining = [trial.name for trial in pending if trial.name not in failures and trial.name not in finished]
    return Study(directory, list(finished), remaining, failures)


def _get_stable_name(directory: Path, path: str) -> str:
    """Return the dataset's name in the stored manifest, or else the name of its directory."""
    stored = read_manifest(directory).datasets if (directory / MANIFEST_FILE).exists() else {}
    return next((name for name, entry in stored.items() if entry.path == path), get_dataset_name(path))


def _check_hardware(settings: Settings) -> None:
    """Raise one `InputError` now for an unavailable device, precision or probe, and not one per trial."""
    from fsod.utils.device import DeviceConfig

    with create_meter(settings.probe, settings.tdp):
        DeviceConfig.from_options(settings.device, settings.precision, settings.threads)


def _merge_stored_manifest(manifest: Manifest, directory: Path) -> Manifest:
    if (directory / MANIFEST_FILE).exists():
        return manifest.merge_with(read_manifest(directory))
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise InputError(f"{directory} already exists and is not a study; use another --out")
    return manifest


@contextmanager
def _lock_study(directory: Path) -> Iterator[None]:
    def raise_already_running() -> None:
        raise InputError(f"another study is running in {directory}; wait for it, or use another --out")

    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ".lock").touch()
    except OSError as error:
        raise InputError(f"cannot write {directory}: {error.strerror}") from error
    with lock_path(directory / ".lock", on_wait=raise_already_running):
        yield


def _create_jobs(
    trials: list[Trial], manifest: Manifest, directory: Path, datasets: dict[str, Dataset], hasher: ContentHasher
) -> tuple[dict[str, TrialJob], dict[str, str]]:
    """Return the jobs of the valid trials and the error messages of the others, by trial name."""
    thumbnail_cache, jobs, errors = ThumbnailCache(), {}, {}

    @cache
    def build_shared_task(dataset: str, shots: int, seed: int, select: Selection) -> tuple[Task, str]:
        settings = Settings.parse_values(data=dataset, shots=shots, seed=seed, select=select, **manifest.settings)
        task = build_task(datasets[dataset], settings, thumbnail_cache)
        support = [replace(sample, size_wh=read_image_size(sample.path)) for sample in task.support]
        return replace(task, support=support), hasher.hash_task(task)

    for trial in trials:
        settings = _build_trial_settings(trial, manifest)
        try:
            task, task_sha256 = build_shared_task(trial.dataset, trial.shots, trial.seed, trial.select)
            build_recipe(settings, task, from_scratch=manifest.weights is None)
        except InputError as error:
            errors[trial.name] = f"{trial.dataset}: {error}"
            continue
        jobs[trial.name] = TrialJob(
            settings=settings,
            task_sha256=task_sha256,
            weights_sha256=manifest.weights.sha256 if manifest.weights else None,
            run_directory=trial.get_run_directory(directory),
        )
    return jobs, errors


def _build_trial_settings(trial: Trial, manifest: Manifest) -> Settings:
    weights = manifest.weights.path if manifest.weights else RANDOM_WEIGHTS
    data_path = manifest.datasets[trial.dataset].path
    settings = Settings.parse_values(data=data_path, weights=weights, **trial.run_options, **manifest.settings)
    if trial.select is Selection.BEST:
        return settings
    return settings.model_copy(update={"recipe_values": _omit_keys(settings.recipe_values, "validations", "patience")})


def _run_locally(jobs: dict[str, TrialJob]) -> Iterator[tuple[str, str | None]]:
    with Worker() as worker:
        for name, job in jobs.items():
            yield name, worker.run_trial(job)


def _omit_keys(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in values if key not in keys}
