"""Detection of exact duplicates, near-duplicates and Roboflow's augmented copies."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from fsod.config.preprocess import PreprocessConfig
from fsod.data.similarity import ThumbnailCache, compute_max_differences, find_similar_pairs, have_same_objects
from fsod.errors import InputError
from fsod.media.image import read_image
from fsod.structures.dataset import Sample
from fsod.utils.files import compute_file_sha256

MAX_IMAGES_PER_SOURCE = 10  # Roboflow makes a few copies of an upload, so a more frequent name is a generic one
_ROBOFLOW_NAME = re.compile(r"(.*)\.rf\.[0-9a-zA-Z]+\.\w+")
# Fitted on images and their copies at 0.6 of the size or JPEG quality 40, from the 13 benchmark datasets.
_MIN_CORRELATION = 0.9
_MAX_DIFFERENCE_LEVELS = 12
_MIN_KEYPOINT_MATCHES = 12
_MIN_REGISTERED_CORRELATION = 0.9
_REGISTRATION_SIZE = PreprocessConfig(256)


class DuplicateKind(StrEnum):
    """How an image relates to its duplicate. The values complete "A is ... B"."""

    SAME_FILE = "the same file as"
    IDENTICAL = "byte-identical to"
    NEAR_DUPLICATE = "a near-duplicate of"
    AUGMENTED = "an augmented copy of"


class Duplicate(NamedTuple):
    """The sample that another one duplicates."""

    sample: Sample
    kind: DuplicateKind

    def __str__(self) -> str:
        return f"{self.kind} {self.sample.name}"


type Duplicates = dict[Sample, list[Duplicate]]


class _Keypoints(NamedTuple):
    gray: np.ndarray
    points: np.ndarray
    descriptors: np.ndarray


def find_duplicates(
    samples: Sequence[Sample],
    references: Sequence[Sample] | None,
    thumbnail_cache: ThumbnailCache,
    register: bool = True,
) -> Duplicates:
    """Return the duplicates that `samples` have in `references` or, if that is None, among themselves.

    `register` also finds cropped and rotated Roboflow copies by image registration, which is much slower.
    """
    if not samples or (references is not None and not references):
        return {}
    all_samples = [*samples, *(references or [])]
    thumbnails, get_sha256 = thumbnail_cache.get_thumbnails(all_samples), cache(compute_file_sha256)
    reference_start = len(samples) if references else 0
    pairs = find_similar_pairs(thumbnails, _MIN_CORRELATION, max_neighbors=3, reference_start=reference_start)
    duplicates: defaultdict[Sample, list[Duplicate]] = defaultdict(list)
    for query_index, neighbor_index, transform, difference in zip(
        *pairs, compute_max_differences(thumbnails, pairs), strict=True
    ):
        sample, neighbor = all_samples[query_index], all_samples[neighbor_index]
        if sample.path == neighbor.path:
            duplicates[sample].append(Duplicate(neighbor, DuplicateKind.SAME_FILE))
        elif difference < 0.01 and get_sha256(sample.path) == get_sha256(neighbor.path):
            duplicates[sample].append(Duplicate(neighbor, DuplicateKind.IDENTICAL))
        # All thumbnails of a fixed camera may be similar, so the annotations must match as well.
        elif difference < _MAX_DIFFERENCE_LEVELS and sample.boxes and have_same_objects(sample, neighbor, transform):
            duplicates[sample].append(Duplicate(neighbor, DuplicateKind.NEAR_DUPLICATE))
    for sample, neighbor in _pair_by_source_name(samples, references) if register else ():
        if sample not in duplicates and _can_register(sample.path, neighbor.path):
            duplicates[sample].append(Duplicate(neighbor, DuplicateKind.AUGMENTED))
    return dict(duplicates)


def get_source_name(sample: Sample) -> str | None:
    """Return the name of the uploaded file, which Roboflow retains before `.rf.` in each copy, or None."""
    match = _ROBOFLOW_NAME.fullmatch(os.path.basename(sample.path))
    return match[1] if match else None


def _pair_by_source_name(
    samples: Sequence[Sample], references: Sequence[Sample] | None
) -> Iterator[tuple[Sample, Sample]]:
    by_source = defaultdict(list)
    for sample in samples if references is None else references:
        by_source[get_source_name(sample)].append(sample)
    for sample in samples:
        if (source := get_source_name(sample)) and len(by_source[source]) <= MAX_IMAGES_PER_SOURCE:
            yield from ((sample, neighbor) for neighbor in by_source[source] if neighbor is not sample)


def _can_register(fixed_path: str, moving_path: str) -> bool:
    """Return whether ORB keypoints and RANSAC give an affine transform under which the images match."""
    try:
        fixed_gray, moving_gray = _read_gray(fixed_path), _read_gray(moving_path)
    except InputError:
        return False
    fixed = _detect_keypoints(fixed_gray)
    for moving in map(_detect_keypoints, (moving_gray, cv2.flip(moving_gray, 1))):
        if min(len(fixed.points), len(moving.points)) < _MIN_KEYPOINT_MATCHES:
            continue
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(moving.descriptors, fixed.descriptors)
        matches = [match for match in matches if match.distance < 64]
        if len(matches) >= _MIN_KEYPOINT_MATCHES:
            source = moving.points[[match.queryIdx for match in matches]]
            target = fixed.points[[match.trainIdx for match in matches]]
            affine, _ = cv2.estimateAffine2D(source, target, ransacReprojThreshold=2)
            if (
                affine is not None
                and 0.2 < np.linalg.det(affine[:, :2]) < 5
                and _match_after_warp(fixed.gray, moving.gray, affine)
            ):
                return True
    return False


def _match_after_warp(fixed: np.ndarray, moving: np.ndarray, affine: np.ndarray) -> bool:
    """Correlate differences of Gaussians, because two photos of one location have the same low frequencies."""
    warped = cv2.warpAffine(moving, affine, (fixed.shape[1], fixed.shape[0]))
    overlap = cv2.erode(((warped > 3) & (fixed > 3)).astype(np.uint8), np.ones((13, 13), np.uint8)) > 0  # no padding
    if overlap.mean() < 0.2:
        return False
    first, second = (
        (cv2.GaussianBlur(gray, (0, 0), 1.5) - cv2.GaussianBlur(gray, (0, 0), 6))[overlap] for gray in (fixed, warped)
    )
    return float(first @ second) > _MIN_REGISTERED_CORRELATION * float(np.linalg.norm(first) * np.linalg.norm(second))


def _read_gray(path: str) -> np.ndarray:
    return cv2.cvtColor(read_image(path, _REGISTRATION_SIZE)[0], cv2.COLOR_RGB2GRAY)


def _detect_keypoints(gray: np.ndarray) -> _Keypoints:
    if min(gray.shape) < 32:
        return _Keypoints(gray, np.empty((0, 2)), np.empty(0))
    orb = cv2.ORB.create(400, nlevels=5, edgeThreshold=15, fastThreshold=7)
    keypoints, descriptors = orb.detectAndCompute(cv2.equalizeHist(gray), None)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    return _Keypoints(gray.astype(np.float32), points, descriptors)
