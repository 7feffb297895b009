"""Tests of the paper's four hypotheses by paired differences.

The runs of one task share a support set, so their differences are first averaged per task. A claim is confirmed or
refuted if its 95% confidence interval is entirely on one side of its threshold.
"""

import math
from collections.abc import Callable, Iterable
from enum import StrEnum
from statistics import fmean
from typing import Any, NamedTuple

from fsod.enums import Selection, Strategy
from fsod.reports.aggregation import MeanInterval, TrialResult, group_by

FEW_SHOTS = 5


class Conclusion(StrEnum):
    """The outcome of a claim or a hypothesis."""

    REFUTED = "refuted"
    UNDECIDED = "undecided"
    CONFIRMED = "confirmed"
    PARTLY_CONFIRMED = "confirmed in part"  # the remaining claims are untested
    UNTESTED = "untested"


class ClaimResult(NamedTuple):
    """One testable part of a hypothesis."""

    text: str
    conclusion: Conclusion
    evidence: str


class HypothesisResult(NamedTuple):
    """A hypothesis and its claims."""

    text: str
    conclusion: Conclusion
    claims: list[ClaimResult]


class _Setting(NamedTuple):
    shots: int
    strategy: Strategy
    select: Selection


class _Values(NamedTuple):
    map: float
    wh: float
    ef: float


type _Grid = dict[_Setting, _Values]  # the runs of one task
type _Pair = tuple[_Setting, _Values, _Values]


class _Claim(NamedTuple):
    statistic: str
    compute_values: Callable[[_Grid], list[float]]
    threshold: float  # the claim is that the statistic exceeds it
    requirement: str
    is_log_ratio: bool = False  # the values are logarithms, and `threshold` is a ratio


def evaluate_hypotheses(results: list[TrialResult]) -> list[HypothesisResult]:
    """Return the hypotheses that `results` can test. All results must have the same recipe and energy label."""
    grids_by_dataset = [
        [_build_grid(task) for task in group_by(members, lambda result: result.trial.seed).values()]
        for members in group_by(results, lambda result: result.trial.dataset).values()
    ]
    hypotheses = []
    for text, claims in _HYPOTHESES.items():
        claim_results = [_evaluate_claim(claim, grids_by_dataset) for claim in claims]
        conclusions = {result.conclusion for result in claim_results}
        if conclusions == {Conclusion.CONFIRMED, Conclusion.UNTESTED}:
            hypotheses.append(HypothesisResult(text, Conclusion.PARTLY_CONFIRMED, claim_results))
        elif conclusions != {Conclusion.UNTESTED}:
            hypotheses.append(HypothesisResult(text, min(conclusions, key=list(Conclusion).index), claim_results))
    return hypotheses


def _build_grid(task: list[TrialResult]) -> _Grid:
    return {
        _Setting(trial.shots, trial.strategy, trial.select): _Values(
            record.metrics.map50_95, record.finetune.wh, record.ef
        )
        for trial, record in task
    }


def _evaluate_claim(claim: _Claim, grids_by_dataset: list[list[_Grid]]) -> ClaimResult:
    text, conclusion = f"{claim.statistic} is above {claim.threshold:g}", Conclusion.UNDECIDED
    interval = MeanInterval.from_datasets(_compute_task_means(claim, grids) for grids in grids_by_dataset)
    if interval is None:
        return ClaimResult(text, Conclusion.UNTESTED, f"it needs {claim.requirement}")
    threshold = math.log(claim.threshold) if claim.is_log_ratio else claim.threshold
    if interval.margin is not None and interval.mean - interval.margin > threshold:
        conclusion = Conclusion.CONFIRMED
    elif interval.margin is not None and interval.mean + interval.margin <= threshold:
        conclusion = Conclusion.REFUTED
    return ClaimResult(text, conclusion, f"{interval._replace(is_logarithmic=claim.is_log_ratio):.2f}")


def _compute_task_means(claim: _Claim, grids: list[_Grid]) -> list[float]:
    """Prefer the settings that every task has, because the others would inflate the variance between tasks."""
    common_settings = set(grids[0]).intersection(*grids)
    balanced = [{setting: grid[setting] for setting in grid if setting in common_settings} for grid in grids]
    means = [fmean(values) for values in map(claim.compute_values, balanced) if values]
    return means or [fmean(values) for values in map(claim.compute_values, grids) if values]


def _pair_runs(grid: _Grid, axis: str, first: Any, second: Any) -> list[_Pair]:
    """Return the pairs of runs that differ only in `axis`, with the setting of the first."""
    return [
        (setting, values, grid[partner])
        for setting, values in grid.items()
        if getattr(setting, axis) == first != second and (partner := setting._replace(**{axis: second})) in grid
    ]


def _pair_last_with_best(grid: _Grid) -> list[_Pair]:
    return _pair_runs(grid, "select", Selection.LAST, Selection.BEST)


def _pair_head_at_max_shots(grid: _Grid, strategy: Strategy) -> list[_Pair]:
    pairs = _pair_runs(grid, "strategy", Strategy.HEAD, strategy)
    max_shots = max([FEW_SHOTS, *(setting.shots for setting, _, _ in pairs)])
    return [pair for pair in pairs if pair[0].shots == max_shots]


def _compute_map_gains(pairs: Iterable[_Pair]) -> list[float]:
    return [second.map - first.map for _, first, second in pairs]


def _compute_log_wh_ratios(pairs: Iterable[_Pair]) -> list[float]:
    """A run that is shorter than a counter's update interval can read 0 Wh."""
    return [math.log(second.wh / first.wh) for _, first, second in pairs if first.wh and second.wh]


def _compute_shot_gains(grid: _Grid) -> list[float]:
    """Use the widest range of K that has pairs."""
    shots = sorted({setting.shots for setting in grid})
    pairs_by_range = (_pair_runs(grid, "shots", shots[0], count) for count in reversed(shots))
    return _compute_map_gains(next(filter(None, pairs_by_range), []))


def _compare_shots_with_strategies(grid: _Grid) -> list[float]:
    groups = group_by(grid, lambda setting: (setting.shots, setting.select)).values()
    maps_by_group = ([grid[setting].map for setting in settings] for settings in groups)
    ranges = [max(maps) - min(maps) for maps in maps_by_group if len(maps) > 1]
    return [fmean(gains) - fmean(ranges)] if ranges and (gains := _compute_shot_gains(grid)) else []


def _compute_selection_gain_decline(grid: _Grid) -> list[float]:
    by_shots = group_by(_pair_last_with_best(grid), lambda pair: pair[0].shots)
    gains = [fmean(_compute_map_gains(by_shots[shots])) for shots in sorted(by_shots)]
    return [gains[0] - gains[-1]] if len(gains) > 1 else []


def _compute_min_ratio_to_det(grid: _Grid) -> list[float]:
    baselines = {setting: _Setting(setting.shots, Strategy.DET, Selection.LAST) for setting in grid}
    pairs = ((det, grid[det], grid[setting]) for setting, det in baselines.items() if det in grid and det != setting)
    ratios = _compute_log_wh_ratios(pairs)
    return [min(ratios)] if ratios else []


def _compute_few_shot_ef_gains(grid: _Grid) -> list[float]:
    gains = []
    for settings in group_by(grid, lambda setting: (setting.strategy, setting.select)).values():
        if len(by_is_few := group_by(settings, lambda setting: setting.shots <= FEW_SHOTS)) == 2:
            few_shot_ef, many_shot_ef = (max(grid[setting].ef for setting in by_is_few[key]) for key in (True, False))
            gains.append(few_shot_ef - many_shot_ef)
    return gains


_HYPOTHESES = {
    "More shots give a higher mAP, and the strategy matters less than K.": [
        _Claim("mAP at the largest K minus the smallest", _compute_shot_gains, 0, "two values of K"),
        _Claim(
            "that gain minus the range over strategies", _compare_shots_with_strategies, 0, "two K and two strategies"
        ),
    ],
    "best usually beats last, by less as K grows, and costs much more energy.": [
        _Claim(
            "mAP of best minus last", lambda grid: _compute_map_gains(_pair_last_with_best(grid)), 0, "best and last"
        ),
        _Claim(
            "that gain at the smallest K minus the largest",
            _compute_selection_gain_decline,
            0,
            "best and last at two K",
        ),
        _Claim(
            "Wh of best over last",
            lambda grid: _compute_log_wh_ratios(_pair_last_with_best(grid)),
            1.5,
            "best and last, with more than 0 Wh",
            is_log_ratio=True,
        ),
    ],
    "det with last uses the least energy everywhere; head is a good compromise at larger K.": [
        _Claim(
            "Wh of the closest other setting over det with last",
            _compute_min_ratio_to_det,
            1,
            "det with last, and another setting",
            is_log_ratio=True,
        ),
        _Claim(
            "mAP of head minus det at the largest K",
            lambda grid: [head.map - det.map for _, head, det in _pair_head_at_max_shots(grid, Strategy.DET)],
            0,
            f"head and det at K = {FEW_SHOTS} or more",
        ),
        _Claim(
            "Wh of full over head at the largest K",
            lambda grid: _compute_log_wh_ratios(_pair_head_at_max_shots(grid, Strategy.FULL)),
            1,
            f"head and full at K = {FEW_SHOTS} or more",
            is_log_ratio=True,
        ),
    ],
    "EF is highest with few shots and no validation.": [
        _Claim(
            f"the best EF up to K = {FEW_SHOTS} minus the best above it",
            _compute_few_shot_ef_gains,
            0,
            "a K on each side",
        ),
        _Claim(
            "EF of last minus best",
            lambda grid: [last.ef - best.ef for _, last, best in _pair_last_with_best(grid)],
            0,
            "best and last",
        ),
    ],
}
