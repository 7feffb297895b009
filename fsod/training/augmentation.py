"""Training batches: mosaics or object-centered crops, with scaling, flips and HSV jitter."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from fsod.config.recipe import Augmentation, CropAugmentation, Recipe
from fsod.enums import Flips
from fsod.media.image import GRAY_LEVEL, read_image
from fsod.structures.dataset import Sample

IMAGE_CACHE_BYTES = 2**30
_MAX_WARP_SIDE_PX = 2**15 - 2  # OpenCV's limit
_WEAK_STRENGTH = 0.4  # of the log zoom and stretch, from `weak_augmentation_from`


class Batch(NamedTuple):
    """Augmented images. Each row of the two tables is an image index, a label, and xyxy corners in pixels."""

    pixels: np.ndarray  # (N, crop_size, crop_size, 3) uint8
    objects: np.ndarray  # (M, 6)
    ignore_regions: np.ndarray  # (R, 6): regions whose source image is not annotated for the class


class _Placement(NamedTuple):
    """The position of a support image in a training image. Only the part inside `window` is rendered."""

    sample_index: int
    window: tuple[int, int, int, int]
    size_wh: np.ndarray
    top_left: np.ndarray
    is_mirrored: bool


class BatchLoader:
    """Generates batches. Each training image has its own random generator, so the thread count has no effect."""

    def __init__(self, support: list[Sample], recipe: Recipe, seed: int, pool: Executor) -> None:
        self._support, self._seed, self._pool = support, seed, pool
        self._config, self._preprocess, imgsz = recipe.augmentation, recipe.preprocess, recipe.preprocess.imgsz
        object_rows = ([(box.label, *box.corners) for box in sample.objects] for sample in support)
        self._objects = [np.array(rows).reshape(-1, 5) for rows in object_rows]
        sizes_wh = [sample.size_wh or (1, 1) for sample in support]
        self._resized_wh = [
            np.divide(size, max(size)) * (recipe.preprocess.compute_scale(size) / (imgsz / max(size))) * imgsz
            for size in sizes_wh
        ]
        cumulative_bytes = np.cumsum([3 * size.prod() for size in self._resized_wh])
        cached_indices = range(int(np.searchsorted(cumulative_bytes, IMAGE_CACHE_BYTES)))
        self._cache = list(pool.map(self._decode_image, cached_indices))
        self._indices, self._image_counter = self._iterate_shuffled_epochs(), itertools.count()

    def get_pixels(self, index: int) -> np.ndarray:
        """Return a support image as (H, W, 3) uint8, resized to `imgsz`."""
        return self._cache[index] if index < len(self._cache) else self._decode_image(index)

    def load_batch(self, batch_size: int, progress: float, flips: Flips) -> Batch:
        """Return the next batch. `flips` is the resolved policy, and is never `auto`."""
        config = self._config
        if progress >= config.weak_augmentation_from:
            weak_zoom = config.zoom[0] ** _WEAK_STRENGTH, config.zoom[1] ** _WEAK_STRENGTH
            config = replace(config, zoom=weak_zoom, mirror=0)
            if isinstance(config, CropAugmentation):
                config = replace(config, stretch=config.stretch * _WEAK_STRENGTH)
        elif flips == Flips.NONE:
            config = replace(config, mirror=0)

        images = np.full((batch_size, config.crop_size, config.crop_size, 3), GRAY_LEVEL, np.uint8)
        rngs = [np.random.default_rng([self._seed, 1, next(self._image_counter)]) for _ in range(batch_size)]
        layouts = []
        for rng in rngs:
            is_mosaic = rng.random() < config.mosaic and progress < config.mosaic_until - 1e-9
            layouts.append(
                self._place_crops(rng, is_mosaic, config)
                if isinstance(config, CropAugmentation)
                else self._place_images(rng, is_mosaic, config)
            )
        objects = list(self._pool.map(self._render_image, images, layouts, rngs))
        ignore_regions = list(map(self._collect_ignore_regions, layouts))
        if flips == Flips.ALL:
            for image, rng, *tables in zip(images, rngs, objects, ignore_regions, strict=True):
                _flip_and_transpose(image, tables, *(rng.random(2) < config.mirror))
        return Batch(images, _concatenate_with_index(objects), _concatenate_with_index(ignore_regions))

    def _place_images(self, rng: np.random.Generator, is_mosaic: bool, config: Augmentation) -> list[_Placement]:
        """Place one image at the center, or four that meet at a random point, under a common zoom and shift."""
        side = config.crop_size
        zoom, center = rng.uniform(*config.zoom), side * rng.uniform(0.5 - config.shift, 0.5 + config.shift, 2)
        indices = [next(self._indices), *rng.integers(len(self._support), size=3 if is_mosaic else 0)]
        junction = center + zoom * side * rng.uniform(-0.5, 0.5, 2) if is_mosaic else center
        window = np.concatenate([center - zoom * side, center + zoom * side]).clip(0, side).round().astype(int)
        placements = []
        for index, quadrant in zip(indices, rng.permutation([(1, 1), (0, 1), (1, 0), (0, 0)]), strict=False):
            size_wh = self._resized_wh[index] * zoom
            top_left = junction - size_wh * (quadrant if is_mosaic else 0.5)
            placements.append(_Placement(index, tuple(window), size_wh, top_left, rng.random() < config.mirror))
        return placements

    def _place_crops(self, rng: np.random.Generator, is_mosaic: bool, config: CropAugmentation) -> list[_Placement]:
        """Fill one window or four, each with a crop that contains a random object of its image."""
        side = config.crop_size
        x, y = (rng.uniform(0.3, 0.7, 2) * side).astype(int)
        quadrants = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
        windows = quadrants if is_mosaic else [(0, 0, side, side)]
        placements = []
        for window in windows:
            index, is_mirrored = next(self._indices), rng.random() < config.mirror
            zoom, stretch = math.exp(rng.uniform(*np.log(config.zoom))), math.exp(rng.uniform(-1, 1) * config.stretch)
            size_wh = self._resized_wh[index] * zoom * (stretch, 1 / stretch)
            window_wh = np.subtract(window[2:], window[:2])
            min_offset = np.minimum(window_wh - size_wh, 0) - config.shift * window_wh
            max_offset = np.maximum(window_wh - size_wh, 0) + config.shift * window_wh
            if len(boxes := self._scale_boxes(index, size_wh, is_mirrored)):
                box = boxes[rng.integers(len(boxes))]
                min_offset, max_offset = np.sort([-box[:2], window_wh - box[2:]], axis=0).clip(min_offset, max_offset)
            top_left = window[:2] + rng.uniform(min_offset, max_offset)
            placements.append(_Placement(index, window, size_wh, top_left, is_mirrored))
        return placements

    def _render_image(self, image: np.ndarray, placements: list[_Placement], rng: np.random.Generator) -> np.ndarray:
        """Render into `image`, and return its (M, 5) labels and boxes."""
        tables = [np.empty((0, 5))]
        for index, window, size_wh, top_left, is_mirrored in placements:
            start = np.maximum(top_left.round(), window[:2]).astype(int)
            end = np.minimum((top_left + size_wh).round(), window[2:]).astype(int)
            if (end <= start).any():
                continue
            pixels = self.get_pixels(index)
            scale = size_wh / pixels.shape[1::-1] * (-1 if is_mirrored else 1, 1)
            offset = top_left - start + (size_wh[0] * is_mirrored, 0) + scale / 2 - 0.5  # OpenCV maps pixel centers
            pixels, offset = _crop_to_warp_limit(pixels, scale, offset, end - start)
            matrix = np.column_stack([np.diag(scale), offset])
            tile = cv2.warpAffine(pixels, matrix, (end - start).tolist(), borderMode=cv2.BORDER_REPLICATE)
            image[start[1] : end[1], start[0] : end[0]] = _jitter_hsv(tile, self._config.hsv, rng)

            boxes = self._scale_boxes(index, size_wh, is_mirrored) + np.tile(top_left, 2)
            clipped = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
            sides = clipped[:, 2:] - clipped[:, :2]
            keep_mask = sides.prod(1) > self._config.min_visible * (boxes[:, 2:] - boxes[:, :2]).prod(1)
            if self._config.drop_degenerate_boxes:
                keep_mask &= (sides.min(1) > 2) & (sides.max(1) < 100 * sides.min(1))
            tables.append(np.column_stack([self._objects[index][keep_mask, 0], clipped[keep_mask]]))
        return np.concatenate(tables)

    def _collect_ignore_regions(self, placements: list[_Placement]) -> np.ndarray:
        rows = [
            (label, *np.maximum(top_left, window[:2]), *np.minimum(top_left + size_wh, window[2:]))
            for index, window, size_wh, top_left, _ in placements
            for label in self._support[index].unannotated_labels
        ]
        return np.array(rows, float).reshape(-1, 5)

    def _scale_boxes(self, index: int, size_wh: np.ndarray, is_mirrored: bool) -> np.ndarray:
        boxes = self._objects[index][:, 1:]
        return (boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0) if is_mirrored else boxes) * np.tile(size_wh, 2)

    def _decode_image(self, index: int) -> np.ndarray:
        return read_image(self._support[index].path, self._preprocess)[0]

    def _iterate_shuffled_epochs(self) -> Iterator[int]:
        rng = np.random.default_rng([self._seed, 0])
        while True:
            yield from rng.permutation(len(self._support)).tolist()


def _jitter_hsv(pixels: np.ndarray, max_gains: tuple[float, float, float], rng: np.random.Generator) -> np.ndarray:
    if not any(max_gains):
        return pixels
    hue, saturation, value = np.arange(256) * (1 + rng.uniform(-1, 1, 3) * max_gains)[:, None]
    lookup_table = np.dstack([hue % 180, saturation.clip(0, 255), value.clip(0, 255)]).astype(np.uint8)
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), lookup_table), cv2.COLOR_HSV2RGB)


def _crop_to_warp_limit(
    pixels: np.ndarray, scale: np.ndarray, offset: np.ndarray, tile_wh: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For an image that is too long for `warpAffine`, return only the visible part and the adjusted offset."""
    if max(pixels.shape) <= _MAX_WARP_SIDE_PX:
        return pixels, offset
    first_xy, last_xy = np.sort([-offset / scale, (tile_wh - offset) / scale], axis=0).astype(int)
    left, top = (first_xy - 1).clip(0, np.subtract(pixels.shape[1::-1], 1))
    right, bottom = np.maximum(last_xy + 3, (left + 1, top + 1))
    return pixels[top:bottom, left:right], offset + scale * (left, top)


def _flip_and_transpose(image: np.ndarray, tables: list[np.ndarray], flip_vertically: bool, transpose: bool) -> None:
    """Transform in place. With the horizontal flip of each placement, this gives all eight dihedral transforms."""
    if flip_vertically:
        image[:] = cv2.flip(image, 0)
        for table in tables:
            table[:, [2, 4]] = len(image) - table[:, [4, 2]]
    if transpose:
        image[:] = cv2.transpose(image)
        for table in tables:
            table[:, 1:] = table[:, [2, 1, 4, 3]]


def _concatenate_with_index(tables: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.insert(table, 0, index, axis=1) for index, table in enumerate(tables)])
