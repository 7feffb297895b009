"""What three optimizations gain: allocator tuning, direct calls into pycocotools, and the short-schedule mode."""

import io
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, redirect_stdout
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fsod
from benchmarks import fsod_runner
from benchmarks.jobs import INDUSTRIAL_DATASETS, PAPER_DATASET, Result, create_parser, format_table, run_job
from fsod.evaluation.coco_eval import compute_map
from fsod.records.run import GROUND_TRUTH_FILE, PREDICTIONS_FILE, read_evaluation_files
from fsod.reports.aggregation import MeanInterval

ROUND_COUNT = 3
SHORT_BUDGET_SECONDS, SHORT_BUDGET_TASKS = 10, 2
TRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "lean": {"shots": 5, "recipe_values": {"steps": 30}},
    "paper": {"shots": 5, "recipe": "paper", "strategy": "full", "epochs": 2},
}


def run_allocator_workload(workload: str, is_tuned: bool, data: str, weights: str) -> Result:
    """Return the CPU seconds of fine-tuning or of prediction, with or without `fsod.utils.allocator`."""
    with ExitStack() as stack:
        if not is_tuned:
            stack.enter_context(mock.patch("fsod.training.loop.retain_freed_memory", nullcontext()))
            stack.enter_context(mock.patch("fsod.utils.device.raise_mmap_threshold"))
        if workload in TRAINING_OPTIONS:
            return fsod_runner.train(data=data, weights=weights, **TRAINING_OPTIONS[workload])
        model, start = fsod.load(weights), time.process_time()
        model.predict(Path(data, "test"))
        return {"cpu_seconds": time.process_time() - start}


def time_evaluation(recipe: str, data: str, weights: str) -> Result:
    """Return the CPU seconds of pycocotools' public API and of `compute_map` on the predictions of a short run."""
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        run = fsod.train(data, weights=weights, out=Path(directory, "run"), **TRAINING_OPTIONS[recipe])
        ground_truth, predictions = read_evaluation_files(run.folder)
        coco, results = COCO(run.folder / GROUND_TRUTH_FILE), json.loads((run.folder / PREDICTIONS_FILE).read_bytes())
        start = time.process_time()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # only what mAP needs
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
        public_seconds, start = time.process_time() - start, time.process_time()
        compute_map(ground_truth, predictions)
        return {"count": len(results), "public_seconds": public_seconds, "direct_seconds": time.process_time() - start}


def measure_allocator(datasets: Path, weights: Path, out: Path) -> str:
    """Return a table of median CPU seconds over alternating runs."""
    rows = []
    for workload in (*TRAINING_OPTIONS, "predict"):
        options: dict[str, Any] = {"workload": workload, "data": datasets / PAPER_DATASET, "weights": weights}
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for index, is_tuned in product(range(ROUND_COUNT), seconds):
            name = f"allocator-{workload}-{is_tuned}-{index}"
            result = run_job(out, name, "optimizations.run_allocator_workload", is_tuned=is_tuned, **options)
            seconds[is_tuned].append(result["cpu_seconds"])
        default, tuned = map(median, seconds.values())
        rows.append([workload, f"{default:.1f}", f"{tuned:.1f}", f"{default / tuned:.2f}x"])
    return format_table(["Workload", "Default allocator, CPU s", "Tuned, CPU s", "Speedup"], rows)


def measure_evaluation(datasets: Path, weights: Path, out: Path) -> str:
    """Return a table of evaluation times."""
    rows = []
    for recipe in TRAINING_OPTIONS:
        options: dict[str, Any] = {"recipe": recipe, "data": datasets / PAPER_DATASET, "weights": weights}
        result = run_job(out, f"evaluation-{recipe}", "optimizations.time_evaluation", **options)
        public, direct = result["public_seconds"], result["direct_seconds"]
        rows.append([recipe, result["count"], f"{public:.2f}", f"{direct:.2f}", f"{public / direct:.1f}x"])
    return format_table(["Recipe", "Detections", "Public API, CPU s", "Direct calls, CPU s", "Speedup"], rows)


def measure_short_schedule(datasets: Path, weights: Path, out: Path) -> str:
    """Return a table of validation mAP under a short budget, with the mode off and on."""

    def run_pairs(name: str) -> Iterator[list[Result]]:
        options: dict[str, Any] = {"weights": weights, "shots": 5, "threads": 1, "budget_seconds": SHORT_BUDGET_SECONDS}
        options["data"] = fsod_runner.write_validation_dataset(datasets / name, out)
        for seed in range(fsod_runner.VALIDATION_SEED, fsod_runner.VALIDATION_SEED + SHORT_BUDGET_TASKS):
            pair = [
                run_job(
                    out, f"short-{name}-{seed}-{mode}", "fsod_runner.train", seed=seed, recipe_values=values, **options
                )
                for mode, values in (("off", {"short_schedule_steps": 0}), ("on", {}))
            ]
            if all(pair):
                yield pair

    pairs_by_dataset = {name: pairs for name in INDUSTRIAL_DATASETS if (pairs := list(run_pairs(name)))}
    rows = [
        [
            name,
            len(pairs),
            *(f"{fmean(pair[side][key] for pair in pairs):.1f}" for key in ("steps", "map50_95") for side in (0, 1)),
        ]
        for name, pairs in pairs_by_dataset.items()
    ]
    gain = MeanInterval.from_datasets(
        [on["map50_95"] - off["map50_95"] for off, on in pairs] for pairs in pairs_by_dataset.values()
    )
    return (
        format_table(["Dataset", "Tasks", "Steps, off", "Steps, on", "mAP, off", "mAP, on"], rows)
        + f"Gain: {gain:+.1f}"
    )


if __name__ == "__main__":
    sections = {
        "allocator": measure_allocator,
        "evaluation": measure_evaluation,
        "short-schedule": measure_short_schedule,
    }
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=sections)
    arguments = parser.parse_args()
    for section in [arguments.only] if arguments.only else sections:
        print(sections[section](arguments.datasets, arguments.weights, arguments.out), flush=True)
