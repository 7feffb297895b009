"""Selecting flip augmentation from the backbone features of support objects under the eight dihedral transforms."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import nn

from fsod.data.similarity import apply_dihedral
from fsod.enums import FlipRule, Flips
from fsod.inference.backends.pytorch import make_inference_copy
from fsod.media.image import resize_image
from fsod.structures.boxes import Box
from fsod.structures.dataset import Sample
from fsod.structures.task import Task
from fsod.utils.device import DeviceConfig
from yolov8_lite import Detector

_CROP_PX, _CONTEXT_FACTOR = 48, 1.2
_TARGET_OBJECT_COUNT, _MIN_OBJECTS_PER_CLASS, _MAX_CLASSES = 64, 3, 100
# Fitted on the 13 benchmark datasets, and on synthetic arrows, b and d, and 6 and 9.
_MIN_SYMMETRY_RATIO, _RATIO_PER_DOUBLING = 1.5, 0.08  # the second corrects for testing many class pairs
# Randomly rotated objects give 0.25 to 0.6, and upright ones 0.6 to 1. Rotating upright objects is the worse error.
_MAX_ALIGNED_FRACTION = 0.66
_MIN_PAIR_COUNT = 20
_HORIZONTAL_FLIP, _OTHER_TRANSFORMS = 1, (3, 2, 4, 5, 6, 7)
_INVERSE_TRANSFORMS = (0, 1, 2, 3, 4, 6, 5, 7)


class FlipPolicy(NamedTuple):
    """The flips to use, the rule that selected them, and its evidence as a sentence."""

    flips: Flips
    rule: FlipRule = FlipRule.CONFIGURED
    reason: str = "set by the recipe"

    def without_rotations(self) -> FlipPolicy:
        """Return the policy for a short schedule."""
        if self.flips != Flips.ALL:
            return self
        reason = f"the budget allows too few steps for rotations, although {self.reason}"
        return FlipPolicy(Flips.HORIZONTAL, FlipRule.SHORT_SCHEDULE, reason)


def select_flip_policy(
    task: Task, get_pixels: Callable[[int], np.ndarray], detector: Detector, config: DeviceConfig
) -> FlipPolicy:
    """Return the policy for `--flips auto`. `get_pixels` returns a support image by its index."""
    too_few_objects = FlipPolicy(Flips.HORIZONTAL, FlipRule.TOO_FEW_OBJECTS, "too few objects to estimate orientation")
    if len(objects := _select_objects(task.support)) < 2:
        return too_few_objects
    crops = np.stack([_crop_object(get_pixels(index), box) for index, box in objects])
    similarities = _compute_similarities(crops, detector, config)
    labels, images = np.array([box.label for _, box in objects]), np.array([index for index, _ in objects])

    for transform in (_HORIZONTAL_FLIP, *_OTHER_TRANSFORMS):
        if symmetric_pair := _find_symmetric_classes(similarities, labels, transform):
            first, second = (repr(task.classes[label]) for label in symmetric_pair)
            if transform == _HORIZONTAL_FLIP:
                return FlipPolicy(Flips.NONE, FlipRule.MIRRORED_CLASSES, f"{first} is the mirror image of {second}")
            reason = f"{first} is a rotation or vertical flip of {second}"
            return FlipPolicy(Flips.HORIZONTAL, FlipRule.ROTATED_CLASSES, reason)

    pair_mask = images[:, None] != images if len(set(images)) > 1 else ~np.eye(len(images), dtype=bool)
    if (same_class_mask := pair_mask & (labels[:, None] == labels)).sum() >= _MIN_PAIR_COUNT:
        pair_mask = same_class_mask
    if pair_mask.sum() < _MIN_PAIR_COUNT:
        return too_few_objects
    aligned_fraction = _compute_aligned_fraction(similarities[:, pair_mask])
    evidence = f"{aligned_fraction:.0%} of object pairs match best without rotation, and random angles give 25%"
    if aligned_fraction + pair_mask.sum() ** -0.5 > _MAX_ALIGNED_FRACTION:
        reason = f"the objects have a consistent orientation: {evidence}"
        return FlipPolicy(Flips.HORIZONTAL, FlipRule.CONSISTENT_ORIENTATION, reason)
    return FlipPolicy(Flips.ALL, FlipRule.VARIED_ORIENTATION, f"the objects have varied orientations: {evidence}")


def _select_objects(support: list[Sample]) -> list[tuple[int, Box]]:
    """Return image indices and boxes, balanced over classes and images. Large boxes are rarely truncated."""
    by_label = defaultdict(list)
    for index, sample in enumerate(support):
        for rank, box in enumerate(sorted(sample.objects, key=lambda box: -box.area)):
            by_label[box.label].append((rank, index, box))
    count_per_class = max(_TARGET_OBJECT_COUNT // max(len(by_label), 1), _MIN_OBJECTS_PER_CLASS)
    selected_labels = sorted(by_label)[:_MAX_CLASSES]
    return [(index, box) for label in selected_labels for _, index, box in sorted(by_label[label])[:count_per_class]]


def _crop_object(pixels: np.ndarray, box: Box) -> np.ndarray:
    height, width = pixels.shape[:2]
    left, top, right, bottom = np.multiply(box.corners, (width, height, width, height))
    side_px = max(round(_CONTEXT_FACTOR * max(right - left, bottom - top)), 8)
    square = cv2.getRectSubPix(pixels, (side_px, side_px), ((left + right - 1) / 2, (top + bottom - 1) / 2))
    return resize_image(square, _CROP_PX, _CROP_PX)


@torch.no_grad()
def _compute_similarities(crops: np.ndarray, detector: Detector, config: DeviceConfig) -> np.ndarray:
    """Return (8, N, N) cosine similarities between each transformed crop and each original crop."""
    backbone = detector.backbone
    stages = make_inference_copy(nn.Sequential(backbone.p1, backbone.p2, backbone.p3), config)
    inputs = (config.to_input_tensor(apply_dihedral(crops, transform).copy()) for transform in range(8))
    features = torch.stack([stages(images)[:, :, 1:-1, 1:-1].flatten(1).float() for images in inputs])
    features = nn.functional.normalize(features - features.mean((0, 1)), dim=2)
    return (features @ features[0].T).cpu().numpy()


def _find_symmetric_classes(similarities: np.ndarray, labels: np.ndarray, transform: int) -> tuple[int, int] | None:
    """Return two classes that `transform` maps onto each other, or None."""

    def compute_distance(applied_transform: int, source: int, target: int) -> float:
        return 1 - float(similarities[applied_transform][np.ix_(labels == source, labels == target)].max(1).mean())

    inverse, pairs = _INVERSE_TRANSFORMS[transform], list(itertools.combinations(np.unique(labels).tolist(), 2))
    min_ratio = _MIN_SYMMETRY_RATIO + _RATIO_PER_DOUBLING * np.log2(len(pairs) or 1)
    for first, second in pairs:
        transformed_distance = compute_distance(transform, first, second) + compute_distance(inverse, second, first)
        original_distance = compute_distance(0, first, second) + compute_distance(0, second, first)
        self_distance = compute_distance(transform, first, first) + compute_distance(inverse, second, second)
        if min(original_distance, self_distance) > min_ratio * (transformed_distance + 2e-3):
            return first, second
    return None


def _compute_aligned_fraction(similarities: np.ndarray) -> float:
    """Return the fraction of (8, pairs) that match best unrotated, weighted by their sensitivity to rotation."""
    by_rotation = similarities.reshape(4, 2, -1).max(1)  # a horizontal flip is allowed
    weights = by_rotation.max(0) - by_rotation.mean(0)
    return float(weights[by_rotation.argmax(0) == 0].sum() / (weights.sum() + 1e-9))
