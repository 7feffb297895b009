"""The report of a study: an HTML page, the same in Markdown, and its tables and figures as files."""

from pathlib import Path
from typing import NamedTuple

from energy.span import MAX_OTHER_CPU_FRACTION
from fsod.errors import format_count
from fsod.reports import study_plots, study_tables
from fsod.reports.aggregation import (
    TrialResult,
    align_query_sets,
    get_energy_label,
    group_by,
    group_trials,
    read_results,
)
from fsod.reports.components import FigureGroup, Table, escape_markdown, write_page
from fsod.reports.hypotheses import HypothesisResult, evaluate_hypotheses
from fsod.reports.recommendations import build_budget_table, recommend_settings
from fsod.reports.study_methods import describe_methods
from fsod.studies.manifest import Manifest

STUDY_REPORT_FILES = (
    r"report\.(html|md)"
    r"|(\d+-)?(results|runs|map|wh|ef|map50|ef50|budgets|recipes|phases|classes)\.csv"
    r"|(\d+-)?(figure-[3-6]|pareto|phases|samples)-\d+\.(png|jpg)"
)
_NOTATION = (
    "± is the sample standard deviation over tasks. A range in brackets is a 95% t-interval of paired differences, "
    "over datasets if there are several, and otherwise over tasks."
)


class _Section(NamedTuple):
    energy_label: str
    recommendations: list[str]
    notes: list[str]
    budget_table: Table
    hypotheses: dict[str, list[HypothesisResult]]  # by recipe
    methods: str
    tables: list[Table]
    figures: list[FigureGroup]


def write_study_report(output_directory: Path, study_directory: Path, manifest: Manifest) -> None:
    """Write the report, with one section per energy label."""
    results, failures, pending = read_results(study_directory, manifest)
    by_label = group_by(results, lambda result: get_energy_label(result.record))
    sections = [_build_section(label, members, study_directory, manifest) for label, members in by_label.items()]
    for table in (study_tables.build_results_table(by_label), study_tables.build_runs_table(by_label)):
        table.write_csv(output_directory / f"{table.name}.csv")
    lines = []
    for number, section in enumerate(sections, 1):
        lines += _write_section_files(output_directory, section, prefix=f"{number}-" if len(sections) > 1 else "")
    missing = [f"{name}: failed: {message}" for name, message in failures.items()]
    missing += [f"{name}: pending" for name in pending]
    if missing:
        lines += ["# Trials with no result\n", *(f"- {escape_markdown(text)}" for text in missing)]
    (output_directory / "report.md").write_text("\n".join(lines) + "\n", "utf-8")
    write_page(
        output_directory,
        "study.html",
        name=study_directory.resolve().name,
        trial_count=len(manifest.trials),
        failure_count=len(failures),
        missing=missing,
        sections=sections,
        notation=_NOTATION,
    )


def _build_section(label: str, results: list[TrialResult], study_directory: Path, manifest: Manifest) -> _Section:
    uncontended = [result for result in results if not result.record.energy.is_contended]
    comparable, notes = align_query_sets(results, study_directory)
    comparable = [result for result in comparable if not result.record.energy.is_contended]
    if contended_count := len(results) - len(uncontended):
        notes.append(
            f"In {format_count(contended_count, 'run')}, other processes used over {MAX_OTHER_CPU_FRACTION:.0%} of "
            "the CPU time, which this probe includes. Such runs are flagged in runs.csv, and excluded from the "
            "recommendations, hypotheses and figures."
        )
    all_groups, groups = group_trials(results), group_trials(comparable)
    by_recipe = group_by(comparable, lambda result: result.trial.recipe)
    tables = [
        *study_tables.build_paper_tables(all_groups, task_count=len({trial.seed for trial in manifest.trials})),
        study_tables.build_recipe_table(group_trials(uncontended)),
        study_tables.build_phase_table(all_groups),
        study_tables.build_class_table(all_groups),
    ]
    figures = list(study_plots.render_plots(groups))
    figures.append(study_plots.render_sample_detections(groups, study_directory, manifest))
    return _Section(
        label,
        recommend_settings(groups),
        notes,
        build_budget_table(groups),
        {recipe: tested for recipe in sorted(by_recipe) if (tested := evaluate_hypotheses(by_recipe[recipe]))},
        describe_methods(results),
        [table for table in tables if table.rows],
        [figure for figure in figures if figure.images],
    )


def _write_section_files(directory: Path, section: _Section, prefix: str) -> list[str]:
    """Write the section's tables and figures, and return its Markdown."""
    for table in (section.budget_table, *section.tables):
        table.write_csv(directory / f"{prefix}{table.name}.csv", section.energy_label)
    lines = [f"# {escape_markdown(section.energy_label)}\n"]
    lines += [f"{escape_markdown(text)}\n" for text in (*section.recommendations, *section.notes, _NOTATION)]
    lines += [f"## {section.budget_table.title}\n", section.budget_table.to_markdown()]
    for recipe, hypotheses in section.hypotheses.items():
        lines.append(f"## The paper's hypotheses under the {recipe} recipe\n")
        for hypothesis in hypotheses:
            claims = (f"  - {claim.conclusion}: {claim.text} ({claim.evidence})\n" for claim in hypothesis.claims)
            lines.append(f"- **{hypothesis.conclusion}**: {hypothesis.text}\n{''.join(claims)}")
    lines += ["## Methods\n", f"{escape_markdown(section.methods)}\n"]
    for table in section.tables:
        lines += [f"## {table.title}\n", table.to_markdown()]
    for figure in section.figures:
        lines.append(f"## {figure.caption}\n")
        for number, image in enumerate(figure.images, 1):
            file_name = f"{prefix}{figure.name}-{number}{image.suffix}"
            (directory / file_name).write_bytes(image.content)
            lines.append(f"![{escape_markdown(image.title)}]({file_name})\n")
    return lines
