"""A study's plots. Figures 3 to 6 are numbered as in the paper."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from fsod.enums import RecipeName, Selection, Strategy
from fsod.errors import InputError
from fsod.media.visualization import CONTACT_SHEET_TILE, draw_boxes, make_contact_sheet
from fsod.records.run import read_evaluation_files
from fsod.records.schema import FINETUNE_PHASES, RunRecord
from fsod.reports.aggregation import MeanAndSd, Measure, TrialGroup, find_pareto_front, group_by
from fsod.reports.components import FigureGroup, add_legend, encode_photo, render_plot
from fsod.reports.study_tables import list_active_phases
from fsod.studies.manifest import Manifest
from fsod.utils.files import compute_file_sha256
from fsod.utils.paths import get_dataset_root

_COLORS: dict[str, str] = {Strategy.DET: "#0072b2", Strategy.HEAD: "#d55e00", Strategy.FULL: "#009e73"}
_COLORS |= {Selection.LAST: "#0072b2", Selection.BEST: "#cc79a7"}
_MARKERS = "os^DvP*X<>"
_SAMPLE_IMAGE_COUNT = 4


def render_plots(groups: list[TrialGroup]) -> Iterator[FigureGroup]:
    """Yield the paper's figures, the Pareto front and the energy by phase. A figure with nothing to show is empty."""
    shots = sorted({group.shots for group in groups})
    markers = {count: _MARKERS[index % len(_MARKERS)] for index, count in enumerate(shots)}
    last, best = ([group for group in groups if group.select == selection] for selection in Selection)
    has_best = {(group.dataset, group.recipe, group.strategy, group.shots) for group in best}
    has_last = {(group.dataset, group.recipe, group.strategy, group.shots) for group in last}
    incomplete = {(dataset, recipe) for dataset, recipe, _, _ in has_last - has_best}
    preferred = [
        group for group in groups if group.select == Selection.BEST or (group.dataset, group.recipe) in incomplete
    ]
    yield _render_figure(
        "figure-3",
        "Figure 3: mAP against K for best checkpoints, and for last ones where best is incomplete",
        _split_subplots(preferred, "dataset", varying="shots"),
        partial(_plot_against_shots, Measure.MAP, "mAP50-95"),
    )
    yield _render_figure(
        "figure-4",
        "Figure 4: mAP against energy" + ("; hollow markers are best checkpoints" if best else ""),
        _split_subplots(groups, "dataset", varying="label"),
        partial(_plot_against_energy, "strategy", markers),
    )
    yield _render_figure(
        "figure-5",
        "Figure 5: mAP against energy, with and without validation, over all datasets",
        _split_subplots(groups, "strategy", varying="select"),
        partial(_plot_against_energy, "select", markers),
    )
    yield _render_figure(
        "figure-6",
        "Figure 6: Efficiency Factor against K, for last checkpoints",
        _split_subplots(last, "dataset", varying="shots"),
        partial(_plot_against_shots, Measure.EF, "EF"),
    )
    all_datasets = group_by(groups, lambda group: group.dataset)
    by_dataset = {name: members for name, members in all_datasets.items() if len(members) > 1}
    yield _render_figure("pareto", "The Pareto front of mAP against energy", by_dataset, _plot_pareto_front)
    nonzero = [group for group in groups if all(record.finetune.wh for _, record in group.results)]
    yield _render_figure("phases", "Energy by phase", _split_subplots(nonzero, "dataset"), _plot_phases)


def render_sample_detections(groups: list[TrialGroup], study_directory: Path, manifest: Manifest) -> FigureGroup:
    """Return the stored predictions of each dataset's best setting, drawn on a few unchanged query images."""
    sheets = []
    for dataset, members in group_by(groups, lambda group: group.dataset).items():
        best = max(members, key=lambda group: group.compute_mean(Measure.MAP))
        (trial, record), root, tiles = best.results[0], get_dataset_root(manifest.datasets[dataset].path), []
        try:
            predictions = read_evaluation_files(trial.get_run_directory(study_directory))[1]
        except InputError:
            continue
        stride = math.ceil(len(predictions) / _SAMPLE_IMAGE_COUNT)
        for entry, detections in list(zip(record.task.query, predictions, strict=False))[::stride]:
            if (path := root / entry.path).is_file() and compute_file_sha256(path) == entry.sha256:
                shown = detections.apply_thresholds(record.class_thresholds)
                tile = draw_boxes(path, shown.normalized_xyxy, shown.labels, shown.classes, None, CONTACT_SHEET_TILE)
                tiles.append(tile)
        if tiles:
            sheets.append(encode_photo(f"{dataset}: {best.label}", make_contact_sheet(tiles)))
    return FigureGroup("samples", "Sample detections of each dataset's best setting", sheets)


def _split_subplots(groups: list[TrialGroup], axis: str, varying: str | None = None) -> dict[str, list[TrialGroup]]:
    """Return title -> groups, by `axis` and recipe. A subplot with only one value of `varying` is omitted."""
    subplots = group_by(groups, lambda group: f"{getattr(group, axis)}, {group.recipe}")
    return {
        title: members
        for title, members in subplots.items()
        if not varying or len({getattr(group, varying) for group in members}) > 1
    }


def _render_figure(
    name: str, caption: str, subplots: dict[str, list[TrialGroup]], plot: Callable[[list[TrialGroup], Axes], None]
) -> FigureGroup:
    images = [render_plot(title, partial(plot, members)) for title, members in subplots.items()]
    return FigureGroup(name, caption, images)


def _plot_against_shots(measure: Measure, axis_label: str, groups: list[TrialGroup], axes: Axes) -> None:
    shots = sorted({group.shots for group in groups})
    for (strategy, select), members in group_by(groups, lambda group: (group.strategy, group.select)).items():
        by_shots = {group.shots: group.compute_statistics(measure) for group in members}
        points = [by_shots.get(count, MeanAndSd(math.nan)) for count in shots]  # NaN breaks the line at a missing K
        style: dict[str, Any] = {"color": _COLORS[strategy], "marker": "o", "markersize": 4, "capsize": 3}
        if select == Selection.BEST:
            style |= {"markersize": 7, "markerfacecolor": "none", "linestyle": "--"}
        means, deviations = [point.mean for point in points], [point.sd or 0 for point in points]
        axes.errorbar(shots, means, deviations, label=f"{strategy}, {select}", **style)
    axes.set(xscale="log", xlabel="shots (K)", ylabel=axis_label, ylim=(0, None))
    axes.set_xticks(shots, map(str, shots))
    axes.minorticks_off()
    add_legend(axes)


def _plot_against_energy(color_axis: str, markers: dict[int, str], groups: list[TrialGroup], axes: Axes) -> None:
    for group in groups:
        color = _COLORS[getattr(group, color_axis)]
        fill = "none" if group.select == Selection.BEST else color
        axes.plot(*_get_coordinates([group]), markers[group.shots], color=color, markerfacecolor=fill)
    color_keys = dict.fromkeys(getattr(group, color_axis) for group in groups)
    handles = [Line2D([], [], color=_COLORS[key], label=key) for key in color_keys]
    handles += [
        Line2D([], [], color="0.4", marker=markers[count], linestyle="", label=f"K = {count}")
        for count in sorted({group.shots for group in groups})
    ]
    add_legend(axes, handles=handles)
    _format_energy_axes(axes, groups)


def _plot_pareto_front(groups: list[TrialGroup], axes: Axes) -> None:
    for recipe, members in group_by(groups, lambda group: group.recipe).items():
        axes.plot(*_get_coordinates(members), "o" if recipe == RecipeName.LEAN else "x", label=recipe)
    front = find_pareto_front(groups, TrialGroup.compute_mean)
    axes.step(*_get_coordinates(front), "k", where="post", linewidth=1, label="front")
    add_legend(axes)
    _format_energy_axes(axes, groups)


def _plot_phases(groups: list[TrialGroup], axes: Axes) -> None:
    def compute_percent(record: RunRecord, phase: str) -> float:
        return 100 * record.phases[phase].wh / sum(cost.wh for cost in record.phases.values())

    results = [result for group in groups for result in group.results]
    bars = group_by(results, lambda result: f"{result.trial.strategy}, {result.trial.select}")
    offsets = [0.0] * len(bars)
    for phase in list_active_phases(results):
        widths = [fmean(compute_percent(record, phase) for _, record in members) for members in bars.values()]
        axes.barh(list(bars), widths, left=offsets, label=f"{phase} (in EF)" if phase in FINETUNE_PHASES else phase)
        offsets = [offset + width for offset, width in zip(offsets, widths, strict=True)]
    axes.set(xlabel="fraction of the run's energy (%)", xlim=(0, 100))
    axes.invert_yaxis()
    add_legend(axes)


def _get_coordinates(groups: list[TrialGroup]) -> tuple[list[float], list[float]]:
    return [group.compute_mean(Measure.WH) for group in groups], [group.compute_mean(Measure.MAP) for group in groups]


def _format_energy_axes(axes: Axes, groups: list[TrialGroup]) -> None:
    """Use about five ticks, because their labels are long."""
    energies_wh = _get_coordinates(groups)[0]
    min_wh, max_wh = min(energies_wh), max(energies_wh)
    axes.set(xlabel="fine-tuning energy (Wh)", ylabel="mAP50-95", ylim=(0, 1.08 * axes.get_ylim()[1]))
    if min_wh and max_wh > 10 * min_wh:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max_wh < 100 * min_wh else (1,)))
        axes.minorticks_off()
    else:
        axes.set_xlim(0, 1.05 * max_wh or 1)
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:g}")
