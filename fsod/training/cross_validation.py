"""Out-of-fold predictions, from one shortened `fit` per fold."""

from dataclasses import replace

from energy import Meter
from fsod.config.recipe import Recipe
from fsod.inference.backends.pytorch import predict_samples
from fsod.records.schema import TrainingEntry
from fsod.structures.dataset import Sample
from fsod.structures.detections import Detections
from fsod.training.loop import TrainingJob, fit
from fsod.training.schedule import get_stage_freeze_progress

_TOTAL_FOLD_STEPS_FACTOR = 1.7  # the steps of all folds together, relative to the final fit


def predict_out_of_fold(
    job: TrainingJob, final_training: TrainingEntry, meter: Meter, show_progress: bool
) -> list[Detections]:
    """Return the detections of `job.task.fold_samples`, each from the model that was trained without its fold."""
    task, recipe = job.task, _build_fold_recipe(job.recipe, final_training, len(job.task.folds))
    predictions: dict[Sample, Detections] = {}
    for number, fold in enumerate(task.folds, 1):
        title = f"Fold {number}/{len(task.folds)}" if show_progress else None
        detector, _ = fit(replace(job, task=task.hold_out(fold), recipe=recipe), meter, progress_title=title)
        predictions.update(zip(fold, predict_samples(detector, fold, recipe.preprocess, job.config), strict=True))
    return [predictions[sample] for sample in task.fold_samples]


def _build_fold_recipe(recipe: Recipe, final_training: TrainingEntry, fold_count: int) -> Recipe:
    schedule = recipe.schedule
    steps = max(int(final_training.steps * min(_TOTAL_FOLD_STEPS_FACTOR / fold_count, 1)), 1)
    ratio = steps / schedule.steps
    warmup_steps = max(round(schedule.warmup_steps * min(ratio, 1)), min(schedule.warmup_steps, 4))
    return replace(
        recipe,
        schedule=replace(schedule, steps=steps, epochs=schedule.epochs * ratio, warmup_steps=warmup_steps),
        augmentation=replace(recipe.augmentation, flips=final_training.flips),
        model=replace(recipe.model, stages_until=get_stage_freeze_progress(recipe, final_training.steps)),
        optimizer=replace(recipe.optimizer, lr=recipe.optimizer.lr * min(ratio**-schedule.lr_decay_exponent, 2)),
    )
