"""Checks of the recipe and the schedule, and the rerun of the training."""

from collections.abc import Iterator

from fsod.audits.context import AuditContext
from fsod.audits.metric_checks import compare_predictions
from fsod.audits.results import CheckResult, compare_values
from fsod.enums import Selection
from fsod.errors import InputError
from fsod.evaluation.coco_eval import compute_map
from fsod.inference.backends.pytorch import predict_samples
from fsod.training.cross_validation import predict_out_of_fold
from fsod.training.loop import fit
from fsod.training.presets import build_recipe
from fsod.training.schedule import ScheduleStep, compute_lr_factor, iterate_fixed_steps
from fsod.utils.device import DeviceConfig, compute_module_sha256
from fsod.utils.meters import attach_gpu_probe, create_meter

_MACHINE_DEPENDENT_OPTIONS = {"data", "weights", "probe", "tdp"}


def check_recipe(run: AuditContext) -> Iterator[CheckResult]:
    """Derive the recipe again from the requested settings and the support set."""
    if run.data_skip_reason:
        yield CheckResult.from_skip_reason("recipe", run.data_skip_reason)
        return
    requested, from_scratch = run.record.requested_settings, run.record.base is None
    options = requested.model_dump(exclude=_MACHINE_DEPENDENT_OPTIONS | {"recipe_values"}, exclude_none=True)
    expected = {name: value for name, value in options.items() if value != "auto"}
    expected["strategy"] = requested.resolve_strategy(from_scratch)
    expected |= build_recipe(requested, run.task, from_scratch).to_flat()
    mismatches = compare_values("settings", {name: run.record.settings.get(name) for name in expected}, expected)
    detail = f"the settings and the support set give the recorded `{requested.recipe}` recipe"
    yield run.conclude_derivation("recipe", mismatches, detail)


def check_steps(run: AuditContext) -> Iterator[CheckResult]:
    """Verify the step counts, the validations, the selected checkpoint and the peak learning rate."""
    schedule, training, fitness = run.recipe.schedule, run.record.training, run.record.training.validation_fitness
    steps = _get_recorded_steps(run)
    if schedule.patience and sum(step > training.selected_step for step in fitness) >= schedule.patience:
        steps = steps[: max(fitness)]  # early stopping
    validated_steps = [index for index, step in enumerate(steps) if step.validate_first] + [len(steps)]
    best_step = max(fitness, key=lambda step: (fitness[step], step), default=len(steps))
    mismatches = [
        *compare_values("training.steps", training.steps, len(steps)),
        *compare_values(
            "training.validation_fitness",
            sorted(fitness),
            validated_steps if run.options.select is Selection.BEST else [],
        ),
        *compare_values("training.selected_step", training.selected_step, best_step),
    ]
    if training.losses is not None:
        mismatches += compare_values("the length of training.losses", len(training.losses), len(steps))
    if schedule.nominal_batch <= schedule.batch and steps:  # without gradient accumulation
        peak_factor = max(compute_lr_factor(schedule, index, step.progress) for index, step in enumerate(steps))
        mismatches += compare_values("training.peak_lr", training.peak_lr, run.recipe.optimizer.lr * peak_factor)
        mismatches += compare_values("training.optimizer_steps", training.optimizer_steps, len(steps))
    yield CheckResult.from_mismatches("steps", mismatches, f"the schedule has {len(steps)} steps")


def check_rerun(run: AuditContext) -> Iterator[CheckResult]:
    """Train again, and compare the weights. A difference fails only on the same CPU and package versions."""
    if reason := run.data_skip_reason or run.base_skip_reason:
        yield CheckResult.from_skip_reason("rerun", reason)
        return
    record, options, task = run.record, run.options, run.task
    try:
        config = DeviceConfig.from_options(options.device, options.precision, options.threads)
    except InputError:
        config = DeviceConfig.from_options(threads=options.threads)
    job, tdp_watts = run.create_job(config), options.tdp if "tdp_watts" in record.energy.assumptions else None
    with config.use_threads(), create_meter(None, tdp_watts) as meter:
        attach_gpu_probe(meter, str(config.device))
        with meter.span("finetune") as span:
            detector, training = fit(job, meter, _get_recorded_steps(run), "Training")
        if task.is_cross_validated:
            predictions = predict_out_of_fold(job, training, meter, show_progress=True)
        else:
            predictions = predict_samples(detector, task.query, run.recipe.preprocess, config)

    accuracy = (
        f"; mAP {compute_map(run.ground_truth, predictions).map50_95:.2f}, recorded {record.metrics.map50_95:.2f}"
        if record.metrics
        else ""
    )
    checksums = {name: compute_module_sha256(detector.get_submodule(name)) for name in record.modules}
    changed_modules = [name for name, entry in record.modules.items() if checksums[name] != entry.sha256_after]
    has_same_device = config.precision == options.precision and options.device == "cpu"
    is_reproducible = run.has_same_arithmetic and not run.other_release and has_same_device
    if changed_modules and not is_reproducible:
        skip_reason = f"the weights differ, as expected on a GPU, another CPU or other package versions{accuracy}"
        yield CheckResult.from_skip_reason("rerun", skip_reason)
    else:
        mismatches = [f"the rerun gives a different {name}{accuracy}" for name in changed_modules]
        ignored_fields = {"schedule", "flips_reason"} | ({"losses"} - record.training.model_fields_set)
        documents = (entry.model_dump(exclude=ignored_fields) for entry in (record.training, training))
        mismatches += compare_values("training", *documents)
        mismatches += compare_predictions(run, predictions) if task.is_cross_validated else []
        yield CheckResult.from_mismatches("rerun", mismatches, f"the rerun gives bit-identical weights{accuracy}")
    yield CheckResult.from_skip_reason(
        "rerun cost",
        f"{span.cpu_seconds:.1f} CPU s and {span.wh:.4g} Wh ({meter.probe.name}); "
        f"recorded {record.finetune.cpu_seconds:.1f} CPU s and {record.finetune.wh:.4g} Wh ({record.energy.probe})",
    )


def _get_recorded_steps(run: AuditContext) -> list[ScheduleStep]:
    if run.options.budget_wh or run.options.budget_seconds:
        return [ScheduleStep(*step) for step in run.record.training.schedule or []]
    return list(iterate_fixed_steps(run.recipe.schedule))
