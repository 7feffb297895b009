"""The report of one or more runs: metrics, curves, the confusion matrix, example images and errors."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsod.errors import format_count
from fsod.evaluation.error_analysis import Match, compute_confusion_matrix, find_label_issues, list_matches
from fsod.evaluation.metrics import SCOPE_DESCRIPTIONS, get_sample_size_warning
from fsod.reports.components import EmbeddedImage, FigureGroup, Table, encode_photo, write_page
from fsod.reports.error_crops import ErrorRenderer
from fsod.reports.loaded_run import LoadedRun, load_runs
from fsod.reports.run_comparison import build_overview_table, build_pairwise_table, describe_coverage
from fsod.reports.run_plots import render_curves
from fsod.utils.paths import PathLike

_MAX_CROPS, _MAX_CROPS_PER_IMAGE, _MAX_WHOLE_IMAGES = 12, 2, 4
_MAX_CLASSES_IN_MATRIX = 12


class _Section(NamedTuple):
    run: LoadedRun
    warnings: list[str]
    class_table: Table
    confusion_table: Table
    curves: FigureGroup
    examples: list[FigureGroup]
    label_issue_table: Table


def write_run_report(output_directory: Path, run_directories: list[Path], data: PathLike | None) -> None:
    """Write the page, with a comparison if there are several runs."""
    runs = load_runs(run_directories, data)
    write_page(
        output_directory,
        "run.html",
        comparisons=[build_overview_table(runs), build_pairwise_table(runs)] if len(runs) > 1 else [],
        coverage=describe_coverage(runs),
        sections=list(map(_build_section, runs)),
        scope_descriptions=SCOPE_DESCRIPTIONS,
    )


def _build_section(run: LoadedRun) -> _Section:
    ground_truth, renderer = run.ground_truth, ErrorRenderer(run)
    class_warnings = (f"{name} has no AP: {reason}." for name, reason in run.metrics.unscored.items())
    warnings = [get_sample_size_warning(run.metrics), *class_warnings, run.data_warning]

    matches = list_matches(ground_truth, run.predictions, run.thresholds)
    counts = compute_confusion_matrix(matches, len(ground_truth.classes))
    label_issues = find_label_issues(ground_truth, matches)
    false_negatives = [match for match in matches if match.predicted_label is None]
    false_positives = [match for match in matches if match.predicted_label is not None and not match.is_true_positive]
    false_negatives.sort(key=lambda match: (match.score, -match.box_xywh[2:].prod()))
    false_positives.sort(key=lambda match: -match.score)
    render_examples = partial(_render_examples, run, renderer)
    examples = [
        _render_images(run, renderer, matches),
        render_examples(f"Top false negatives, of {len(false_negatives)}", ((match, "") for match in false_negatives)),
        render_examples(f"Top false positives, of {len(false_positives)}", ((match, "") for match in false_positives)),
        render_examples(f"Possible label errors, of {len(label_issues)}", label_issues),
    ]
    issue_rows = [
        [
            ground_truth.samples[match.image_index].name,
            "{:.0f}, {:.0f}".format(*match.box_xywh),
            _describe_match(match, ground_truth.classes),
            issue,
        ]
        for match, issue in label_issues
    ]
    return _Section(
        run,
        list(filter(None, warnings)),
        _build_class_table(run, counts),
        _build_confusion_table(ground_truth.classes, counts),
        render_curves(run),
        [group for group in examples if group.images],
        Table("label-issues", "All possible label errors", ["file", "x, y", "detection", "issue"], issue_rows),
    )


def _build_class_table(run: LoadedRun, counts: np.ndarray) -> Table:
    rows = []
    for label, (name, threshold) in enumerate(zip(run.ground_truth.classes, run.thresholds, strict=True)):
        ap, true_positives, objects = run.metrics.per_class[name], counts[label, label], counts[label].sum()
        errors = objects - true_positives, counts[:, label].sum() - true_positives
        rows.append(
            [
                name,
                run.record.task.support_boxes.get(name, 0),
                "none" if ap is None else f"{ap:.1f}",
                f"{threshold:.2f}",
                objects,
                true_positives,
                *errors,
            ]
        )
    count_columns = ["objects", "true positives", "false negatives", "false positives"]
    header = ["class", "training boxes", "AP", "threshold", *count_columns]
    return Table("classes", "Metrics by class", header, rows)


def _build_confusion_table(classes: list[str], counts: np.ndarray) -> Table:
    """With many classes, list only the nonzero off-diagonal entries."""
    names = [*classes, "(background)"]
    if len(classes) <= _MAX_CLASSES_IN_MATRIX:
        header = ["true ↓   predicted →", *names]
        rows = [[name, *(count or "" for count in row)] for name, row in zip(names, counts.tolist(), strict=True)]
    else:
        header = ["true", "predicted", "count"]
        entries = sorted(np.argwhere(counts), key=lambda entry: -counts[*entry])
        rows = [[names[row], names[column], counts[row, column]] for row, column in entries if row != column]
    return Table("confusion", "Confusion matrix", header, rows)


def _render_images(run: LoadedRun, renderer: ErrorRenderer, matches: list[Match]) -> FigureGroup:
    """Return images at evenly spaced ranks of the error count, so that they show the worst and the typical case."""
    error_counts = Counter(match.image_index for match in matches if not match.is_true_positive)
    ranked = sorted({match.image_index for match in matches}, key=lambda index: (-error_counts[index], index))
    ranks = np.unique(np.linspace(0, len(ranked) - 1, _MAX_WHOLE_IMAGES).round().astype(int))
    images = [
        encode_photo(f"{run.ground_truth.samples[index].name}: {format_count(error_counts[index], 'error')}", image)
        for index in (ranked[rank] for rank in ranks)
        if (image := renderer.render_image(index))
    ]
    return FigureGroup("images", "Whole images, from the most errors to the fewest", images)


def _render_examples(
    run: LoadedRun, renderer: ErrorRenderer, caption: str, ranked: Iterable[tuple[Match, str]]
) -> FigureGroup:
    images: list[EmbeddedImage] = []
    counts: Counter[int] = Counter()
    for match, issue in ranked:
        counts[match.image_index] += 1
        if counts[match.image_index] <= _MAX_CROPS_PER_IMAGE and len(images) < _MAX_CROPS:
            image_name = run.ground_truth.samples[match.image_index].name
            title = f"{image_name}: {_describe_match(match, run.ground_truth.classes)}"
            images.append(encode_photo(f"{title}; {issue}" if issue else title, renderer.render_crops(match)))
    return FigureGroup("examples", caption, images)


def _describe_match(match: Match, classes: list[str]) -> str:
    true_name = "background" if match.true_label is None else classes[match.true_label]
    if match.predicted_label is None:
        return f"{true_name} missed"
    prediction = f"{classes[match.predicted_label]} {match.score:.2f}"
    is_poorly_localized = match.true_label is None and match.overlaps_object
    cause = "poorly localized or a duplicate" if is_poorly_localized else f"labelled as {true_name}"
    return f"{prediction}, {cause}"
