"""Initializing the detector of a run, and freezing modules by strategy. Frozen modules run as parameter-free copies."""

import copy
from typing import cast

import torch
from torch import nn

from fsod.config.recipe import ModelConfig, PretrainedClassBranch, Recipe
from fsod.enums import Strategy
from fsod.inference.backends.pytorch import make_inference_copy
from fsod.utils.device import DeviceConfig
from yolov8_lite import MODULE_NAMES, Detector, TransferReport, replace_classes
from yolov8_lite.fusion import make_frozen_copy, make_fused_copy
from yolov8_lite.model import MODULES_BY_LEVEL
from yolov8_lite.winograd import enable_winograd

TRAINED_MODULES = {Strategy.DET: MODULE_NAMES[2:], Strategy.HEAD: MODULE_NAMES[1:], Strategy.FULL: MODULE_NAMES}
_NEW_CLASS_LOGIT_OFFSET = 2.0  # a novel class is far more frequent in its dataset than the average base class


def initialize_detector(
    base: Detector | None, classes: list[str], recipe: Recipe, seed: int
) -> tuple[Detector, TransferReport]:
    """Return a copy of `base` with outputs for `classes`, or a randomly initialized detector if `base` is None."""
    if base is None:
        detector = Detector(classes, seed=seed).eval()
        report = TransferReport([], list(detector.state_dict()), [])
    else:
        detector, report = replace_classes(base, classes, recipe.class_branch.keep_class_branch, seed)
        if isinstance(recipe.class_branch, PretrainedClassBranch) and recipe.class_branch.objectness_start:
            new_rows = [row for row, name in enumerate(classes) if name not in report.reused_classes]
            _copy_mean_classifier(base, detector, new_rows)
    detector.image_size_px = recipe.preprocess.imgsz
    detector.set_active_levels(recipe.model.level_count)
    return detector, report


def build_frozen_prefix(detector: Detector, strategy: Strategy, config: DeviceConfig) -> nn.Module:
    """Return an inference copy of the leading modules that `strategy` does not train. It is empty for `full`."""
    return make_inference_copy(detector.get_sequential(_list_frozen_prefix(strategy)), config)


def build_trainable_model(
    detector: Detector, strategy: Strategy, model_config: ModelConfig, config: DeviceConfig
) -> nn.Sequential:
    """Return a working copy of the modules that `strategy` trains."""
    modules = detector.get_sequential(TRAINED_MODULES[strategy])
    model = copy.deepcopy(modules).train() if model_config.batch_statistics else make_fused_copy(modules)
    for name in list_frozen_modules(strategy, model_config):
        if name.partition(".")[0] in TRAINED_MODULES[strategy]:
            model.set_submodule(name, make_frozen_copy(detector.get_submodule(name), config.dtype))
    return cast(nn.Sequential, enable_winograd(model.to(memory_format=torch.channels_last)))  # type: ignore[call-overload]


def freeze_finished_stages(model: nn.Module, stages_until: tuple[float, ...], progress: float) -> None:
    """Stop the gradients of each backbone stage after its `stages_until`. Early stages are the most expensive."""
    if hasattr(model, "backbone"):
        for stage, until in zip(model.get_submodule("backbone").children(), stages_until, strict=True):
            stage.requires_grad_(progress <= until)


def list_frozen_modules(strategy: Strategy, model_config: ModelConfig) -> list[str]:
    """Return the names of all submodules that training leaves bit-identical."""
    names = _list_frozen_prefix(strategy)
    disabled_levels = [level for level in MODULES_BY_LEVEL if level >= model_config.level_count]
    names += [name for level in disabled_levels for name in MODULES_BY_LEVEL[level]]
    return names if model_config.train_box_branch else [*names, "detect.box"]


def count_trainable_parameters(detector: Detector, strategy: Strategy, model_config: ModelConfig) -> int:
    """Return the number of parameters that training may change."""
    prefixes = tuple(f"{name}." for name in list_frozen_modules(strategy, model_config))
    enabled = (parameter for name, parameter in detector.named_parameters() if not name.startswith(prefixes))
    return sum(parameter.numel() for parameter in enabled if parameter.requires_grad)


def _list_frozen_prefix(strategy: Strategy) -> list[str]:
    return [name for name in MODULE_NAMES if name not in TRAINED_MODULES[strategy]]


@torch.no_grad()
def _copy_mean_classifier(base: Detector, detector: Detector, rows: list[int]) -> None:
    """The mean of the base classifiers is a class-agnostic objectness score."""
    for source, target in zip(base.detect.cls, detector.detect.cls, strict=True):
        target.get_parameter("output.weight")[rows] = source.get_parameter("output.weight").mean(0)
        mean_bias = source.get_parameter("output.bias").mean(0)
        target.get_parameter("output.bias")[rows] = mean_bias + _NEW_CLASS_LOGIT_OFFSET
