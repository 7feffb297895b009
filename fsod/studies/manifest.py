"""A study's trials, and `study.json`, which prevents a resumed study from mixing incomparable runs."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fsod.enums import RecipeName, Selection, Strategy
from fsod.errors import InputError, raise_if_errors
from fsod.records.migrations import migrate_study
from fsod.records.schema import FORMAT_VERSION
from fsod.structures.dataset import Dataset, Sample
from fsod.structures.task import Task
from fsod.utils.atomic import write_atomically
from fsod.utils.files import compute_file_sha256

MANIFEST_FILE = "study.json"


class Trial(BaseModel):
    """One point of the grid, and one run."""

    model_config = ConfigDict(frozen=True)

    dataset: str
    shots: int
    strategy: Strategy
    select: Selection
    recipe: RecipeName
    seed: int  # identifies the task, which is the same for every strategy, selection and recipe

    @property
    def name(self) -> str:
        """The name of the run directory."""
        return f"{self.dataset}-k{self.shots}-{self.strategy}-{self.select}-{self.recipe}-seed{self.seed}"

    @property
    def run_options(self) -> dict[str, Any]:
        """The fields that are also fields of `Settings`."""
        return self.model_dump(mode="json", exclude={"dataset"})

    def get_run_directory(self, study_directory: Path) -> Path:
        """Return the run directory, which exists only once the trial has finished."""
        return study_directory / "runs" / self.name


class InputEntry(BaseModel):
    """The location and checksum of a dataset or a checkpoint."""

    path: str
    sha256: str


class Manifest(BaseModel):
    """The schema of `study.json`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format_version: int = FORMAT_VERSION
    datasets: dict[str, InputEntry]
    weights: InputEntry | None
    settings: dict[str, Any]  # the fields of `Settings` that all trials share
    trials: list[Trial] = Field(validation_alias="cells", serialization_alias="cells")
    failures: dict[str, str] = {}  # trial name -> error message

    def merge_with(self, stored: Manifest) -> Manifest:
        """Return the union with a stored manifest. Raise `InputError` if the inputs or shared settings have changed."""
        changes = [
            f"the dataset {name!r} has changed"
            for name, entry in self.datasets.items()
            if stored.datasets.get(name, entry).sha256 != entry.sha256
        ]
        if (self.weights and self.weights.sha256) != (stored.weights and stored.weights.sha256):
            changes.append("the weights have changed")
        names = (self.settings.keys() | stored.settings.keys()) - {"unlabelled"}  # the dataset checksums cover it
        changes += [
            f"{name} has changed from {stored.settings.get(name)} to {self.settings.get(name)}"
            for name in sorted(names)
            if self.settings.get(name) != stored.settings.get(name)
        ]
        raise_if_errors([f"{change} since the study started; revert that, or use another --out" for change in changes])
        trials, datasets = list(dict.fromkeys(stored.trials + self.trials)), stored.datasets | self.datasets
        return self.model_copy(update={"datasets": datasets, "trials": trials, "failures": stored.failures})


def read_manifest(study_directory: Path) -> Manifest:
    """Return `study.json`, migrated to the current schema."""
    path = study_directory / MANIFEST_FILE
    try:
        return Manifest.model_validate(migrate_study(json.loads(path.read_bytes())))
    except OSError as error:
        raise InputError(f"{study_directory}: not a study ({MANIFEST_FILE}: {error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a valid study manifest: {error}") from error


def write_manifest(study_directory: Path, manifest: Manifest) -> None:
    """Replace `study.json` atomically."""
    with write_atomically(study_directory / MANIFEST_FILE, overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps(manifest.model_dump(mode="json"), indent=1))


class ContentHasher:
    """Computes a SHA-256 over the classes and each image's split, name, bytes and boxes. Each file is read once."""

    def __init__(self) -> None:
        self._hash_file = cache(lambda path: compute_file_sha256(path) if os.access(path, os.R_OK) else None)

    def hash_dataset(self, dataset: Dataset) -> str:
        """Return the checksum of all splits."""
        return self._hash_splits(dataset.classes, dataset.splits)

    def hash_task(self, task: Task) -> str:
        """Return the checksum of the support, validation and query sets."""
        splits = {"support": task.support, "validation": task.validation, "query": task.query}
        return self._hash_splits(task.classes, splits)

    def _hash_splits(self, classes: list[str], splits: dict[str, list[Sample]]) -> str:
        digest = hashlib.sha256(json.dumps(classes).encode())
        for split, samples in splits.items():
            for sample in samples:
                fields = [split, sample.name, self._hash_file(sample.path), sample.labels_sha256]
                digest.update(json.dumps(fields).encode())
        return digest.hexdigest()
