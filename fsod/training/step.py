"""The forward and backward pass of one batch, data-parallel over threads.

PyTorch's intra-op threads synchronize after every layer and spin while they wait, so one busy core stalls all of them.
Here each thread takes a micro-batch through the entire network, and they synchronize twice per step.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from fsod.config.recipe import LossConfig, Recipe
from fsod.training.augmentation import Batch
from fsod.utils.device import DeviceConfig, set_intra_op_threads
from yolov8_lite import Loss, Outputs, Targets, compute_loss, compute_sampled_loss
from yolov8_lite.model import DetectionHead

_CHUNK_PIXELS_PER_THREAD = 640 * 640  # the activations of this many pixels fit in the CPU cache


class WorkerPool(NamedTuple):
    """Threads for data parallelism. With one micro-batch, work runs in the calling thread with intra-op threads."""

    executor: ThreadPoolExecutor
    micro_batch_count: int

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `function(item)` for each item, in order."""
        return list(self.executor.map(function, items) if self.micro_batch_count > 1 else map(function, items))


@contextmanager
def create_worker_pool(recipe: Recipe, config: DeviceConfig) -> Iterator[WorkerPool]:
    """Yield a pool with the most workers that divide the batch evenly. Batch statistics need an undivided batch."""
    is_divisible = not recipe.model.batch_statistics and config.device.type == "cpu"
    divisors = (divisor for divisor in range(1, config.threads + 1) if recipe.schedule.batch % divisor == 0)
    count = max(divisors) if is_divisible else 1
    worker_count = config.threads if count == 1 else count
    executor = ThreadPoolExecutor(worker_count, initializer=set_intra_op_threads, initargs=(config.threads // count,))
    with (config if count == 1 else replace(config, threads=1)).use_threads(), executor:
        yield WorkerPool(executor, count)


@dataclass(frozen=True)
class TrainingStep:
    """Runs `frozen_prefix` and then `model`, whose last module is the detection head."""

    frozen_prefix: nn.Module
    model: nn.Sequential
    loss_config: LossConfig
    config: DeviceConfig

    def forward(self, pixels: np.ndarray) -> Outputs:
        """Return the outputs for (N, H, W, 3) uint8 images."""
        features = self._run_frozen_prefix(pixels)
        with self._enable_autocast():
            return self.model(features)

    def accumulate_gradients(self, batch: Batch, seed: tuple[int, int], workers: WorkerPool) -> float:
        """Add the batch's gradients to the parameters, in a deterministic order, and return its loss."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        batch_size = len(batch.pixels)

        @torch.enable_grad()
        def run_micro_batch(indices: np.ndarray) -> tuple[float, float, tuple[Tensor | None, ...]]:
            generator_seed = int(np.random.SeedSequence([*seed, indices[0]]).generate_state(1)[0])
            generator = torch.Generator().manual_seed(generator_seed)
            terms = self._compute_loss(batch, indices[0], indices[-1] + 1, generator)
            loss = terms.sum_weighted(*self.loss_config.loss_gains)
            local_gradients = torch.autograd.grad(loss * batch_size, parameters, allow_unused=True)
            return loss.item(), terms.target_score_sum.item(), local_gradients

        micro_batches = np.array_split(np.arange(batch_size), min(workers.micro_batch_count, batch_size))
        losses, score_sums, gradients = zip(*workers.map_items(run_micro_batch, micro_batches), strict=True)
        # Each micro-batch is normalized by its own target scores, so rescale it to those of the batch.
        weights = [max(score_sum, 1) / max(sum(score_sums), 1) for score_sum in score_sums]
        for weight, micro_batch_gradients in zip(weights, gradients, strict=True):
            for parameter, gradient in zip(parameters, micro_batch_gradients, strict=True):
                if gradient is not None:
                    _add_gradient(parameter, gradient, weight)
        return float(np.dot(weights, losses))

    def _compute_loss(self, batch: Batch, start: int, end: int, generator: torch.Generator) -> Loss:
        options, pixels = self.loss_config, batch.pixels[start:end]
        targets = self._to_targets(batch.objects, start, end)
        ignore_regions = self._to_targets(batch.ignore_regions, start, end)
        loss_arguments = targets, options.min_side_px, ignore_regions, options.softmax_gain
        if options.negatives is None:
            return compute_loss(self.forward(pixels), *loss_arguments)
        *body, head = self.model
        features = self._run_frozen_prefix(pixels)
        with self._enable_autocast():
            for module in body:
                features = module(features)
            with torch.no_grad():
                outputs = head(features)
        head_inputs = cast(DetectionHead, head), cast(list[Tensor], features)
        return compute_sampled_loss(*head_inputs, outputs, *loss_arguments, options.negatives, generator)

    def _to_targets(self, table: np.ndarray, start: int, end: int) -> Targets:
        rows = torch.from_numpy(table[(start <= table[:, 0]) & (table[:, 0] < end)]).float().to(self.config.device)
        return Targets(rows[:, 0].long() - start, rows[:, 1].long(), rows[:, 2:])

    def _run_frozen_prefix(self, pixels: np.ndarray) -> Tensor | list[Tensor]:
        """Frozen modules treat images independently, so they run on chunks that fit in the cache."""
        chunk_size = max(_CHUNK_PIXELS_PER_THREAD * torch.get_num_threads() // pixels[0, ..., 0].size, 1)
        if chunk_size >= len(pixels) or not any(self.frozen_prefix.children()) or self.config.device.type != "cpu":
            return self.frozen_prefix(self.config.to_input_tensor(pixels))
        pixel_chunks = (pixels[start : start + chunk_size] for start in range(0, len(pixels), chunk_size))
        chunks = [self.frozen_prefix(self.config.to_input_tensor(chunk)) for chunk in pixel_chunks]
        return [torch.cat(level) for level in zip(*chunks, strict=True)]

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.config.device.type, torch.bfloat16, self.config.dtype == torch.bfloat16)


def _add_gradient(parameter: Tensor, gradient: Tensor, weight: float) -> None:
    if parameter.grad is not None:
        parameter.grad.add_(gradient, alpha=weight)
    elif weight == 1 and gradient.stride() == parameter.stride():
        parameter.grad = gradient
    else:  # the fused optimizers need the parameter's memory layout
        parameter.grad = torch.mul(gradient, weight, out=torch.empty_like(parameter))
