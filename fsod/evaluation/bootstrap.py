"""Confidence intervals of mAP by a cluster bootstrap, with scenes as clusters."""

import math
from collections.abc import Sequence

import numpy as np

from fsod.evaluation.coco_eval import MatchTable

_RESAMPLE_COUNT = 200
_MAX_CHUNK_ELEMENTS = 2**22
# Fitted on the validation splits of the 13 benchmark datasets, with 15 labelled images.
_SINGLE_SCENE_AP_STD = 18.0
_FOLD_BIAS_FRACTION, _FOLD_STD = 0.12, 2.0  # a fold's model has fewer images and steps than the final model
# Two-sided 95% quantiles of Student's t, by degrees of freedom.
_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447}
_T_QUANTILES |= {8: 2.306, 11: 2.201, 15: 2.131, 30: 2.042, 60: 2.0}


def get_t_quantile(sample_count: int) -> float:
    """Return a conservative two-sided 95% t quantile for the mean of two or more values."""
    return _T_QUANTILES[max(degrees for degrees in _T_QUANTILES if degrees < sample_count)]


def compute_map_interval(
    map_percent: float, matches: MatchTable, scene_ids: Sequence[int], is_cross_validated: bool
) -> tuple[float, float]:
    """Return the 95% confidence interval of mAP50-95, in percent. `scene_ids` has one entry per image."""
    if (scene_count := len(set(scene_ids))) < 2:
        return 0.0, 100.0
    # The bootstrap underestimates the variance of a class that occurs in only one or two scenes.
    object_scenes = np.asarray(scene_ids)[matches.object_image_indices]
    class_scene_counts = [
        len(set(object_scenes[matches.object_labels == label])) for label in np.unique(matches.object_labels)
    ]
    variance = sum(_SINGLE_SCENE_AP_STD**2 / count**2 for count in class_scene_counts) / len(class_scene_counts) ** 2
    variance += float(_resample_map(matches, scene_ids).var()) * scene_count / (scene_count - 1)
    center = map_percent
    if is_cross_validated:
        variance += _FOLD_STD**2
        center += _FOLD_BIAS_FRACTION * min(map_percent, 100 - map_percent)
    margin = get_t_quantile(scene_count) * math.sqrt(variance)
    return round(max(min(center - margin, map_percent), 0), 3), round(min(center + margin, 100), 3)


def compute_paired_margin(first: MatchTable, second: MatchTable, scene_ids: Sequence[int]) -> float:
    """Return the 95% margin of two models' mAP difference on the same images. It excludes the variance of training."""
    if (scene_count := len(set(scene_ids))) < 2:
        return 100.0
    differences = _resample_map(first, scene_ids) - _resample_map(second, scene_ids)
    return get_t_quantile(scene_count) * math.sqrt(float(differences.var()) * scene_count / (scene_count - 1))


def _resample_map(matches: MatchTable, scene_ids: Sequence[int]) -> np.ndarray:
    """Return the mAP of each resample. The seed is fixed, so equal `scene_ids` give paired resamples."""
    indices = {scene_id: index for index, scene_id in enumerate(dict.fromkeys(scene_ids))}
    scene_indices, count = np.array([indices[scene_id] for scene_id in scene_ids]), len(indices)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLE_COUNT).astype(np.float32)
    class_tables = map(matches.select_class, np.unique(matches.object_labels))
    aps = np.array([_resample_ap(table, scene_indices, weights) for table in class_tables])
    return np.nanmean(aps[:, ~np.isnan(aps).all(0)], axis=0)


def _resample_ap(matches: MatchTable, scene_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one class's interpolated AP for each row of (resamples, scenes) weights, or NaN if it has no object."""
    object_counts = weights @ np.bincount(scene_indices[matches.object_image_indices], minlength=weights.shape[1])
    order = np.argsort(-matches.scores, kind="stable")
    order = order[~matches.is_ignored[order, 0]]
    is_true_positive = matches.is_true_positive[order].T
    row_count = np.flatnonzero(is_true_positive.any(0)).max(initial=-1) + 1  # later detections do not affect the AP
    row_scenes = scene_indices[matches.image_indices[order[:row_count]]]

    areas = []
    for chunk in np.array_split(weights, row_count * len(weights) // _MAX_CHUNK_ELEMENTS + 1):
        row_weights = chunk[:, row_scenes]
        detection_counts, area = row_weights.cumsum(1), np.zeros(len(chunk))
        for rows in map(np.flatnonzero, is_true_positive):
            precision = row_weights[:, rows].cumsum(1) / np.maximum(detection_counts[:, rows], 1)
            area += (row_weights[:, rows] * np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]).sum(1)
        areas.append(area / len(is_true_positive))
    return 100 * np.concatenate(areas) / np.where(object_counts > 0, object_counts, np.nan)
