from itertools import product
from types import SimpleNamespace

import pytest

from fsod.enums import Selection, Strategy
from fsod.reports import study_plots
from fsod.reports.aggregation import MeanAndSd, TrialResult, group_trials
from fsod.reports.hypotheses import evaluate_hypotheses
from fsod.reports.recommendations import build_budget_table, recommend_settings
from fsod.studies.manifest import Trial


def make_result(seed, shots, map50_95, wh, strategy="det", select="last", dataset="d"):
    trial = Trial(dataset=dataset, shots=shots, recipe="paper", seed=seed, strategy=strategy, select=select)
    metrics = SimpleNamespace(map50_95=map50_95, map50=0)
    return TrialResult(
        trial, SimpleNamespace(metrics=metrics, finetune=SimpleNamespace(wh=wh), ef=map50_95 / (1 + wh), ef50=0)
    )


@pytest.mark.parametrize(
    ("sign", "task_count", "conclusion"), [(1, 3, "confirmed"), (-1, 3, "refuted"), (1, 1, "undecided")]
)
def test_conclusions_follow_paired_differences(sign, task_count, conclusion):
    results = []
    for seed, shots, (depth, strategy), (is_best, select) in product(
        range(task_count), (1, 30), enumerate(Strategy), enumerate(Selection)
    ):
        map50_95 = 40 + 5 * seed + sign * (1 + 0.01 * seed) * (shots / 3 + depth + 2 * is_best / shots)
        results.append(
            make_result(seed, shots, map50_95, (shots * (1 + depth) * (1 + 2 * is_best)) ** sign, strategy, select)
        )
    assert [hypothesis.conclusion for hypothesis in evaluate_hypotheses(results)] == [conclusion] * 4


def test_setting_of_single_task_does_not_change_conclusion():
    results = [make_result(seed, shots, shots * (9 + seed / 9), shots) for seed in range(3) for shots in (1, 2)]
    balanced, unbalanced = evaluate_hypotheses(results), evaluate_hypotheses([*results, make_result(0, 30, 90, 30)])
    assert balanced[0].claims[0].conclusion == "confirmed"
    assert unbalanced[0] == balanced[0]
    assert "from only one task" in unbalanced[-1].claims[0].evidence


def test_zero_gain_is_refuted_and_zero_energy_is_untested():
    results = [make_result(seed, 1, 20 + seed, 0, select=select) for seed in range(3) for select in Selection]
    assert [claim.conclusion for claim in evaluate_hypotheses(results)[0].claims] == ["refuted", "untested", "untested"]


def test_each_dataset_is_one_sample():
    gains = {"a": 1, "b": 2, "c": 30}
    results = [
        make_result(seed, shots, 10 + (shots - 1) * gains[name], shots, dataset=name)
        for name, seed, shots in product(gains, range(20), (1, 2))
    ]
    (hypothesis,) = evaluate_hypotheses(results)
    assert hypothesis.conclusion == "undecided"
    assert hypothesis.claims[0].evidence.endswith("over 3 datasets")


@pytest.fixture
def groups():
    maps = {1: (10, 11, 12), 2: (20, 21, 22.5), 5: (15, 16, 17), 10: (16, 22, 29)}
    return group_trials(make_result(seed, shots, maps[shots][seed], shots / 100) for shots in maps for seed in range(3))


def test_recommendation_names_best_setting_and_significance(groups):
    (paragraph,) = recommend_settings(groups)
    assert paragraph.startswith("On d, use paper, det, last, K = 2 ")
    assert "K = 10 is not significant" in paragraph


def test_budget_table_is_pareto_front(groups):
    significance_by_shots = {row[2].split()[-1]: row[-1] for row in build_budget_table(groups).rows}
    assert significance_by_shots == {"1": "", "2": "significant", "10": "not significant"}


@pytest.mark.parametrize(
    ("statistics", "format_spec", "text"),
    [
        (MeanAndSd(0.011, 7.46e-05), "#.3g", "0.0110 ± 0.0001"),
        (MeanAndSd(1234.0, 56.0), "#.3g", "1230 ± 60"),
        (MeanAndSd(28.14, 0.06), ".1f", "28.1 ± 0.1"),
        (MeanAndSd(5e-05), "#.3g", "0.0000500"),
    ],
)
def test_deviation_has_precision_of_mean(statistics, format_spec, text):
    assert format(statistics, format_spec) == text


@pytest.mark.parametrize(("best_shots", "expected"), [((1, 5), {"best"}), ((1,), {"best", "last"}), ((), {"last"})])
def test_figure_3_shows_last_where_best_is_incomplete(monkeypatch, best_shots, expected):
    monkeypatch.setattr(study_plots, "render_plot", lambda _, draw: {group.select for group in draw.args[-1]})
    results = [make_result(0, shots, 10, 1) for shots in (1, 5)] + [
        make_result(0, shots, 10, 1, select="best") for shots in best_shots
    ]
    assert next(study_plots.render_plots(group_trials(results))).images == [expected]


def test_study_without_detections_recommends_nothing():
    groups = group_trials(make_result(seed, shots, 0, shots) for seed in range(3) for shots in (1, 2))
    assert "none is recommended" in recommend_settings(groups)[0]
    assert not build_budget_table(groups).rows


def test_energy_ratio_has_interval_on_log_scale():
    results = [make_result(seed, 1, 20, 1) for seed in range(3)]
    results += [make_result(seed, 1, 20, wh, select="best") for seed, wh in enumerate((2, 4, 8))]
    assert evaluate_hypotheses(results)[0].claims[2].evidence == "4.00 [0.71 to 22.38] over 3 tasks"
