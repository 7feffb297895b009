"""The `lean` and `paper` recipes, derived from the support set alone. A value that the user sets always wins."""

import math
from dataclasses import replace

import numpy as np

from fsod.config.preprocess import DEFAULT_MAX_ASPECT, PreprocessConfig, get_reference_side_px
from fsod.config.recipe import (
    CropAugmentation,
    LossConfig,
    ModelConfig,
    MosaicAugmentation,
    MuonConfig,
    NewClassBranch,
    PretrainedClassBranch,
    Recipe,
    RecipeOverrides,
    Schedule,
    StandardOptimizerConfig,
)
from fsod.config.settings import Settings
from fsod.enums import Flips, RecipeName, Selection, Strategy
from fsod.errors import InputError
from fsod.structures.dataset import merge_value_ranges
from fsod.structures.task import Task
from fsod.training.schedule import LR_REFERENCE_STEPS

# All of lean's constants were fitted on the validation splits of the 13 benchmark datasets.
_IMGSZ_FACTOR_PX, _IMGSZ_EXPONENT = 104, -0.55  # an object of 1/10 of the image gets 37 px, and one of 1/100 gets 13
_NATIVE_DETAIL_FACTOR = 1.3  # a larger size helps only up to the image's native resolution
_MIN_CROP_PX = 320
_MAX_OBJECT_PX_BY_LEVEL = (40, 96)  # objects up to this size need no coarser level
_STEPS_PER_SQRT_IMAGE = 19
_IMGSZ_PER_CROP_PX = 416  # a crop covers only part of a larger image, so that needs more steps
_MIN_EFFECTIVE_SHOTS = 2
_FEW_SHOTS, _MAX_MANY_SHOT_FACTOR = 5, 2.5
_MUON_LR, _VECTOR_LR, _LR_DECAY_EXPONENT = 0.017, 0.012, 0.45
_SHORT_SCHEDULE_STEPS = 40
_EPOCHS_FROM_SCRATCH = 30


def build_recipe(settings: Settings, task: Task, from_scratch: bool) -> Recipe:
    """Return the preset for a verified task with the user's overrides. An override with no effect is an error."""
    overrides = settings.recipe_overrides
    if settings.recipe == RecipeName.PAPER:
        recipe = _build_paper_recipe(settings, overrides, task)
    else:
        recipe = _build_lean_recipe(settings, overrides, task, from_scratch)
    schedule, model, augmentation = recipe.schedule, recipe.model, recipe.augmentation
    if settings.select == Selection.LAST:
        schedule = replace(schedule, validations=0)
    if settings.has_budget:  # the learning-rate decay must complete
        schedule = replace(schedule, patience=None)
    if overrides.module_lr:
        model = replace(model, train_box_branch=overrides.module_lr[2] > 0)
    if overrides.mirror is not None:
        augmentation = replace(augmentation, flips=Flips.HORIZONTAL)
    preprocess = replace(recipe.preprocess, pixel_range=merge_value_ranges(task.support))
    recipe = replace(recipe, schedule=schedule, model=model, augmentation=augmentation, preprocess=preprocess)

    user_values = overrides.model_dump(exclude_unset=True)
    recipe = Recipe.from_flat(recipe.to_flat() | user_values)
    for names, is_met, requirement in (
        ({"validations", "patience"}, settings.select == Selection.BEST, "--select best"),
        ({"lr_decay_exponent", "short_schedule_steps"}, settings.has_budget, "--budget-wh or --budget-seconds"),
        ({"stretch"}, isinstance(recipe.augmentation, CropAugmentation), 'layout="crops"'),
        ({"mirror"}, recipe.augmentation.flips != Flips.NONE, "--flips other than none"),
        ({"objectness_start"}, isinstance(recipe.class_branch, PretrainedClassBranch), "keep_class_branch=True"),
        ({"negatives"}, not recipe.model.batch_statistics, "batch_statistics=False"),
        ({"whiten"}, isinstance(recipe.optimizer, MuonConfig), 'optimizer="muon"'),
    ):
        for name, value in user_values.items():
            if name in names and value and not is_met:
                raise InputError(f"{name}={value!r} has no effect without {requirement}; set that, or remove {name}")
    return recipe


def _build_paper_recipe(settings: Settings, overrides: RecipeOverrides, task: Task) -> Recipe:
    """Return the defaults of Ultralytics 8.1.0, with the paper's number of epochs."""
    image_count, batch, imgsz = len(task.support), overrides.batch or 16, overrides.imgsz or 640
    shot_count, steps_per_epoch = settings.shot_count, math.ceil(image_count / batch)
    default_epochs = 100 if shot_count is None else 10 if shot_count == 1 else 30 if shot_count < 10 else 200
    steps = overrides.steps or round((overrides.epochs or default_epochs) * steps_per_epoch)
    epochs = steps / steps_per_epoch
    is_long = math.ceil(image_count / max(batch, 64)) * epochs > 10_000
    return Recipe(
        schedule=Schedule(
            steps=steps,
            epochs=epochs,
            batch=batch,
            validations=math.ceil(epochs),
            warmup_steps=max(3 * steps_per_epoch, 100),
        ),
        preprocess=PreprocessConfig(imgsz),
        augmentation=MosaicAugmentation(crop_size=imgsz, mosaic_until=(epochs - 10) / epochs if epochs >= 10 else 1.0),
        class_branch=NewClassBranch(),
        model=ModelConfig(),
        loss=LossConfig(),
        optimizer=StandardOptimizerConfig(
            optimizer="sgd" if is_long else "adamw",
            lr=0.01 if is_long else round(0.01 / (4 + len(task.classes)), 6),
            momentum=0.937 if is_long else 0.9,
            weight_decay=0.0005 * batch * max(round(64 / batch), 1) / 64,
        ),
    )


def _build_lean_recipe(settings: Settings, overrides: RecipeOverrides, task: Task, from_scratch: bool) -> Recipe:
    box_sizes, strategy = _collect_box_sizes(task, overrides.max_aspect), settings.resolve_strategy(from_scratch)
    imgsz = overrides.imgsz or _select_imgsz(task, box_sizes, min_px=128 if from_scratch else 192)
    large_box_px = imgsz * np.percentile(box_sizes.max(1), 85)
    crop_size = overrides.crop_size or min(imgsz, _round_to_stride(large_box_px, _MIN_CROP_PX, 640))
    object_fraction = np.median(np.sqrt(box_sizes.prod(1))) * imgsz / crop_size  # of a crop's side
    schedule = _build_lean_schedule(settings, overrides, task, imgsz, from_scratch)
    lr_scale = min(LR_REFERENCE_STEPS / schedule.steps, 1) ** _LR_DECAY_EXPONENT
    batch_statistics = from_scratch if overrides.batch_statistics is None else overrides.batch_statistics

    augmentation = CropAugmentation(
        crop_size=crop_size,
        mosaic=round(float(np.clip(1.35 - 2.5 * object_fraction, 0.2, 1)), 2),  # a large object needs an entire crop
        zoom=(0.8, 1.45),
        stretch=0.1,
        shift=0.05,
        flips=Flips.AUTO,
        weak_augmentation_from=0.7,
        hsv=(0, 0, 0),
        min_visible=0.4,
        drop_degenerate_boxes=False,
    )
    model = ModelConfig(
        train_box_branch=strategy != Strategy.HEAD,  # a trainable neck can adapt to the pretrained box branch
        level_count=1 + int(np.searchsorted(_MAX_OBJECT_PX_BY_LEVEL, imgsz * box_sizes.max())),
        stages_until=(0.4, 0.4, 1.0, 1.0, 1.0),
        batch_statistics=batch_statistics,
    )
    optimizer = MuonConfig(
        lr=round(_MUON_LR * lr_scale, 5) * (2 if strategy == Strategy.DET else 1),  # the head alone must adapt more
        vector_lr=round(_VECTOR_LR * lr_scale**0.5, 5),
        module_lr=(0.4, 1.0, 0.5),
        whiten=True,
        momentum=0.7,
        weight_decay=0.0,
        ema=False,
    )
    if from_scratch:  # whitening and flip selection need pretrained features
        augmentation = replace(augmentation, flips=Flips.HORIZONTAL, weak_augmentation_from=1.0)
        model = ModelConfig(batch_statistics=batch_statistics)
        optimizer = replace(optimizer, lr=0.04, module_lr=(1.0, 1.0, 1.0), whiten=False, momentum=0.85)
    return Recipe(
        schedule=schedule,
        preprocess=PreprocessConfig(imgsz, DEFAULT_MAX_ASPECT),
        augmentation=augmentation,
        class_branch=PretrainedClassBranch(objectness_start=True),
        model=model,
        loss=LossConfig(
            negatives=None if batch_statistics else 64, min_side_px=16, loss_gains=(7.5, 0.35, 1.5), softmax_gain=1.0
        ),
        optimizer=optimizer,
    )


def _build_lean_schedule(
    settings: Settings, overrides: RecipeOverrides, task: Task, imgsz: int, from_scratch: bool
) -> Schedule:
    image_count, class_count = len(task.support), len(task.classes)
    batch = overrides.batch or (16 if from_scratch else 4)
    steps_per_epoch = math.ceil(image_count / batch)
    many_shot_factor = np.clip((image_count / class_count / _FEW_SHOTS) ** 0.75, 1, _MAX_MANY_SHOT_FACTOR)
    effective_images = max(image_count, _MIN_EFFECTIVE_SHOTS * class_count) * max(imgsz / _IMGSZ_PER_CROP_PX, 1)
    steps = round(_STEPS_PER_SQRT_IMAGE * math.sqrt(effective_images) * many_shot_factor)
    if settings.shot_count is None:
        steps = max(steps, steps_per_epoch * (_EPOCHS_FROM_SCRATCH if from_scratch else 1))
    steps = overrides.steps or round((overrides.epochs or 0) * steps_per_epoch) or steps
    return Schedule(
        steps=steps,
        epochs=steps / steps_per_epoch,
        batch=batch,
        nominal_batch=batch,
        whole_epochs=False,
        validations=min(math.ceil(steps / steps_per_epoch), 4),
        patience=None,
        warmup_steps=min(max(4, steps // 25), max(steps // 3, 1)),
        warmup_from_zero=False,
        final_lr_factor=0.0,
        decay_per_epoch=False,
        lr_decay_exponent=0.0 if overrides.lr else _LR_DECAY_EXPONENT,
        short_schedule_steps=0 if from_scratch or overrides.stages_until else _SHORT_SCHEDULE_STEPS,
    )


def _select_imgsz(task: Task, box_sizes: np.ndarray, min_px: int) -> int:
    """Smaller objects get a higher resolution. That costs little, because training uses crops of a fixed size."""
    target_px = _IMGSZ_FACTOR_PX * np.percentile(np.sqrt(box_sizes.prod(1)), 25) ** _IMGSZ_EXPONENT
    sides_px = [get_reference_side_px(sample.size_wh or (640, 640), DEFAULT_MAX_ASPECT) for sample in task.support]
    native_px = np.median(sides_px)
    target_px = max(target_px, min(_NATIVE_DETAIL_FACTOR * target_px, native_px))
    return _round_to_stride(min(target_px, 2 * native_px), min_px, 2048)


def _collect_box_sizes(task: Task, max_aspect: float | None) -> np.ndarray:
    """Return the (N, 2) width and height of the support objects, as fractions of `imgsz`."""
    sizes = []
    for sample in task.support:
        width, height = sample.size_wh or (1, 1)
        side_px = get_reference_side_px((width, height), max_aspect)
        sizes += [
            ((box.right - box.left) * width / side_px, (box.bottom - box.top) * height / side_px)
            for box in sample.objects
        ]
    return np.array(sizes)


def _round_to_stride(size_px: float, min_px: int, max_px: int) -> int:
    return min(max(round(size_px / 32) * 32, min_px), max_px)
