"""Comparison of runs: each on its own images, and pairwise on the images that both were evaluated on."""

from itertools import combinations

import numpy as np

from fsod.evaluation.bootstrap import compute_paired_margin
from fsod.evaluation.coco_eval import MatchTable, get_detection_limit, match_predictions, summarize_matches
from fsod.evaluation.metrics import select_images
from fsod.records.schema import compute_efficiency_factor
from fsod.reports.aggregation import get_energy_label
from fsod.reports.components import Table
from fsod.reports.loaded_run import LoadedRun
from fsod.structures.boxes import Box
from fsod.structures.dataset import GroundTruth, collect_labels, remap_labels

type _ImageKey = tuple[str, frozenset[Box]]  # the checksum and the boxes


def build_overview_table(runs: list[LoadedRun]) -> Table:
    """Return one row per run."""
    rows = []
    for run in runs:
        record, metrics = run.record, run.metrics
        interval = "{:.1f} to {:.1f}".format(*metrics.interval) if metrics.interval else ""
        accuracy = [f"{metrics.map50_95:.1f}", interval, f"{metrics.f1:.1f}", f"{metrics.images}, {run.image_kind}"]
        ef = compute_efficiency_factor(metrics.map50_95, record.finetune.wh)
        cost = [f"{record.finetune.wh:.3g}", f"{ef:.1f}", get_energy_label(record)]
        rows.append([run.name, len(record.task.support), *accuracy, *cost])
    header = ["run", "training images", "mAP50-95", "95% CI", "F1", "evaluated images", "Wh", "EF", "energy"]
    return Table("runs", "Each run", header, rows)


def describe_coverage(runs: list[LoadedRun]) -> str:
    """Return which images the pairwise comparison covers, and which it omits."""
    if runs[0].new_data:
        return f"The runs are compared on the images of {runs[0].new_data} that none of them was trained on."
    indices = list(map(_index_by_content, runs))
    shared_checksums = set.intersection(*({checksum for checksum, _ in keys} for keys in indices))
    omitted_count = len({checksum for keys in indices for checksum, _ in keys} - shared_checksums)
    omission = f", and not the other {omitted_count}, such as labels that were added later" if omitted_count else ""
    return (
        f"The comparison covers only the images that both runs of a pair were evaluated on{omission}. It does not show "
        "a gain on other conditions; to compare the runs on new labelled images, pass --data."
    )


def build_pairwise_table(runs: list[LoadedRun]) -> Table:
    """Return one row per pair of runs, with a paired bootstrap of their difference in mAP."""
    header = ["first", "second", "shared images", "first mAP", "second mAP", "difference", "95% CI", "conclusion"]
    rows = [[first.name, second.name, *_compare_pair(first, second)] for first, second in combinations(runs, 2)]
    return Table("pairs", "Pairwise, on the images and classes that have the same labels in both", header, rows)


def _compare_pair(first: LoadedRun, second: LoadedRun) -> list[object]:
    class_aps = [run.metrics.per_class for run in (first, second)]
    classes = [name for name in first.ground_truth.classes if all(aps.get(name) is not None for aps in class_aps)]
    first, second = _select_classes(first, classes), _select_classes(second, classes)
    first_indices, second_indices = _index_by_content(first), _index_by_content(second)
    keys = [key for key in first_indices if key in second_indices]
    ground_truth, _ = select_images(first.ground_truth, first.predictions, [first_indices[key] for key in keys])
    if not collect_labels(ground_truth.samples):
        return [0, "", "", "", "", "not comparable"]

    def match_run(run: LoadedRun, indices: dict[_ImageKey, int]) -> MatchTable:
        return match_predictions(ground_truth, [run.predictions[indices[key]] for key in keys], max_detections)

    max_detections = get_detection_limit(ground_truth)
    matches = match_run(first, first_indices), match_run(second, second_indices)
    first_map, second_map = (summarize_matches(table, classes, max_detections).map50_95 for table in matches)
    margin = compute_paired_margin(*matches, [first.scene_ids[first_indices[key]] for key in keys])
    gain = second_map - first_map
    better_name = (second if gain > 0 else first).name
    conclusion = "no significant difference" if abs(gain) <= margin else f"{better_name} is better"
    interval = f"{gain - margin:+.1f} to {gain + margin:+.1f}"
    return [len(keys), f"{first_map:.1f}", f"{second_map:.1f}", f"{gain:+.1f}", interval, conclusion]


def _select_classes(run: LoadedRun, classes: list[str]) -> LoadedRun:
    label_map = np.array([classes.index(name) if name in classes else -1 for name in run.ground_truth.classes])
    return run._replace(
        ground_truth=GroundTruth(classes, remap_labels(run.ground_truth.samples, run.ground_truth.classes, classes)),
        predictions=[detections.remap_labels(label_map, classes) for detections in run.predictions],
    )


def _index_by_content(run: LoadedRun) -> dict[_ImageKey, int]:
    return {(sample.sha256, frozenset(sample.boxes)): index for index, sample in enumerate(run.ground_truth.samples)}
