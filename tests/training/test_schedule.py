from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_recipe, make_support

from fsod.errors import BudgetTooSmallError
from fsod.training.schedule import MIN_BUDGET_STEPS, get_stage_freeze_progress, iterate_budget_steps


def simulate_budget(budget, step_cost, validation_cost, seed=0):
    """Return the total cost and each step's progress, with noisy step costs and a slow first step."""
    rng, clock, progress = np.random.default_rng(seed), SimpleNamespace(total=0.2, validation=0.0), []
    validations = 4 if validation_cost else 0
    for step in iterate_budget_steps(
        budget, "--budget-seconds", lambda: clock.total, lambda: clock.validation, validations
    ):
        clock.validation += validation_cost * step.validate_first
        clock.total += validation_cost * step.validate_first + step_cost * rng.uniform(0.7, 1.3) * (
            1 if progress else 3
        )
        progress.append(step.progress)
    return clock.total + validation_cost, progress


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("budget", "step_cost", "validation_cost"), [(2, 0.1, 0), (60, 0.05, 0), (10, 0.1, 0.5), (10, 0.1, 3)]
)
def test_schedule_consumes_budget_and_completes_decay(budget, step_cost, validation_cost, seed):
    total_cost, progress = simulate_budget(budget, step_cost, validation_cost, seed)
    assert 0.85 * budget <= total_cost <= 1.05 * budget
    assert progress == sorted(progress)
    assert progress[0] == 0
    assert progress[-1] > 0.85


def test_small_budget_error_suggests_sufficient_budget():
    with pytest.raises(BudgetTooSmallError) as error_info:
        simulate_budget(0.3, 0.1, 0)
    assert len(simulate_budget(error_info.value.required_budget, 0.1, 0)[1]) >= MIN_BUDGET_STEPS


@pytest.mark.parametrize(
    ("options", "step_count", "expected"),
    [
        pytest.param({}, 39, (0, 0, 0, 0, 1), id="short budget"),
        pytest.param({}, 40, (0.4, 0.4, 1, 1, 1), id="long budget"),
        pytest.param({"recipe_values": {"stages_until": (1,) * 5}}, 12, (1,) * 5, id="set by the user"),
        pytest.param({"epochs": 2}, 14, (0.4, 0.4, 1, 1, 1), id="short without a budget"),
    ],
)
def test_short_budget_freezes_early_stages(options, step_count, expected):
    assert get_stage_freeze_progress(make_recipe(make_support(25), **options), step_count) == expected
