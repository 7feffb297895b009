"""Reproduce the paper's study, and compare the results with the published ones."""

import logging
from pathlib import Path
from typing import Any

import fsod
from benchmarks.jobs import PAPER_DATASET, create_parser, format_table, read_csv_rows
from fsod.reports.aggregation import Measure, get_energy_label, group_by, group_trials, read_results
from fsod.studies.manifest import read_manifest

GRIDS: list[tuple[tuple[str, ...], dict[str, Any]]] = [
    ((PAPER_DATASET,), {"recipes": ["paper"], "shots": [1, 2, 3, 5], "select": ["last"]}),
    ((PAPER_DATASET,), {"recipes": ["paper"], "shots": [1, 5], "select": ["best"]}),
    ((PAPER_DATASET, "ppe", "fire"), {"recipes": ["lean"], "select": ["last"]}),
    ((PAPER_DATASET,), {"recipes": ["lean"], "shots": [1, 5, 10], "select": ["best"]}),
    ((PAPER_DATASET,), {"recipes": ["paper"], "shots": [10], "select": ["last"], "strategies": ["head"], "tasks": 1}),
]


def compare_with_published(study_directory: Path, published_path: Path) -> str:
    """Return one table per energy label. Energy is relative to the first row, because the CPUs differ."""
    published_rows = [row for row in read_csv_rows(published_path) if row["dataset"] not in ("ppe", "fire")]
    published = {(row["strategy"], row["select"], int(row["shots"])): row for row in published_rows}
    results = read_results(study_directory, read_manifest(study_directory))[0]
    results = [result for result in results if (result.trial.dataset, result.trial.recipe) == (PAPER_DATASET, "paper")]
    header = [
        "Strategy",
        "Select",
        "K",
        "Tasks",
        "Published mAP",
        "mAP",
        "mAP50",
        "Wh",
        "Published Wh ratio",
        "Wh ratio",
    ]
    text = ""
    for label, members in group_by(results, lambda result: get_energy_label(result.record)).items():
        pairs = [(group, published[group.strategy, group.select, group.shots]) for group in group_trials(members)]
        unit_wh, published_unit_wh, rows = pairs[0][0].compute_mean(Measure.WH), float(pairs[0][1]["wh_mean"]), []
        for group, paper in pairs:
            wh = group.compute_mean(Measure.WH)
            accuracy = [f"{float(paper['map_mean']):.1f} ± {float(paper['map_sd']):.1f}"]
            accuracy += [f"{group.compute_statistics(measure):.1f}" for measure in (Measure.MAP, Measure.MAP50)]
            energy = [f"{wh:.3g}", f"{float(paper['wh_mean']) / published_unit_wh:.1f}", f"{wh / unit_wh:.1f}"]
            rows.append([group.strategy, group.select, group.shots, len(group.results), *accuracy, *energy])
        text += f"\n{label}\n\n{format_table(header, rows)}"
    return text


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--published", type=Path, help="the paper's Tables II to IV as a CSV file")
    parser.add_argument("--recipe", choices=["lean", "paper"], help="run only this recipe's trials")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for names, grid in GRIDS:
        if arguments.recipe in (None, *grid["recipes"]):
            fsod.study([arguments.datasets / name for name in names], arguments.out, weights=arguments.weights, **grid)
    print(fsod.report(arguments.out))
    if arguments.published:
        print(compare_with_published(arguments.out, arguments.published))
