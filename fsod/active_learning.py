"""Selecting images to label, by greedy submodular maximization of the coverage of salient patches.

Each image is a set of patch embeddings. A sample of all patches is the target, and an image covers a target by its
similarity to it, with diminishing returns. Frequent kinds of object are therefore selected first, and then rare ones.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fsod.config.preprocess import PreprocessConfig
from fsod.inference.backends.pytorch import make_inference_copy
from fsod.media.image import read_image, resize_image
from fsod.structures.detections import Detections
from fsod.utils.device import DeviceConfig

_PATCHES_PER_IMAGE, _MAX_DETECTED_PATCHES = 24, 16
_INPUT_PX = 288
_EMBEDDING_SIZE = 64  # a random projection, so that 50,000 images take 150 MB
_TARGET_COUNT = 1000
_CHUNK_SIZE = 256
# These two were fitted for the number of boxes per class, on the training splits of the 13 benchmark datasets.
_KERNEL_WIDTH = 0.1  # in cosine distance
_MEAN_COVERAGE = 0.3  # of one target by one image
_UNDETECTED_TARGET_FRACTION = 0.25  # with a model, the fraction of targets that it has no detection for


class Patches(NamedTuple):
    """The P patches of one image."""

    embeddings: np.ndarray  # (P, 64), with unit norm
    saliences: np.ndarray  # (P,)
    labels: np.ndarray  # (P,) the detected class, or -1
    scores: np.ndarray  # (P,)


class PatchExtractor:
    """Embeds patches with a backbone. The features are standardized by their statistics on `sample_paths`."""

    def __init__(
        self,
        backbone: nn.Module,
        pixel_range: tuple[float, float] | None,
        sample_paths: list[str],
        config: DeviceConfig,
    ) -> None:
        self._backbone, self._config = make_inference_copy(backbone, config), config
        self._preprocess = PreprocessConfig(_INPUT_PX, pixel_range=pixel_range)
        feature_maps = config.map_images(self._compute_feature_map, sample_paths)
        features = torch.cat([feature_map.flatten(1) for feature_map in feature_maps], dim=1)
        self._mean, self._std = features.mean(1)[:, None, None], features.std(1)[:, None, None] + 0.01
        self._projection = torch.randn(len(features), _EMBEDDING_SIZE, generator=torch.Generator().manual_seed(0))

    def extract_patches(self, path: str, detections: Detections | None) -> Patches:
        """Return the patches at the top detections and at the local maxima of the distance from the median feature."""
        feature_map = (self._compute_feature_map(path) - self._mean) / self._std
        distances = (feature_map - feature_map.flatten(1).median(1).values[:, None, None]).square().mean(0)
        peaks = distances * (F.max_pool2d(distances[None], 3, 1, 1)[0] == distances)
        locations = peaks.flatten().topk(_PATCHES_PER_IMAGE).indices.numpy()
        saliences = peaks.flatten()[locations].numpy()
        labels, scores = np.full(_PATCHES_PER_IMAGE, -1), np.zeros(_PATCHES_PER_IMAGE, np.float32)
        if detections is not None and (count := min(len(detections), _MAX_DETECTED_PATCHES)):
            centers = (detections.boxes_xyxy[:count, :2] + detections.boxes_xyxy[:count, 2:]) / 2 / detections.size_wh
            columns, rows = (centers * len(peaks)).astype(int).clip(0, len(peaks) - 1).T
            locations[-count:] = rows * len(peaks) + columns
            labels[-count:], scores[-count:] = detections.labels[:count], detections.scores[:count]
        embeddings = F.normalize(feature_map.flatten(1).T[locations] @ self._projection, dim=1)
        return Patches(embeddings.half().numpy(), saliences, labels, scores)

    @torch.no_grad()
    def _compute_feature_map(self, path: str) -> torch.Tensor:
        """Return the concatenated P3 and P4 features as (C, 18, 18)."""
        pixels = resize_image(read_image(path, self._preprocess)[0], _INPUT_PX, _INPUT_PX)
        p3, p4, _ = self._backbone(self._config.to_input_tensor(pixels[None].copy()))
        return torch.cat([F.avg_pool2d(p3.float(), 2), p4.float()], dim=1)[0].cpu()


def select_images(
    images: Sequence[Patches], scene_ids: Sequence[int], labelled_indices: Collection[int], count: int, seed: int
) -> list[int]:
    """Return up to `count` indices by lazy greedy selection. A scene is repeated only after all others were used."""
    coverage = _compute_coverage(Patches(*map(np.stack, zip(*images, strict=True))), np.random.default_rng(seed))
    is_selected = np.isin(np.arange(len(images)), list(labelled_indices))
    covered, scene_indices = coverage[is_selected].sum(0), np.unique(scene_ids, return_inverse=True)[1]
    scene_counts = np.bincount(scene_indices, is_selected)
    gains, is_current = np.full(len(images), np.inf), np.zeros(len(images), bool)
    selected: list[int] = []
    while len(selected) < count and not is_selected.all():
        priorities = np.where(is_selected, np.inf, scene_counts[scene_indices])
        eligible = np.flatnonzero(priorities == priorities.min())
        # By submodularity a stale gain is an upper bound, so only the largest ones need to be recomputed.
        while not is_current[best := eligible[gains[eligible].argmax()]]:
            stale = eligible[~is_current[eligible]]
            chunk = stale[np.argsort(-gains[stale], kind="stable")[:_CHUNK_SIZE]]
            gains[chunk] = (1 / (1 + covered) - 1 / (1 + covered + coverage[chunk])).sum(1)
            is_current[chunk] = True
        selected.append(int(best))
        covered, is_selected[best], is_current[:] = covered + coverage[best], True, False
        scene_counts[scene_indices[best]] += 1
    return selected


def _compute_coverage(stacked: Patches, rng: np.random.Generator) -> np.ndarray:
    """Return the (images, targets) coverage matrix, from patches that are stacked over images."""
    embeddings, saliences, labels, scores = stacked
    is_detected = labels >= 0
    relative_saliences = np.minimum(saliences / (np.quantile(saliences, 0.9) + 1e-9), 1)
    weights = np.where(is_detected, np.sqrt(scores), relative_saliences).astype(np.float32)
    probabilities = _normalize_sum(np.where(is_detected, 0, weights**2) + 1e-9)
    if is_detected.any():  # uncertainty sampling, balanced over classes as mAP is
        uncertainties = np.where(is_detected, scores * (1 - scores), 0) + 1e-9
        class_totals = np.bincount(labels[is_detected], uncertainties[is_detected])
        detected_probabilities = _normalize_sum(np.where(is_detected, uncertainties / (class_totals[labels] + 1e-9), 0))
        probabilities = (
            _UNDETECTED_TARGET_FRACTION * probabilities + (1 - _UNDETECTED_TARGET_FRACTION) * detected_probabilities
        )
    target_indices = rng.choice(probabilities.size, _TARGET_COUNT, p=_normalize_sum(probabilities).ravel())
    targets = embeddings.reshape(-1, _EMBEDDING_SIZE)[target_indices].astype(np.float32)

    coverage = np.empty((len(embeddings), _TARGET_COUNT), np.float32)
    for start in range(0, len(embeddings), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        similarities = np.exp((embeddings[chunk].astype(np.float32) @ targets.T - 1) / _KERNEL_WIDTH)
        coverage[chunk] = (weights[chunk, None] @ similarities)[:, 0]
    coverage *= _MEAN_COVERAGE / (coverage.mean(0) + 1e-12)
    return coverage


def _normalize_sum(values: np.ndarray) -> np.ndarray:
    return values / values.sum(dtype=float)
