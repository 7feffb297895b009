"""Letterboxing: resizing and padding an image for the network, and tiling it if its aspect ratio is high."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from fsod.config.preprocess import PreprocessConfig
from fsod.media.image import GRAY_LEVEL, ImageInput, read_image, resize_image

MAX_STRIDE_PX = 32
MAX_TILE_PIXELS = 2048 * 2048


class Tile(NamedTuple):
    """One network input."""

    content: Any  # (H, W, 3) uint8 pixels, or the cached features of the frozen modules
    origin_xy: tuple[int, int]  # its top-left corner in the resized image
    center_range: tuple[float, float] = (-math.inf, math.inf)  # on the long axis; it reports the boxes centered here


class LetterboxedImage(NamedTuple):
    """The tiles of an image, and the sizes that map boxes back to it."""

    size_wh: tuple[int, int]
    resized_wh: tuple[int, int]
    tiles: list[Tile]

    @property
    def long_axis(self) -> int:
        """0 for x, or 1 for y."""
        return int(self.resized_wh[1] > self.resized_wh[0])

    def to_original_pixels(self, resized_xyxy: np.ndarray) -> np.ndarray:
        """Return (N, 4) boxes scaled and clipped to the original image."""
        return (resized_xyxy / np.tile(self.resized_wh, 2)).clip(0, 1) * np.tile(self.size_wh, 2)


def letterbox(
    source: ImageInput, preprocess: PreprocessConfig, center: bool, input_wh: tuple[int, int] | None = None
) -> LetterboxedImage:
    """Return the image resized, and padded to multiples of 32 or to the fixed size `input_wh`.

    Prediction centers the image, as other YOLOv8 runtimes do. Evaluation pads on the right and at the bottom.
    """
    pixels, size_wh = read_image(source, preprocess)
    if input_wh:
        pixels = _shrink_to_fit(pixels, input_wh, is_tiled=max(pixels.shape[:2]) > preprocess.imgsz)
    height, width = pixels.shape[:2]
    image = LetterboxedImage(size_wh, (width, height), [])
    axis, length_px = image.long_axis, max(width, height)
    max_length_px = MAX_TILE_PIXELS // min(width, height) // MAX_STRIDE_PX * MAX_STRIDE_PX
    tile_px = input_wh[axis] if input_wh else max(preprocess.imgsz, max_length_px)
    if length_px <= tile_px:
        return image._replace(tiles=[_pad_tile(pixels, center, input_wh)])

    # Tiles overlap by twice the margin, so an object up to that long is complete in the tile that reports it.
    margin_px = min(max(min(width, height) // 2, 2 * MAX_STRIDE_PX), tile_px // 4)
    starts = range(0, length_px - 2 * margin_px, tile_px - 2 * margin_px)
    for start in starts:
        crop = pixels[start : start + tile_px] if axis else pixels[:, start : start + tile_px]
        content, (left, top), _ = _pad_tile(crop, center, input_wh)
        low = start + margin_px if start > 0 else -math.inf
        high = start + tile_px - margin_px if start < starts[-1] else math.inf
        image.tiles.append(Tile(content, (left, top + start) if axis else (left + start, top), (low, high)))
    return image


def _shrink_to_fit(pixels: np.ndarray, input_wh: tuple[int, int], is_tiled: bool) -> np.ndarray:
    """Only the short side of a tiled image must fit."""
    height, width = pixels.shape[:2]
    scale_x, scale_y = input_wh[0] / width, input_wh[1] / height
    short_side_scale = scale_y if width > height else scale_x
    scale = min(short_side_scale if is_tiled else min(scale_x, scale_y), 1)
    return resize_image(pixels, max(round(width * scale), 1), max(round(height * scale), 1))


def _pad_tile(pixels: np.ndarray, center: bool, input_wh: tuple[int, int] | None) -> Tile:
    height, width = pixels.shape[:2]
    pad_x = input_wh[0] - width if input_wh else -width % MAX_STRIDE_PX
    pad_y = input_wh[1] - height if input_wh else -height % MAX_STRIDE_PX
    left, top = (pad_x // 2, pad_y // 2) if center else (0, 0)
    borders = top, pad_y - top, left, pad_x - left
    padded = cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=(GRAY_LEVEL,) * 3)
    return Tile(padded, (-left, -top))
