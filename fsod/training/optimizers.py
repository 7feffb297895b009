"""The optimizer of a recipe: per-tensor update rules and learning rates, gradient clipping, and the weight EMA."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fsod.config.recipe import MuonConfig, OptimizerConfig, Recipe
from fsod.training.schedule import compute_lr_factor, compute_warmup_factor
from fsod.training.step import WorkerPool
from fsod.training.update_rules import AdamW, Muon, NesterovSgd

_INITIAL_SGD_MOMENTUM = 0.8

type _UpdateRule = Muon | AdamW | NesterovSgd


class Optimizer:
    """Updates the trainable parameters of `model`. `evaluation_model` is their EMA, or `model` itself without one."""

    def __init__(self, model: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self._model, self._config, self._schedule = model, recipe.optimizer, recipe.schedule
        self._rules: dict[Tensor, tuple[_UpdateRule, float]] = {
            parameter: _create_update_rule(name, parameter, recipe.optimizer, dtype)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.evaluation_model = copy.deepcopy(model) if recipe.optimizer.ema else model
        self.needs_whitening = isinstance(recipe.optimizer, MuonConfig) and recipe.optimizer.whiten
        self.step_count, self.peak_lr = 0, 0.0

    @contextmanager
    def fit_whitening(self) -> Iterator[None]:
        """Fit Muon's whitening matrices to the layer inputs of the forward pass that runs inside the block."""
        with ExitStack() as hooks:
            for layer in self._model.modules():
                if (
                    isinstance(layer, nn.Conv2d)
                    and layer.weight in self._rules
                    and isinstance(rule := self._rules[layer.weight][0], Muon)
                ):
                    hook = partial(_fit_whitening, rule)
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
            yield
        self.needs_whitening = False

    def get_accumulation_steps(self, step: int) -> int:
        """Return the batches per update, which rise to `nominal_batch / batch` during the warm-up."""
        final_count = max(self._schedule.nominal_batch / self._schedule.batch, 1)
        return round(1 + (final_count - 1) * min(step / self._schedule.warmup_steps, 1))

    def step(self, step: int, progress: float, workers: WorkerPool) -> None:
        """Clip the accumulated gradients, apply them and clear them."""
        config = self._config
        lr_factor = compute_lr_factor(self._schedule, step, progress)
        warmup_factor = compute_warmup_factor(self._schedule, step, progress)
        nn.utils.clip_grad_norm_(list(self._rules), config.max_gradient_norm, foreach=True)

        def update_parameters(parameters: list[Tensor]) -> None:
            for parameter in parameters:
                rule, peak_lr = self._rules[parameter]
                if isinstance(rule, NesterovSgd):
                    rule.momentum = _INITIAL_SGD_MOMENTUM + (config.momentum - _INITIAL_SGD_MOMENTUM) * warmup_factor
                if parameter.grad is not None:
                    rule.step(parameter.grad, peak_lr * lr_factor)

        by_size, shard_count = sorted(self._rules, key=Tensor.numel, reverse=True), workers.micro_batch_count
        workers.map_items(update_parameters, [by_size[shard::shard_count] for shard in range(shard_count)])
        self._model.zero_grad()
        self.step_count, self.peak_lr = self.step_count + 1, max(self.peak_lr, config.lr * lr_factor)
        if config.ema:
            self._update_ema()

    def _update_ema(self) -> None:
        decay = 0.9999 * (1 - math.exp(-self.step_count / 2000))  # the ramp of Ultralytics 8.1.0
        for average, current in zip(
            self.evaluation_model.state_dict().values(), self._model.state_dict().values(), strict=True
        ):
            if average.is_floating_point():
                average.lerp_(current, 1 - decay)
            else:
                average.copy_(current)


def _fit_whitening(rule: Muon, _: nn.Module, inputs: tuple[Tensor]) -> None:
    rule.fit_whitening(*inputs)


def _create_update_rule(
    name: str, parameter: Tensor, config: OptimizerConfig, dtype: torch.dtype
) -> tuple[_UpdateRule, float]:
    """Return the parameter's update rule and peak learning rate."""
    is_muon = isinstance(config, MuonConfig)
    # Muon would mix the rows of a class output layer, which are independent classifiers.
    is_matrix = parameter.ndim == 4 and not (is_muon and name.startswith("detect.cls.") and ".output." in name)
    module_factor = config.module_lr[0 if name.startswith("backbone.") else 2 if name.startswith("detect.box.") else 1]
    lr = config.lr * module_factor if is_matrix else config.vector_lr or config.lr
    weight_decay = config.weight_decay if is_matrix else 0.0
    if config.optimizer == "sgd":
        return NesterovSgd(parameter, config.momentum, weight_decay), lr
    if is_muon and is_matrix:
        return Muon(parameter, config.momentum, weight_decay, dtype), lr
    return AdamW(parameter, (config.momentum, 0.99 if is_muon else 0.999), weight_decay), lr
