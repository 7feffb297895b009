"""A study's tables. The headers are those of the CSV files."""

from collections.abc import Iterator
from statistics import fmean

from fsod.reports.aggregation import MeanAndSd, Measure, TrialGroup, TrialResult, group_by, group_trials
from fsod.reports.components import Table

_TITLES = {
    Measure.MAP: "Table II: mAP50-95 (%)",
    Measure.WH: "Table III: fine-tuning energy (Wh)",
    Measure.EF: "Table IV: Efficiency Factor, mAP / (1 + Wh)",
    Measure.MAP50: "mAP50 (%)",
    Measure.EF50: "Efficiency Factor of mAP50",
}
_AXES = ["dataset", "recipe", "select", "strategy"]


def build_results_table(results_by_label: dict[str, list[TrialResult]]) -> Table:
    """Return one row of unrounded statistics per setting. The keys are energy labels."""
    rows = [
        [
            *_get_axes(group),
            group.shots,
            len(group.results),
            *(value for measure in Measure for value in group.compute_statistics(measure)),
            label,
        ]
        for label, results in results_by_label.items()
        for group in group_trials(results)
    ]
    columns = [f"{measure}_{statistic}" for measure in Measure for statistic in MeanAndSd._fields]
    return Table("results", "All settings", [*_AXES, "shots", "tasks", *columns, "energy"], rows)


def build_runs_table(results_by_label: dict[str, list[TrialResult]]) -> Table:
    """Return one row of unrounded values per run. The keys are energy labels."""
    rows = [
        trial.model_dump()
        | {
            "support_images": len(record.task.support),
            "scored_images": len(record.task.query),
            "steps": record.training.steps,
            "map": record.metrics.map50_95,
            "map50": record.metrics.map50,
            "wh": record.finetune.wh,
            "cpu_seconds": record.finetune.cpu_seconds,
            "seconds": record.finetune.seconds,
            "codecarbon_wh": record.energy.codecarbon_wh,
            "whole_run_wh": sum(cost.wh for cost in record.phases.values()),
            "ef": record.ef,
            "ef50": record.ef50,
            "measured": record.energy.measured,
            "spoiled": record.energy.is_contended,
            "energy": label,
        }
        for label, results in results_by_label.items()
        for trial, record in results
    ]
    return Table("runs", "All runs", list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def build_paper_tables(groups: list[TrialGroup], task_count: int) -> Iterator[Table]:
    """Yield one table per measure, with a column per K. A cell with fewer than `task_count` tasks shows its count."""
    shots = sorted({group.shots for group in groups})
    for measure, title in _TITLES.items():
        rows = []
        for axes, members in group_by(groups, _get_axes).items():
            cells = {
                group.shots: format(group.compute_statistics(measure), "#.3g" if measure is Measure.WH else ".1f")
                + (f" (n = {len(group.results)})" if len(group.results) < task_count else "")
                for group in members
            }
            rows.append([*axes, *(cells.get(count, "") for count in shots)])
        yield Table(measure, title, _AXES + [f"K = {count}" for count in shots], rows)


def build_recipe_table(groups: list[TrialGroup]) -> Table:
    """Return `lean` against `paper`, on the tasks that both have."""
    rows = []
    for key, members in group_by(
        groups, lambda group: (group.dataset, group.select, group.strategy, group.shots)
    ).items():
        by_seed = group_by((result for group in members for result in group.results), lambda result: result.trial.seed)
        if pairs := [[result.record for result in results] for results in by_seed.values() if len(results) == 2]:
            lean_map, paper_map = (fmean(run.metrics.map50_95 for run in side) for side in zip(*pairs, strict=True))
            lean_wh, paper_wh = (sum(record.finetune.wh for record in side) for side in zip(*pairs, strict=True))
            gain = MeanAndSd.from_values(lean.metrics.map50_95 - paper.metrics.map50_95 for lean, paper in pairs)
            wh_ratio = round(paper_wh / lean_wh, 1) if lean_wh else ""
            rows.append([*key, len(pairs), round(lean_map, 1), round(paper_map, 1), f"{gain:.1f}", wh_ratio])
    result_columns = ["lean mAP", "paper mAP", "paired gain", "paper Wh / lean Wh"]
    header = ["dataset", "select", "strategy", "K", "tasks", *result_columns]
    return Table("recipes", "lean against paper, on the same support sets", header, rows)


def build_phase_table(groups: list[TrialGroup]) -> Table:
    """Return the mean energy of each phase."""
    phases = list_active_phases([result for group in groups for result in group.results])
    rows = [
        [
            *_get_axes(group),
            group.shots,
            *(f"{fmean(record.phases[phase].wh for _, record in group.results):.2g}" for phase in phases),
        ]
        for group in groups
    ]
    return Table("phases", "Wh by phase; the EF includes load, train and validate", [*_AXES, "K", *phases], rows)


def build_class_table(groups: list[TrialGroup]) -> Table:
    """Return the mean AP of each class."""
    shots, rows = sorted({group.shots for group in groups}), []
    for axes, members in group_by(groups, _get_axes).items():
        for name in members[0].results[0].record.task.classes:
            aps = {
                group.shots: [ap for _, record in group.results if (ap := record.metrics.per_class[name]) is not None]
                for group in members
            }
            rows.append([*axes, name, *(round(fmean(aps[count]), 1) if aps.get(count) else "" for count in shots)])
    return Table("classes", "AP by class (%)", [*_AXES, "class", *(f"K = {count}" for count in shots)], rows)


def list_active_phases(results: list[TrialResult]) -> list[str]:
    """Return the phases that used energy in any run."""
    return [phase for phase in results[0].record.phases if any(record.phases[phase].wh for _, record in results)]


def _get_axes(group: TrialGroup) -> tuple[str, ...]:
    return group.dataset, group.recipe, group.select, group.strategy
