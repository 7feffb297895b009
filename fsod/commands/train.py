"""`fsod.train`. It starts the meter before it imports PyTorch, so that start-up energy is recorded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fsod.config.settings import Settings
from fsod.errors import CpuContentionError, translate_memory_errors
from fsod.records.run import Run
from fsod.utils.atomic import find_free_path, write_atomically
from fsod.utils.meters import attach_gpu_probe, create_meter
from fsod.utils.paths import (
    PathLike,
    PathsLike,
    get_dataset_name,
    get_dataset_root,
    require_existing_paths,
    require_outside,
    to_path_list,
)


def train(
    data: PathsLike,
    shots: int | Literal["all"] | None = None,
    *,
    strategy: str | None = None,
    select: str = "last",
    recipe: str = "lean",
    seed: int = 0,
    classes: Sequence[str] | None = None,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Fine-tune on `shots` images per class, or on all labelled images, and return the evaluated run.

    `options` are the other fields of `Settings`: unlabelled, folds, flips, epochs, imgsz, batch, lr, threads, device,
    precision, budget_wh, budget_seconds, probe, tdp, grams_co2_per_kwh and recipe_values.
    """
    paths = require_existing_paths(data)
    options |= {"strategy": strategy, "select": select, "recipe": recipe, "seed": seed, "classes": classes}
    options |= {"data": paths[0] if len(paths) == 1 else paths, "shots": shots, "weights": weights}
    settings = Settings.parse_values(**options)
    return execute_run(settings, Path(out) if out is not None else _find_default_directory(settings), progress)


def execute_run(settings: Settings, output_directory: Path, show_progress: bool, allow_contention: bool = True) -> Run:
    """Write a run atomically and return it. Without `allow_contention`, CPU contention raises an error."""
    with (
        create_meter(settings.probe, settings.tdp) as meter,
        write_atomically(output_directory, is_directory=True) as staging_directory,
        translate_memory_errors("lower --batch, --imgsz or --threads, or use --strategy head or det"),
    ):
        from fsod.pipeline import run_pipeline
        from fsod.utils.device import DeviceConfig

        config = DeviceConfig.from_options(settings.device, settings.precision, settings.threads)
        attach_gpu_probe(meter, settings.device)
        with config.use_threads():
            record = run_pipeline(settings, config, meter, staging_directory, show_progress)
        if record.energy.is_contended and not allow_contention:
            raise CpuContentionError(f"other processes used {record.energy.other_cpu_share:.0%} of the CPU time")
    return Run.from_record(record, output_directory)


def _find_default_directory(settings: Settings) -> Path:
    paths = to_path_list(settings.data)
    suffix = "" if settings.shots is None else f"-k{settings.shots}-{settings.recipe}"
    directory = find_free_path(Path("runs", get_dataset_name(paths[0]) + suffix))
    for path in paths:
        require_outside(directory, get_dataset_root(path))
    return directory
