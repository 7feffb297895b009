"""The plots of a run's report: precision-recall curves and the training loss."""

import textwrap
from collections import Counter
from functools import partial
from itertools import batched

import numpy as np
from matplotlib.axes import Axes

from fsod.evaluation.coco_eval import MatchTable
from fsod.evaluation.thresholds import match_top1
from fsod.reports.components import FigureGroup, add_legend, render_plot
from fsod.reports.loaded_run import LoadedRun

_CURVES_PER_PLOT, _MAX_PLOTS = 8, 6
_SMOOTHING_FRACTION = 0.1  # of the steps


def render_curves(run: LoadedRun) -> FigureGroup:
    """Return the precision-recall curves of the most frequent classes, and the loss if the record has it."""
    matches = match_top1(run.ground_truth, run.predictions)
    by_frequency = [label for label, _ in Counter(matches.object_labels.tolist()).most_common()]
    groups = list(batched(by_frequency, _CURVES_PER_PLOT, strict=False))
    caption = "Precision-recall curves" + (" of the most frequent classes" if len(groups) > _MAX_PLOTS else "")
    plots = [
        render_plot(
            "Interpolated, at IoU 0.5; dots mark the thresholds", partial(_draw_curves, run, matches, sorted(labels))
        )
        for labels in groups[:_MAX_PLOTS]
    ]
    if losses := run.record.training.losses:
        caption += ", and the training loss"
        plots.append(render_plot("Training loss of the final model", partial(_draw_losses, losses)))
    return FigureGroup("curves", caption, plots)


def _compute_precision_recall(matches: MatchTable) -> tuple[np.ndarray, np.ndarray]:
    """Return one class's recall and interpolated precision in percent, for each detection by descending score."""
    true_positives = matches.is_true_positive[np.argsort(-matches.scores, kind="stable"), 0].cumsum()
    precision = 100 * true_positives / np.arange(1, len(true_positives) + 1)
    return 100 * true_positives / len(matches.object_labels), np.maximum.accumulate(precision[::-1])[::-1]


def _draw_curves(run: LoadedRun, matches: MatchTable, labels: list[int], axes: Axes) -> None:
    lines = []
    for label in labels:
        recall, precision = _compute_precision_recall(table := matches.select_class(label))
        steps = [0, *recall, recall.max(initial=0)], [precision.max(initial=0), *precision, 0]
        lines += axes.step(*steps, where="pre", linewidth=1.3)
        if count := (table.scores > run.thresholds[label]).sum():
            axes.plot(recall[count - 1], precision[count - 1], "o", color=lines[-1].get_color())
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 102), ylim=(0, 102))
    wrapped_names = [textwrap.fill(run.ground_truth.classes[label], 20, max_lines=2) for label in labels]
    add_legend(axes, handles=lines, labels=wrapped_names)


def _draw_losses(losses: list[float], axes: Axes) -> None:
    steps, window = np.arange(1, len(losses) + 1), np.ones(max(round(_SMOOTHING_FRACTION * len(losses)), 1))
    axes.plot(steps, losses, color="0.75", linewidth=0.8, label="each step")
    means = np.convolve(losses, window, "same") / np.convolve(np.ones(len(losses)), window, "same")
    axes.plot(steps, means, linewidth=1.6, label="moving mean")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend(fontsize=8, frameon=False)
