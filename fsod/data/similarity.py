"""Nearest-neighbor search on grayscale thumbnails by normalized cross-correlation, under all flips and rotations."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from energy.host import count_usable_cores
from fsod.config.preprocess import PreprocessConfig
from fsod.errors import InputError
from fsod.media.image import get_exif_orientation, open_image, read_image
from fsod.structures.boxes import Box
from fsod.structures.dataset import Sample
from fsod.utils.threads import parallel_map

THUMBNAIL_PX = 48
_SEARCH_PX = 12
_LEAF_SIZE = 512  # the images of a leaf are compared exhaustively
_TREE_COUNT = 2
_IMAGES_PER_JOB = 32
_SAME_OBJECT_IOU, _JITTERED_OBJECT_IOU = 0.6, 0.3
_MAX_COMPARED_BOXES = 20
# The largest difference between thumbnails, in gray levels. Fitted on the 13 benchmark datasets and five clips.
_IDENTICAL_LEVELS, _NOISE_LEVELS = 2, 16
_MAX_CHANGED_FRACTION = 0.1  # of a box


class SimilarPairs(NamedTuple):
    """Pairs of similar thumbnails. Each array has one entry per pair."""

    query_indices: np.ndarray
    neighbor_indices: np.ndarray
    transforms: np.ndarray  # the dihedral transform that maps the neighbor to the query

    def select_rows(self, mask: np.ndarray) -> SimilarPairs:
        """Return the pairs that `mask` selects."""
        return SimilarPairs(*(column[mask] for column in self))


class ThumbnailCache:
    """Decodes each image once, at a reduced size."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or count_usable_cores()
        self._thumbnails: dict[str, np.ndarray] = {}

    def get_thumbnails(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return an (N, 48, 48) uint8 array."""
        new_paths = dict.fromkeys(sample.path for sample in samples if sample.path not in self._thumbnails)
        jobs = batched(new_paths, _IMAGES_PER_JOB, strict=False)
        for thumbnails in parallel_map(
            lambda paths: {path: _read_thumbnail(path) for path in paths}, jobs, self._threads
        ):
            self._thumbnails |= thumbnails
        stacked = np.array([self._thumbnails[sample.path] for sample in samples], np.uint8)
        return stacked.reshape(-1, THUMBNAIL_PX, THUMBNAIL_PX)


def find_similar_pairs(
    thumbnails: np.ndarray, min_correlation: float, max_neighbors: int, reference_start: int = 0
) -> SimilarPairs:
    """Return up to `max_neighbors` matches per thumbnail and leaf with a correlation above `min_correlation`.

    If `reference_start` is positive, search `thumbnails[reference_start:]` for matches of the thumbnails before it.
    """
    factor = THUMBNAIL_PX // _SEARCH_PX
    row_sums = thumbnails.reshape(-1, _SEARCH_PX, factor, THUMBNAIL_PX).sum(2, dtype=np.uint16)
    pooled = np.asarray(sum(row_sums[:, :, offset::factor].astype(np.float32) for offset in range(factor)))
    centered = pooled - pooled.mean((1, 2), keepdims=True)
    descriptors = centered / (centered.std((1, 2), keepdims=True) + 1e-3) / _SEARCH_PX  # unit norm

    tables = [np.empty((3, 0), int)]
    for leaf in _partition_into_leaves(descriptors):
        queries, references = (
            (leaf[leaf < reference_start], leaf[leaf >= reference_start]) if reference_start else (leaf, leaf)
        )
        if len(queries) and len(references):
            tables.append(_search_exhaustively(descriptors, queries, references, min_correlation, max_neighbors))
    pairs = SimilarPairs(*np.concatenate(tables, axis=1))
    pair_keys = pairs.query_indices * len(descriptors) + pairs.neighbor_indices
    return pairs.select_rows(np.unique(pair_keys, return_index=True)[1])


def compute_max_differences(thumbnails: np.ndarray, pairs: SimilarPairs) -> np.ndarray:
    """Return each pair's largest pixel difference, in gray levels, after matching their brightness and contrast."""
    differences = np.zeros(len(pairs.transforms), np.float32)
    for transform in np.unique(pairs.transforms):
        rows = np.flatnonzero(pairs.transforms == transform)
        for chunk in np.array_split(rows, len(rows) // 64 + 1):
            queries = thumbnails[pairs.query_indices[chunk]].reshape(len(chunk), -1).astype(np.float32)
            transformed = apply_dihedral(thumbnails[pairs.neighbor_indices[chunk]], transform)
            neighbors = transformed.reshape(len(chunk), -1).astype(np.float32)
            queries -= queries.mean(1, keepdims=True)
            neighbors -= neighbors.mean(1, keepdims=True)
            query_energies, neighbor_energies = (np.einsum("ij,ij->i", rows, rows) for rows in (queries, neighbors))
            gains = np.sqrt(query_energies / (neighbor_energies + 1e-6))
            differences[chunk] = np.abs(queries - neighbors * gains[:, None]).max(1)
    return differences


def are_near_identical(
    sample: Sample, neighbor: Sample, thumbnail: np.ndarray, neighbor_thumbnail: np.ndarray, transform: int
) -> bool:
    """Return whether most objects have the same class, position and appearance; without objects, the whole image."""
    first = thumbnail.astype(np.float32)
    second = apply_dihedral(neighbor_thumbnail[None], transform)[0].astype(np.float32, order="C")
    (first_mean, first_std), (second_mean, second_std) = (np.ravel(cv2.meanStdDev(gray)) for gray in (first, second))
    second = (second - float(second_mean)) * float(first_std / (second_std + 1e-6)) + float(first_mean)
    if cv2.norm(first, second, cv2.NORM_INF) < _IDENTICAL_LEVELS:
        return True
    # A camera vibrates, so a pixel differs only by its distance from the range of the other image's 3 x 3 neighborhood.
    is_changed = np.maximum(_compute_excess(first, second), _compute_excess(second, first)) > _NOISE_LEVELS
    if not (sample.boxes and neighbor.boxes):
        return sample.boxes == neighbor.boxes and not is_changed.any()
    neighbor_boxes = [box.apply_dihedral(transform) for box in neighbor.boxes]
    for box in (*sample.boxes, *neighbor_boxes):
        left, top, right, bottom = (min(int(edge * THUMBNAIL_PX), THUMBNAIL_PX - 1) for edge in box.corners)
        if is_changed[top : bottom + 1, left : right + 1].mean() > _MAX_CHANGED_FRACTION:
            return False
    compared = sample.boxes[:_MAX_COMPARED_BOXES]  # an object below a thumbnail's resolution shows only in its box
    return 2 * sum(_has_counterpart(box, neighbor_boxes, _JITTERED_OBJECT_IOU) for box in compared) > len(compared)


def have_same_objects(sample: Sample, neighbor: Sample, transform: int) -> bool:
    """Return whether both samples have the same classes at the same positions, after transforming `neighbor`."""
    if len(sample.boxes) != len(neighbor.boxes):
        return False
    if len(neighbor.boxes) > 50:  # comparing all pairs is slow, and equal counts this large are not a coincidence
        return True
    neighbor_boxes = [box.apply_dihedral(transform) for box in neighbor.boxes]
    return all(_has_counterpart(box, neighbor_boxes, _SAME_OBJECT_IOU) for box in sample.boxes)


def apply_dihedral(images: np.ndarray, transform: int) -> np.ndarray:
    """Return a view of (N, H, W, ...) images under the transform of `Box.apply_dihedral`, from 0 to 7."""
    if transform & 1:
        images = images[:, :, ::-1]
    if transform & 2:
        images = images[:, ::-1]
    return images.swapaxes(1, 2) if transform & 4 else images


def _has_counterpart(box: Box, candidates: list[Box], min_iou: float) -> bool:
    return any(box.label == candidate.label and box.compute_iou(candidate) > min_iou for candidate in candidates)


def _compute_excess(gray: np.ndarray, reference: np.ndarray) -> np.ndarray:
    kernel = np.ones((3, 3), np.uint8)
    return np.maximum(gray - cv2.dilate(reference, kernel), cv2.erode(reference, kernel) - gray)


def _read_thumbnail(path: str) -> np.ndarray:
    try:
        with open_image(path) as image:
            if image.format == "JPEG" and get_exif_orientation(image) == 1:  # decode only the luma channel
                draft = image.draft("L", (2 * THUMBNAIL_PX,) * 2)  # a smaller draft would blur by the image's size
                gray, region = image.convert("L"), draft[1] if draft else None
            else:
                gray = Image.fromarray(read_image(path, PreprocessConfig(4 * THUMBNAIL_PX))[0]).convert("L")
                region = None
            return np.asarray(gray.resize((THUMBNAIL_PX,) * 2, Image.Resampling.BILINEAR, region))
    except InputError:  # matches nothing; `verify_images` reports the error if the image is used
        return np.zeros((THUMBNAIL_PX,) * 2, np.uint8)


def _partition_into_leaves(descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the leaves of random-projection spill trees, which make the search O(n log n)."""
    if len(descriptors) <= _TREE_COUNT * _LEAF_SIZE:
        yield np.arange(len(descriptors))
        return
    # The symmetrized low frequencies of the amplitude spectrum are invariant to flips and rotations.
    spectra = np.abs(np.fft.fft2(descriptors))
    keys = (spectra + spectra[:, :, -np.arange(_SEARCH_PX)])[:, :5, :5]
    keys = (keys + keys.swapaxes(1, 2)).reshape(len(descriptors), -1)
    rng, nodes = np.random.default_rng(0), [np.arange(len(descriptors))] * _TREE_COUNT
    while nodes:
        node = nodes.pop()
        if len(node) <= _LEAF_SIZE:
            yield node
        else:
            pivots = keys[rng.choice(node, 2, replace=False)]
            ordered = node[np.argsort(keys[node] @ (pivots[0] - pivots[1]), kind="stable")]
            overlap = _LEAF_SIZE // 32  # keeps consecutive frames connected across the split
            nodes += [ordered[: len(node) // 2 + overlap], ordered[len(node) // 2 - overlap :]]


def _search_exhaustively(
    descriptors: np.ndarray, queries: np.ndarray, references: np.ndarray, min_correlation: float, max_neighbors: int
) -> np.ndarray:
    """Return the fields of `SimilarPairs` as a (3, pairs) array."""
    variants = (apply_dihedral(descriptors[references], transform) for transform in range(8))
    transformed = np.stack([variant.reshape(len(references), -1) for variant in variants])
    by_transform = descriptors[queries].reshape(len(queries), -1) @ transformed.swapaxes(1, 2)
    correlations = np.where(queries[:, None] == references, -1, by_transform.max(0))
    count = min(max_neighbors, len(references))
    rows = np.repeat(np.arange(len(queries)), count)
    columns = np.argpartition(-correlations, count - 1, axis=1)[:, :count].ravel()
    is_similar = correlations[rows, columns] > min_correlation
    rows, columns = rows[is_similar], columns[is_similar]
    return np.stack([queries[rows], references[columns], by_transform[:, rows, columns].argmax(0)])
