"""`fit`: the training loop."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from energy import Meter
from fsod.config.recipe import Recipe
from fsod.enums import Flips, Strategy
from fsod.errors import RunError
from fsod.records.schema import TrainingEntry
from fsod.structures.dataset import GroundTruth
from fsod.structures.task import Task
from fsod.training.augmentation import BatchLoader
from fsod.training.flip_policy import FlipPolicy, select_flip_policy
from fsod.training.model_selection import CheckpointSelector
from fsod.training.model_setup import (
    TRAINED_MODULES,
    build_frozen_prefix,
    build_trainable_model,
    freeze_finished_stages,
    initialize_detector,
)
from fsod.training.optimizers import Optimizer
from fsod.training.schedule import (
    ScheduleStep,
    get_stage_freeze_progress,
    is_short_schedule,
    iterate_fixed_steps,
    project_step_count,
)
from fsod.training.step import TrainingStep, create_worker_pool
from fsod.utils.allocator import retain_freed_memory
from fsod.utils.device import DeviceConfig
from fsod.utils.progress import Progress
from yolov8_lite import Detector


@dataclass(frozen=True)
class TrainingJob:
    """Everything that determines the trained weights. `base` is None for random initialization, and is not modified."""

    task: Task
    base: Detector | None
    recipe: Recipe
    strategy: Strategy
    seed: int
    config: DeviceConfig


def fit(
    job: TrainingJob, meter: Meter, steps: Iterable[ScheduleStep] | None = None, progress_title: str | None = None
) -> tuple[Detector, TrainingEntry]:
    """Return the trained detector and a summary of its training. `steps` replaces the recipe's fixed schedule."""
    task, recipe, config, schedule = job.task, job.recipe, job.config, job.recipe.schedule
    with (
        create_worker_pool(recipe, config) as workers,
        retain_freed_memory,
        torch.enable_grad(),
        Progress(progress_title, 1.0) as progress_bar,
    ):
        detector = initialize_detector(job.base, task.classes, recipe, job.seed)[0].to(config.device)
        with meter.span("load"):
            loader = BatchLoader(task.support, recipe, job.seed, workers.executor)
        is_auto_flip = recipe.augmentation.flips == Flips.AUTO
        initial_policy = (
            select_flip_policy(task, loader.get_pixels, detector, config)
            if is_auto_flip
            else FlipPolicy(recipe.augmentation.flips)
        )
        frozen_prefix = build_frozen_prefix(detector, job.strategy, config)
        model = build_trainable_model(detector, job.strategy, recipe.model, config)
        training_step = TrainingStep(frozen_prefix, model, recipe.loss, config)
        optimizer = Optimizer(model, recipe, config.dtype)
        trained_modules = detector.get_sequential(TRAINED_MODULES[job.strategy])
        validation = GroundTruth(task.classes, task.validation)
        selector = CheckpointSelector(trained_modules, frozen_prefix, validation, recipe.preprocess, config, meter)

        losses: list[float] = []
        history: list[tuple[float, bool]] = []
        steps_per_epoch, last_update_step = math.ceil(len(task.support) / schedule.batch), -1
        for step, (progress, validate_first) in enumerate(steps or iterate_fixed_steps(schedule)):
            if validate_first:
                selector.validate_checkpoint(optimizer.evaluation_model, step)
                if schedule.patience and selector.validations_since_best >= schedule.patience:
                    break
            batch_size = schedule.batch
            if schedule.whole_epochs:
                batch_size = min(batch_size, len(task.support) - step % steps_per_epoch * batch_size)
                if step % steps_per_epoch == 0:
                    model.zero_grad()  # Ultralytics 8.1.0 discards accumulated gradients at the start of an epoch
            step_count = project_step_count(schedule, step, progress)
            freeze_finished_stages(model, get_stage_freeze_progress(recipe, step_count), progress)
            omits_rotations = is_auto_flip and is_short_schedule(schedule, step_count)
            policy = initial_policy.without_rotations() if omits_rotations else initial_policy

            batch = loader.load_batch(batch_size, progress, policy.flips)
            if optimizer.needs_whitening:
                with optimizer.fit_whitening():
                    training_step.forward(batch.pixels)
            loss = training_step.accumulate_gradients(batch, (job.seed, step), workers)
            if not math.isfinite(loss):
                raise RunError(f"the loss became {loss} at step {step + 1} with lr={recipe.optimizer.lr:g}; lower --lr")
            if step - last_update_step >= optimizer.get_accumulation_steps(step):
                optimizer.step(step, progress, workers)
                last_update_step = step

            losses.append(round(loss, 4))
            history.append((progress, validate_first))
            progress_bar.set_postfix_str(f"step {step + 1}, loss {loss:.2f}", refresh=False)
            progress_bar.update(progress - progress_bar.n)

        selector.restore_best(optimizer.evaluation_model, len(history))
        if not all(tensor.isfinite().all() for tensor in detector.state_dict().values()):
            raise RunError(
                f"the weights became NaN or infinite in the last step with lr={recipe.optimizer.lr:g}; lower --lr"
            )
    return detector, TrainingEntry(
        steps=len(history),
        optimizer_steps=optimizer.step_count,
        peak_lr=optimizer.peak_lr,
        final_loss=loss,
        losses=losses,
        selected_step=selector.best_step,
        flips=policy.flips,
        flips_rule=policy.rule,
        flips_reason=policy.reason,
        validation_fitness=selector.fitness_by_step,
        schedule=history,
    )
