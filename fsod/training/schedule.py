"""The step schedule, by count or by budget, and the learning-rate schedule."""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from energy import Meter, Span
from fsod.config.recipe import Recipe, Schedule
from fsod.config.settings import Settings
from fsod.errors import BudgetTooSmallError

MIN_BUDGET_STEPS = 10
LR_REFERENCE_STEPS = 35  # the learning rate scales down for longer runs; shorter ones gain nothing from a higher one
_BUDGET_TARGET_FRACTION = 0.96  # leaves a margin for the last step
_UNTIMED_STEPS = 3  # kernel compilation makes the first steps slow
_BUDGET_CHECK_STEP = 6
_COST_WINDOW_STEPS = 20
_MAX_VALIDATION_FRACTION = 0.3  # of the budget


class ScheduleStep(NamedTuple):
    """One training step."""

    progress: float  # in [0, 1)
    validate_first: bool


def create_schedule(settings: Settings, schedule: Schedule, meter: Meter) -> Iterable[ScheduleStep]:
    """Return the steps of a run. With a budget, they follow the cost of the meter's `finetune` span."""
    if not (budget := settings.budget_wh or settings.budget_seconds):
        return iterate_fixed_steps(schedule)

    def get_cost(path: str) -> float:
        meter.poll()
        span = meter.spans.get(path, Span(path))
        return span.wh if settings.budget_wh else span.seconds

    option = "--budget-wh" if settings.budget_wh else "--budget-seconds"
    return iterate_budget_steps(
        budget, option, lambda: get_cost("finetune"), lambda: get_cost("finetune/validate"), schedule.validations
    )


def iterate_fixed_steps(schedule: Schedule) -> Iterator[ScheduleStep]:
    """Yield `schedule.steps` steps. The last of the evenly spaced validations follows the last step."""
    steps, validations = schedule.steps, schedule.validations
    for step in range(steps):
        yield ScheduleStep(step / steps, step > 0 and step * validations // steps > (step - 1) * validations // steps)


def iterate_budget_steps(
    budget: float,
    option: str,
    get_total_cost: Callable[[], float],
    get_validation_cost: Callable[[], float],
    validations: int,
) -> Iterator[ScheduleStep]:
    """Yield steps until `budget` is consumed. Progress is relative to the projected number of steps.

    Raise `BudgetTooSmallError`, which names the command-line `option`, if fewer than `MIN_BUDGET_STEPS` would fit.
    """
    total_cost = get_total_cost()
    step_costs: list[float] = []
    progress = reserve = 0.0  # the reserve is the cost of the final validation
    next_validation = 0
    while True:
        step, limit = len(step_costs), _BUDGET_TARGET_FRACTION * budget - reserve
        step_cost = fmean(step_costs[_UNTIMED_STEPS:][-_COST_WINDOW_STEPS:] or [0.0])
        if step == _BUDGET_CHECK_STEP:
            _require_budget(budget, option, total_cost + reserve + (MIN_BUDGET_STEPS - step) * min(step_costs))
        elif step > _BUDGET_CHECK_STEP and total_cost + step_cost / 2 > limit:
            return
        if step <= _UNTIMED_STEPS:
            should_validate = step == _UNTIMED_STEPS  # an early validation measures the reserve
        else:
            remaining_steps = max(limit - total_cost, 0) / step_cost if step_cost else math.inf
            progress = min(max(progress, step / (step + remaining_steps)), 0.999)
            should_validate = (
                math.floor(progress * validations) >= next_validation
                and get_validation_cost() + 2 * reserve < _MAX_VALIDATION_FRACTION * budget
                and total_cost + reserve + 2 * step_cost < limit
            )

        previous_total, previous_validation = total_cost, get_validation_cost()
        yield ScheduleStep(round(progress, 6), bool(validations) and should_validate)
        total_cost, validation_cost = get_total_cost(), get_validation_cost() - previous_validation
        step_costs.append(total_cost - previous_total - validation_cost)
        if validation_cost:
            reserve, next_validation = validation_cost, math.floor(progress * validations) + 1


def project_step_count(schedule: Schedule, step: int, progress: float) -> int:
    """Return the projected length of the run, which differs from `schedule.steps` only under a budget."""
    return round(step / progress) if step and progress else schedule.steps


def is_short_schedule(schedule: Schedule, step_count: int) -> bool:
    """Return whether a budget has cut the run below `schedule.short_schedule_steps`."""
    return step_count < min(schedule.short_schedule_steps, schedule.steps)


def get_stage_freeze_progress(recipe: Recipe, step_count: int) -> tuple[float, float, float, float, float]:
    """Return the progress at which each backbone stage is frozen, in a run of `step_count` steps."""
    stages_until = recipe.model.stages_until
    return (0, 0, 0, 0, stages_until[-1]) if is_short_schedule(recipe.schedule, step_count) else stages_until


def compute_warmup_factor(schedule: Schedule, step: int, progress: float) -> float:
    """Return the learning-rate multiplier that rises linearly to 1 over `schedule.warmup_steps`."""
    planned_step = max(step, round(progress * schedule.steps))
    return min((planned_step if schedule.warmup_from_zero else planned_step + 1) / schedule.warmup_steps, 1)


def compute_lr_factor(schedule: Schedule, step: int, progress: float) -> float:
    """Return the multiplier of the peak learning rates: linear warm-up, linear decay, and scaling for a budget."""
    projected_count = project_step_count(schedule, step, progress)
    step_ratio = max(schedule.steps, LR_REFERENCE_STEPS) / max(projected_count, LR_REFERENCE_STEPS)
    decay_progress = (
        math.floor(progress * schedule.epochs + 1e-9) / schedule.epochs if schedule.decay_per_epoch else progress
    )
    decay_factor = 1 - decay_progress * (1 - schedule.final_lr_factor)
    return compute_warmup_factor(schedule, step, progress) * step_ratio**schedule.lr_decay_exponent * decay_factor


def _require_budget(budget: float, option: str, min_cost: float) -> None:
    if min_cost / _BUDGET_TARGET_FRACTION > budget:
        required_budget = float(f"{1.15 * min_cost / _BUDGET_TARGET_FRACTION:.2g}")
        message = f"{option} {budget:g} allows fewer than {MIN_BUDGET_STEPS} steps; use at least {required_budget:g}"
        error = BudgetTooSmallError(message)
        error.required_budget = required_budget
        raise error
