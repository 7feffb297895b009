"""The best setting of a study for each energy budget, and whether its lead is significant."""

from statistics import fmean
from typing import NamedTuple

from fsod.reports.aggregation import MeanAndSd, MeanInterval, Measure, TrialGroup, find_pareto_front, group_by
from fsod.reports.components import Table

MIN_USEFUL_MAP = 1


class _Candidate(NamedTuple):
    """One setting, on one or more datasets."""

    label: str
    groups: dict[str, TrialGroup]  # by dataset

    def compute_mean(self, measure: Measure) -> float:
        return fmean(group.compute_mean(measure) for group in self.groups.values())

    def compute_paired_gain(self, baseline: _Candidate, measure: Measure) -> MeanInterval | None:
        gains = []
        for dataset, group in self.groups.items():
            by_seed = {result.trial.seed: result.get_value(measure) for result in baseline.groups[dataset].results}
            paired = [result for result in group.results if result.trial.seed in by_seed]
            gains.append([result.get_value(measure) - by_seed[result.trial.seed] for result in paired])
        return MeanInterval.from_datasets(gains)

    def __str__(self) -> str:
        map50_95, wh = self.compute_mean(Measure.MAP), MeanAndSd(self.compute_mean(Measure.WH))
        return f"{self.label} (mAP {map50_95:.1f} for {wh:#.3g} Wh)"


def recommend_settings(groups: list[TrialGroup]) -> list[str]:
    """Return one paragraph for all datasets if they share several settings, and otherwise one per dataset."""
    pooled, by_dataset = _collect_candidates(groups)
    paragraphs = []
    for scope, candidates in (pooled or by_dataset).items():
        front = find_pareto_front(candidates, _Candidate.compute_mean)
        best, *others = sorted(candidates, key=lambda candidate: -candidate.compute_mean(Measure.EF))
        if front[-1].compute_mean(Measure.MAP) < MIN_USEFUL_MAP:
            paragraphs.append(f"On {scope}, no setting reached a mAP of {MIN_USEFUL_MAP}, so none is recommended.")
            continue
        if not others:
            paragraphs.append(f"On {scope}, only one setting was run: {best}.")
            continue
        lead = best.compute_paired_gain(others[0], Measure.EF)
        text = f"On {scope}, use {best}. It has the highest Efficiency Factor, {best.compute_mean(Measure.EF):.1f}. "
        text += f"Its lead over {others[0].label} is {_describe_significance(lead)}"
        text += f": {lead:+.1f}." if lead else "."
        if front[-1] is not best:
            text += f" The highest mAP is that of {front[-1]}."
        if front[0] is not best:
            text += f" The lowest energy is that of {front[0]}."
        paragraphs.append(text)
    return paragraphs


def build_budget_table(groups: list[TrialGroup]) -> Table:
    """Return the Pareto front of mAP against energy, for all datasets together and for each."""
    pooled, by_dataset = _collect_candidates(groups)
    rows = []
    for scope, candidates in (pooled | by_dataset).items():
        useful = [candidate for candidate in candidates if candidate.compute_mean(Measure.MAP) >= MIN_USEFUL_MAP]
        front = find_pareto_front(useful, _Candidate.compute_mean)
        for previous, candidate in zip([None, *front], front, strict=False):
            gain = candidate.compute_paired_gain(previous, Measure.MAP) if previous else None
            wh, map50_95, ef = map(candidate.compute_mean, (Measure.WH, Measure.MAP, Measure.EF))
            comparison = [f"{gain:+.1f}" if gain else "", _describe_significance(gain) if previous else ""]
            rows.append([scope, f"{MeanAndSd(wh):#.3g}", candidate.label, f"{map50_95:.1f}", f"{ef:.1f}", *comparison])
    header = ["dataset", "Wh", "setting", "mAP", "EF", "mAP gained over the row above", "that gain is"]
    return Table("budgets", "The best setting by energy budget: use the last row within your budget", header, rows)


def _collect_candidates(groups: list[TrialGroup]) -> tuple[dict[str, list[_Candidate]], dict[str, list[_Candidate]]]:
    """Return scope -> candidates for the settings that all datasets share, and for each dataset."""
    by_dataset = {
        dataset: [_Candidate(group.label, {dataset: group}) for group in members]
        for dataset, members in group_by(groups, lambda group: group.dataset).items()
    }
    shared = [
        _Candidate(label, {group.dataset: group for group in members})
        for label, members in group_by(groups, lambda group: group.label).items()
        if len(members) == len(by_dataset)
    ]
    return {f"all {len(by_dataset)} datasets": shared} if len(by_dataset) > 1 and len(shared) > 1 else {}, by_dataset


def _describe_significance(gain: MeanInterval | None) -> str:
    if gain is None or gain.margin is None:
        return "of unknown significance"
    return "significant" if gain.mean > gain.margin else "not significant"
