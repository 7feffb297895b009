"""The labelling loop on the datasets of suite.csv: the accuracy of cross-validation, and `suggest` against random.

A working directory gets a dataset's training images, and the dataset's labels for the selected ones.
"""

import random
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import fsod
from benchmarks.jobs import SUITE, Result, create_parser, format_table, run_job
from fsod.data.formats.yolo_labels import write_class_names, write_labels
from fsod.data.integrity import verify_images
from fsod.evaluation.coco_eval import compute_map
from fsod.evaluation.thresholds import count_detections, match_top1
from fsod.records.run import write_evaluation_files
from fsod.structures.dataset import Dataset, GroundTruth, collect_labels, remap_labels

type _ResultsByDataset = dict[str, list[Result]]


def train_on_random(data: str, weights: str, count: int, seed: int, folds: int | None, run_directory: str) -> Result:
    """Return the result of labelling `count` random images."""
    dataset = fsod.read_dataset(data)
    with _link_unlabelled_images(dataset) as directory:
        _add_labels(
            dataset, directory, [sample.path for sample in random.Random(seed).sample(dataset.splits["train"], count)]
        )
        return _train_and_evaluate(dataset, directory, weights, seed, folds, Path(run_directory))[1]


def train_on_suggested(data: str, weights: str, run_directory: str) -> Result:
    """Return the results of labelling 15 suggested images, and then 10 more that are suggested with their model."""
    dataset, results, run = fsod.read_dataset(data), {}, None
    with _link_unlabelled_images(dataset) as directory:
        for name, count in (("first", 15), ("second", 10)):
            _add_labels(
                dataset, directory, fsod.suggest(directory, count, model=run, weights=weights, threads=1).images
            )
            run, results[name] = _train_and_evaluate(dataset, directory, weights, 0, 0, Path(run_directory, name))
    return results


@contextmanager
def _link_unlabelled_images(dataset: Dataset) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        for sample in dataset.splits["train"]:
            Path(directory, Path(sample.path).name).symlink_to(sample.path)
        write_class_names(Path(directory, "classes.txt"), dataset.classes)
        yield Path(directory)


def _add_labels(dataset: Dataset, directory: Path, image_paths: list[str]) -> None:
    boxes_by_name = {Path(sample.path).name: sample.boxes for sample in dataset.splits["train"]}
    for path in map(Path, image_paths):
        write_labels(directory / f"{path.stem}.txt", boxes_by_name[path.name])


def _train_and_evaluate(
    dataset: Dataset, directory: Path, weights: str, seed: int, folds: int | None, run_directory: Path
) -> tuple[fsod.Run, Result]:
    shutil.rmtree(run_directory, ignore_errors=True)
    run = fsod.train(directory, weights=weights, seed=seed, folds=folds, threads=1, out=run_directory, progress=False)
    model = fsod.load(run, threads=1, precision="fp32")
    result: Result = {"reported": run.metrics.model_dump() if run.metrics else None}
    result["fold_cost"] = run.phases["folds"].cpu_seconds / run.finetune.cpu_seconds
    for split in ("val", "test") if run.metrics else ("test",):
        result[split] = _evaluate_split(model, dataset, split, run_directory / split)
    return run, result


def _evaluate_split(model: fsod.Model, dataset: Dataset, split: str, output_directory: Path) -> Result:
    samples = verify_images(dataset.splits[split])[0]
    ground_truth = GroundTruth(model.classes, remap_labels(samples, dataset.classes, model.classes))
    predictions = model.predict_for_evaluation(samples)
    output_directory.mkdir()
    write_evaluation_files(output_directory, ground_truth, predictions)
    metrics, matches = compute_map(ground_truth, predictions), match_top1(ground_truth, predictions)
    return {
        "map": metrics.map50_95,
        "map_of_all_classes": fmean(
            metrics.per_class.get(dataset.classes[label]) or 0 for label in collect_labels(samples)
        ),
        "f1": count_detections(matches, list(model.thresholds.values())).f1,
        "best_f1": max(
            count_detections(matches, [threshold] * len(model.classes)).f1 for threshold in np.arange(0.02, 0.99, 0.01)
        ),
    }


def _format_cross_validation_table(results_by_count: dict[int, _ResultsByDataset]) -> str:
    rows = []
    for count, by_dataset in results_by_count.items():
        runs = [run for results in by_dataset.values() for run in results]
        reported, actual = np.array([(run["reported"]["map50_95"], run["test"]["map"]) for run in runs]).T
        low, high = np.array([run["reported"]["interval"] for run in runs]).T
        errors = [f"{np.abs(reported - actual).mean():.1f}", f"{(reported - actual).mean():+.1f}"]
        interval = [f"{((low <= actual) & (actual <= high)).mean():.0%}", f"{(high - low).mean() / 2:.1f}"]
        f1_ratio = fmean(run["test"]["f1"] for run in runs) / fmean(run["test"]["best_f1"] for run in runs)
        rows.append(
            [count, len(runs), *errors, *interval, f"{f1_ratio:.1%}", f"{fmean(run['fold_cost'] for run in runs):.2f}x"]
        )
    return format_table(
        ["Labels", "Runs", "Mean error", "Bias", "CI coverage", "CI half-width", "Relative F1", "Fold cost"], rows
    )


def _format_suggestion_table(
    random_15: _ResultsByDataset, random_40: _ResultsByDataset, suggested: dict[str, Result]
) -> str:
    """A class that no selected image contains has an AP of 0."""
    maps = {
        name: [
            fmean(run["test"]["map_of_all_classes"] for run in runs)
            for runs in (random_15[name], [suggested[name]["first"]], random_40[name], [suggested[name]["second"]])
        ]
        for name in SUITE
    }
    maps["mean"] = np.mean(list(maps.values()), axis=0).tolist()
    rows = [[name, *(f"{value:.1f}" for value in row)] for name, row in maps.items()]
    return format_table(["Dataset", "15 random", "15 suggested", "40 random", "15 + 10 suggested"], rows)


def main(datasets: Path, weights: Path, out: Path, jobs: int, tasks: list[int], only: str | None) -> None:
    """Print the suggestion table and the cross-validation table."""

    def run_loop_job(name: str, variant: str, function: str, **options: Any) -> Result:
        options |= {"data": datasets / name, "weights": weights, "run_directory": out / "runs" / f"{name}-{variant}"}
        return run_job(out, f"{name}-{variant}", f"loop.{function}", **options)

    def run_random_jobs(count: int, task_count: int, folds: int | None) -> _ResultsByDataset:
        def run_tasks(name: str) -> list[Result]:
            return [
                run_loop_job(name, f"{count}-seed{seed}", "train_on_random", count=count, seed=seed, folds=folds)
                for seed in range(task_count)
            ]

        return dict(zip(SUITE, pool.map(run_tasks, SUITE), strict=True))

    with ThreadPoolExecutor(jobs) as pool:
        random_15 = run_random_jobs(15, tasks[0], None)
        if only != "cross-validation":
            suggested = dict(
                zip(
                    SUITE,
                    pool.map(lambda name: run_loop_job(name, "suggested", "train_on_suggested"), SUITE),
                    strict=True,
                )
            )
            print(_format_suggestion_table(random_15, run_random_jobs(40, 1, 0), suggested), flush=True)
        if only != "suggestions":
            print(_format_cross_validation_table({15: random_15, 30: run_random_jobs(30, tasks[1], None)}))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent jobs")
    parser.add_argument("--tasks", type=int, nargs=2, default=[3, 3], help="per dataset, with 15 and with 30 labels")
    parser.add_argument("--only", choices=["cross-validation", "suggestions"])
    main(**vars(parser.parse_args()))
