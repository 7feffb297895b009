"""Terminal output: aligned fields, tables, and the summaries of metrics and runs."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fsod.errors import format_count

if TYPE_CHECKING:
    from fsod.records.run import Run
    from fsod.records.schema import Cost, Metrics


def escape_control_characters(text: object) -> str:
    """Return `text` without characters that a terminal would interpret, except for newlines."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


def print_line(text: object = "") -> None:
    """Print to standard output."""
    print(escape_control_characters(text))


def print_diagnostic(text: object) -> None:
    """Print to standard error."""
    print(escape_control_characters(text), file=sys.stderr)


def print_field(label: str, text: object) -> None:
    """Print one line of a summary, with `text` aligned in the second column."""
    print_line(f"{label:<10} {text}")


def print_json(value: object) -> None:
    """Print a value as JSON."""
    print(json.dumps(value, indent=1, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table that wraps on a terminal, but not in a pipe."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400).print(table)


def print_metrics(metrics: Metrics, verbose: bool, image_kind: str = "", shared_scene_count: int = 0) -> None:
    """Print the metrics, and every caveat that applies to them."""
    from fsod.evaluation.metrics import SCOPE_DESCRIPTIONS, get_sample_size_warning

    print_field("mAP50-95", _format_map(metrics, image_kind))
    if subset := metrics.without_shared_scenes:
        print_field("", f"{_format_map(subset, '')} from scenes with no training image")
    elif shared_scene_count:
        print_field("", f"{shared_scene_count} of these share a scene with a training image, which biases mAP upward")
    print_field("mAP50", f"{metrics.map50:.1f}")
    print_field("F1", f"{metrics.f1:.1f} (precision {metrics.precision:.1f}, recall {metrics.recall:.1f}, at IoU 0.5)")
    if metrics.scope:
        print_field("Holds for", SCOPE_DESCRIPTIONS[metrics.scope])
    for reason in dict.fromkeys(metrics.unscored.values()):
        names = (name for name in metrics.unscored if metrics.unscored[name] == reason)
        print_field("No AP", f"{', '.join(names)}: {reason}")
    if verbose:
        print_field("Class AP", _format_by_class(metrics.per_class, ".1f"))
        if warning := get_sample_size_warning(metrics):
            print_field("", warning)


def print_run(run: Run, verbose: bool) -> None:
    """Print the accuracy, energy and directory of a run."""
    from fsod.config.settings import DEFAULT_CONFIDENCE

    if run.metrics:
        image_kind = "cross-validated " if run.task.is_cross_validated else "held-out "
        print_metrics(run.metrics, verbose, image_kind, len(run.task.shared_scenes))
    else:
        print_field("mAP50-95", f"not evaluated (query set: {run.task.query_origin})")
    if verbose:
        default = f"{DEFAULT_CONFIDENCE}, because no images were available to select them; --folds provides some"
        print_field("Thresholds", _format_by_class(run.thresholds, ".2f") or default)
        if run.base and (baseline := _format_by_class(run.base.ap_before_tuning, ".1f")):
            print_field("Base AP", baseline)
        print_field("Flips", f"{run.training.flips}: {run.training.flips_reason}")
    print_field("Training", f"{run.finetune.wh:.3g} Wh in {run.finetune.seconds:.1f} s ({run.training.steps} steps)")
    if run.command:
        print_field("Command", f"{run.command.wh:.3g} Wh in {run.command.seconds:.1f} s")
    print_field("Energy", run.energy)
    if verbose:
        print_field("", f"covers {run.energy.covers}")
        print_field("", f"CodeCarbon's formula gives {run.energy.codecarbon_wh:.3g} Wh for the training")
        for name, cost in run.phases.items():
            print_field("Phases" if name == next(iter(run.phases)) else "", f"{name:<11}{_format_cost(cost)}")
    if run.ef is not None:
        ef50_suffix = f"; {run.ef50:.1f} for mAP50" if verbose else ""
        print_field("EF", f"{run.ef:.1f} = mAP50-95 / (1 + training Wh){ef50_suffix}")
    print_field("Output", run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder)


def _format_cost(cost: Cost) -> str:
    return f"{cost.wh:8.4f} Wh {cost.seconds:7.1f} s {cost.cpu_seconds:7.1f} CPU s"


def _format_map(metrics: Metrics, image_kind: str) -> str:
    low, high = metrics.interval or (0, 100)
    images = format_count(metrics.images or 0, f"{image_kind}image")
    return f"{metrics.map50_95:.1f} (95% CI {low:.1f} to {high:.1f}) on {images}"


def _format_by_class(values: Mapping[str, float | None], format_spec: str) -> str:
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items() if value is not None)
