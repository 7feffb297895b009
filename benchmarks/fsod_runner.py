"""Training with fsod-energy, as a benchmark job."""

import json
import resource
import tempfile
from pathlib import Path
from typing import Any

import fsod
from benchmarks.jobs import Result
from fsod.errors import BudgetTooSmallError
from fsod.records.schema import EvaluatedRecord

VALIDATION_SEED = 200  # not a seed of the reported tasks


def train(**options: Any) -> Result:
    """Return the metrics and costs of `fsod.train(**options)`, or an empty result if its budget is too small."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            record = EvaluatedRecord.from_record(fsod.train(out=Path(directory, "run"), progress=False, **options))
        except BudgetTooSmallError:
            return {}
    return (
        record.metrics.model_dump()
        | record.finetune.model_dump()
        | {
            "steps": record.training.steps,
            "evaluation_seconds": record.phases["score"].seconds,
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
    )


def write_validation_dataset(source: Path, out: Path) -> Path:
    """Return a `data.yaml` for `source` without its test split, so that runs are evaluated on the validation split."""
    path = out / "datasets" / source.name / "data.yaml"
    if not path.exists():
        dataset = fsod.read_dataset(source)
        directories = {split: str(Path(dataset.splits[split][0].path).parent) for split in ("train", "val")}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"names": dataset.classes} | directories))
    return path
