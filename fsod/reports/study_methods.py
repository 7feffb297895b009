"""The methods paragraph of a study, for a paper."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from energy.emissions import WORLD_GRAMS_CO2_PER_KWH
from fsod.errors import format_count
from fsod.reports.aggregation import TrialResult, group_by

CITATION = (
    'Tsoumplekas et al., "Evaluating the Energy Efficiency of Few-Shot Learning for Object Detection in Industrial '
    'Settings", IEEE RAGE 2024, doi:10.1109/RAGE62451.2024.00016'
)


def describe_methods(results: list[TrialResult]) -> str:
    """Return the paragraph for results that have the same energy label."""
    trials, first, machine = [trial for trial, _ in results], results[0].record, results[0].record.machine
    base = f"{Path(first.base.path).name} (SHA-256 {first.base.sha256[:12]})" if first.base else "random weights"
    datasets = map(_describe_dataset, group_by(results, lambda result: result.trial.dataset).values())
    versions = ", ".join(f"{name} {version}" for name, version in machine.packages.items())
    sentences = [
        f"We fine-tuned YOLOv8 from {base} in {format_count(len(results), 'run')}, following {CITATION}.",
        f"The datasets were {'; '.join(datasets)}.",
        f"Each task sampled K = {_format_choices(trial.shots for trial in trials)} images per class, with seed "
        f"{_format_choices(trial.seed for trial in trials)}; all settings with one seed and K shared those images.",
        f"The strategy was {_format_choices(trial.strategy for trial in trials)}, and we kept the "
        f"{_format_choices(trial.select for trial in trials)} checkpoint.",
        *map(_describe_recipe, group_by(results, lambda result: result.trial.recipe).values()),
        "mAP is COCO's, over IoU 0.50 to 0.95, computed with pycocotools.",
        f"The runs used {format_count(machine.threads, 'thread')} in {first.options.precision} on {machine.cpu} "
        f"({machine.instruction_set}, {machine.logical_cpus} logical CPUs), under {machine.os}, with {versions}.",
        _describe_energy(results),
    ]
    return " ".join(sentences)


def _describe_dataset(results: list[TrialResult]) -> str:
    tasks = [record.task for _, record in results]
    origins = " or ".join(dict.fromkeys(task.query_origin for task in tasks))
    query_sizes = _format_range(len(task.query) for task in tasks)
    classes = format_count(len(tasks[0].classes), "class")
    return f"{results[0].trial.dataset} ({classes}, evaluated on {query_sizes} images: {origins})"


def _describe_recipe(results: list[TrialResult]) -> str:
    recipes, trainings = [record.recipe for _, record in results], [record.training for _, record in results]
    return (
        f"The {results[0].trial.recipe} recipe took {_format_range(training.steps for training in trainings)} steps of "
        f"{_format_range(recipe.schedule.batch for recipe in recipes)} images at "
        f"{_format_range(recipe.preprocess.imgsz for recipe in recipes)} px, with "
        f"{_format_choices(recipe.optimizer.optimizer for recipe in recipes)} at a peak learning rate of "
        f"{_format_range(round(training.peak_lr, 5) for training in trainings)}."
    )


def _describe_energy(results: list[TrialResult]) -> str:
    records, energy = [record for _, record in results], results[0].record.energy
    assumptions = "; ".join(f"{key}: {value}" for key, value in energy.assumptions.items())
    total_wh = sum(cost.wh for record in records for cost in record.phases.values())
    text = (
        f"Energy was {'measured' if energy.measured else 'estimated, not measured,'} with the {energy.probe} probe, "
        f"which covers {energy.covers}{f' ({assumptions})' if assumptions else ''}. The Efficiency Factor is "
        "mAP / (1 + Wh), where Wh covers loading the images, training and validation. "
        f"These runs used {total_wh:.3g} Wh in total, or {total_wh * WORLD_GRAMS_CO2_PER_KWH / 1000:.3g} g of CO2 at "
        f"the world average of {WORLD_GRAMS_CO2_PER_KWH:g} g/kWh. "
        f"Fine-tuning used {sum(record.finetune.wh for record in records):.3g} Wh of that"
    )
    codecarbon_wh = sum(record.energy.codecarbon_wh or 0 for record in records)
    return text + (f", for which CodeCarbon's formula gives {codecarbon_wh:.3g} Wh." if codecarbon_wh else ".")


def _format_choices(values: Iterable[Any]) -> str:
    *others, last = map(str, sorted(set(values)))
    return f"{', '.join(others)} or {last}" if others else last


def _format_range(values: Iterable[float]) -> str:
    ordered = sorted(set(values))
    return f"{ordered[0]:g}" if len(ordered) == 1 else f"{ordered[0]:g} to {ordered[-1]:g}"
