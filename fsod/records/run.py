"""Reading and writing a run directory. NumPy is imported lazily, so that it loads after a run's meter has started."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from fsod.errors import InputError
from fsod.records.migrations import migrate_run
from fsod.records.schema import RunRecord
from fsod.utils.paths import PathLike

if TYPE_CHECKING:
    from fsod.structures.dataset import GroundTruth
    from fsod.structures.detections import Detections

RECORD_FILE = "run.json"
MODEL_FILE = "model.safetensors"
PREDICTIONS_FILE = "predictions.json"
GROUND_TRUTH_FILE = "ground_truth.json"
EMISSIONS_FILE = "emissions.csv"
RUN_FILES = (RECORD_FILE, MODEL_FILE, PREDICTIONS_FILE, GROUND_TRUTH_FILE, EMISSIONS_FILE)


class Run(RunRecord):
    """A run's record and its directory. It is accepted wherever the path of a run directory is."""

    folder: Path

    @classmethod
    def from_record(cls, record: RunRecord, run_directory: PathLike) -> Run:
        """Return `record` with its directory."""
        return cls(folder=Path(os.path.abspath(run_directory)), **dict(record))

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        accuracy = f"{self.metrics}, {self.task.scored_by}" if self.metrics else "no metrics"
        source = "measured" if self.energy.measured else "estimated"
        return f"<Run {self.folder.name}: {accuracy}; {self.finetune.wh:.3g} Wh, {source}>"

    __str__ = __repr__


def open_run(folder: PathLike) -> Run:
    """Return a stored run, as `train` returned it."""
    return Run.from_record(read_record(folder), folder)


def read_record(folder: PathLike) -> RunRecord:
    """Return the `run.json` of a run directory, migrated to the current schema."""
    path = Path(folder, RECORD_FILE)
    try:
        return RunRecord.model_validate(migrate_run(json.loads(path.read_bytes())))
    except OSError as error:
        raise InputError(f"{folder}: not a run directory ({RECORD_FILE}: {error.strerror})") from error
    except ValidationError as error:
        details = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, details['loc']))}: {details['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a valid run record: {error}") from error


def find_record_of_model(model_path: Path) -> RunRecord | None:
    """Return the record of the run directory that contains a checkpoint, or None."""
    is_in_run = model_path.suffix == ".safetensors" and (model_path.parent / RECORD_FILE).exists()
    return read_record(model_path.parent) if is_in_run else None


def write_record(run_directory: Path, record: RunRecord) -> None:
    """Write `run.json`."""
    text = json.dumps(record.model_dump(mode="json"), indent=1, allow_nan=False)
    (run_directory / RECORD_FILE).write_text(text + "\n")


def write_evaluation_files(run_directory: Path, ground_truth: GroundTruth, predictions: Sequence[Detections]) -> None:
    """Write `ground_truth.json` and `predictions.json`."""
    from fsod.structures import coco

    (run_directory / GROUND_TRUTH_FILE).write_text(json.dumps(coco.to_coco_ground_truth(ground_truth)))
    coco.write_coco_results(run_directory / PREDICTIONS_FILE, predictions)


def read_evaluation_files(run_directory: Path) -> tuple[GroundTruth, list[Detections]]:
    """Return the contents of `ground_truth.json` and `predictions.json`."""
    from fsod.structures import coco

    try:
        ground_truth = coco.parse_coco_ground_truth((run_directory / GROUND_TRUTH_FILE).read_bytes())
        return ground_truth, coco.read_coco_results(run_directory / PREDICTIONS_FILE, ground_truth)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{run_directory}: cannot read {GROUND_TRUTH_FILE} and {PREDICTIONS_FILE}: {str(error)[:300]}"
        ) from error
