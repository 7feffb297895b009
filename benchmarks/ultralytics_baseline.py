"""Ultralytics as a black-box baseline: offline, on this project's tasks, evaluated by this project's metrics."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib
import numpy as np
import torch
from PIL import Image

from benchmarks.jobs import Result
from fsod.config.settings import Settings
from fsod.data.formats.yolo_labels import write_labels
from fsod.data.integrity import verify_task
from fsod.data.loader import read_dataset
from fsod.data.task import build_task
from fsod.evaluation.coco_eval import compute_map
from fsod.structures.coco import read_coco_results
from fsod.structures.task import Task
from fsod.utils.optional_imports import disable_telemetry

FROZEN_LAYER_COUNTS = {"det": 22, "head": 10, "full": None}


@contextmanager
def import_offline_yolo() -> Iterator[tuple[Any, Path]]:
    """Yield the `YOLO` class and a temporary directory. These variables and the font keep it offline."""
    restore_pillow = mock.patch.object(Image, "open", Image.open)  # importing Ultralytics replaces it
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ), restore_pillow, disable_telemetry:
        (config_directory := Path(directory, "Ultralytics")).mkdir()
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), config_directory / "Arial.ttf")
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=directory)
        from ultralytics import YOLO

        yield YOLO, Path(directory)


def sample_task(data: str | Path, **options: Any) -> Task:
    """Return the verified task of `fsod.train(data, **options)`."""
    return verify_task(build_task(read_dataset(data), Settings.parse_values(data=data, **options)))


def write_task(task: Task, directory: Path) -> Path:
    """Write a task as a YOLO dataset whose file names are COCO image ids, and return its `data.yaml`."""
    splits = {"train": task.support, "val": task.validation or task.support[:1], "test": task.query}
    for split, samples in splits.items():
        (directory / "images" / split).mkdir(parents=True)
        for number, sample in enumerate(samples, 1):
            shutil.copyfile(sample.path, directory / "images" / split / f"{number}{Path(sample.path).suffix}")
            write_labels(directory / "labels" / split / f"{number}.txt", sample.objects)
    description = {"path": str(directory), "names": task.classes} | {split: f"images/{split}" for split in splits}
    (directory / "data.yaml").write_text(json.dumps(description))
    return directory / "data.yaml"


def train(
    data: str,
    weights: str,
    shots: int,
    seed: int,
    threads: int,
    epochs: int,
    strategy: str = "head",
    select: str = "last",
    support_names: list[str] | None = None,
    should_evaluate: bool = True,
) -> Result:
    """Return the metrics, and the time of the epochs and of `best`'s validations. Set-up and saving are not timed.

    `support_names` makes the cached result depend on the task.
    """
    task = sample_task(data, shots=shots, seed=seed, select=select)
    assert support_names in (None, [sample.name for sample in task.support])
    elapsed, start_times, validation_count = np.zeros(2), np.zeros(2), 0

    def start_timer(_: object) -> None:
        torch.set_num_threads(threads)
        start_times[:] = time.perf_counter(), time.process_time()

    def stop_timer(_: object) -> None:
        elapsed[:] += np.array([time.perf_counter(), time.process_time()]) - start_times

    def stop_validation_timer(_: object) -> None:
        nonlocal validation_count
        validation_count += 1
        if select == "best" and validation_count <= epochs:  # it validates once more after training
            stop_timer(None)

    with import_offline_yolo() as (yolo, directory):
        options = {"data": write_task(task, directory / "data"), "project": directory, "plots": False, "device": "cpu"}
        model = yolo(weights)
        model.add_callback("on_train_epoch_start", start_timer)
        model.add_callback("on_train_epoch_end", stop_timer)
        model.add_callback("on_val_start", start_timer)
        model.add_callback("on_val_end", stop_validation_timer)
        model.train(epochs=epochs, freeze=FROZEN_LAYER_COUNTS[strategy], val=select == "best", seed=seed, **options)
        result = {"seconds": elapsed[0], "cpu_seconds": elapsed[1]}
        if not should_evaluate:
            return result
        trained = yolo(model.trainer.best if select == "best" else model.trainer.last)
        trained.add_callback("on_val_start", start_timer)
        trained.val(split="test", save_json=True, name="evaluation", batch=4, **options)
        if not (results_path := directory / "evaluation/predictions.json").exists():  # it has no detections
            results_path.write_text("[]")
        ground_truth = task.get_query_ground_truth()
        return result | compute_map(ground_truth, read_coco_results(results_path, ground_truth)).model_dump()
