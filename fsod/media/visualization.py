"""Rendering boxes and contact sheets."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsod.config.preprocess import DEFAULT_MAX_ASPECT, PreprocessConfig, get_reference_side_px
from fsod.media.image import PREVIEW_COMMENT, ImageInput, read_image

CONTACT_SHEET_TILE = PreprocessConfig(320)
_MAX_CAPTIONED_SMALL_BOXES = 3


def draw_boxes(
    source: ImageInput,
    normalized_xyxy: np.ndarray,
    labels: Sequence[int] | np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
    preprocess: PreprocessConfig | None = None,
) -> Image.Image:
    """Return the image with (N, 4) boxes drawn on it, the first on top.

    A caption that would cover a small object is replaced by a legend entry at the edge of the image.
    """
    image = Image.fromarray(read_image(source, preprocess)[0])
    image.info["comment"] = PREVIEW_COMMENT
    side_px = round(get_reference_side_px(image.size, DEFAULT_MAX_ASPECT))
    renderer, font = ImageDraw.Draw(image), _load_font(max(11, side_px // 60))
    caption_height, line_px = round(font.getbbox("Ág")[3]) + 1, max(2, side_px // 400)
    boxes = normalized_xyxy * np.tile(image.size, 2)
    is_small = (boxes[:, 2:] - boxes[:, :2]).max(1) < 2 * caption_height
    for index in reversed(range(len(boxes))):
        width_px = max(line_px // 2, 1) if is_small[index] else line_px
        outline = (*(boxes[index, :2] - width_px), *(boxes[index, 2:] + width_px - 1))
        renderer.rectangle(outline, outline=_get_color(labels[index]), width=width_px)

    occupied = boxes[is_small]

    def try_caption(text: str, label: int, x: float, y: float) -> bool:
        nonlocal occupied
        width = renderer.textlength(text, font) + 4
        x, y = max(min(x, image.width - width), 0), max(y, 0)
        rectangle = np.array([x, y, x + width, y + caption_height])
        if ((occupied[:, :2] < rectangle[2:]) & (occupied[:, 2:] > rectangle[:2])).all(1).any():
            return False
        renderer.rectangle(tuple(rectangle), fill=_get_color(label))
        renderer.text((x + 2, y), text, "black", font)
        occupied = np.vstack([occupied, rectangle])
        return True

    skip_caption, legend_labels = is_small & (is_small.sum() > _MAX_CAPTIONED_SMALL_BOXES), []
    for index, (label, box) in enumerate(zip(labels, boxes, strict=True)):
        text = classes[label] if scores is None else f"{classes[label]} {scores[index]:.2f}"
        if skip_caption[index] or not try_caption(text, label, box[0] - line_px, box[1] - caption_height - line_px):
            legend_labels.append(label)
    for label in dict.fromkeys(legend_labels):
        rows = range(0, image.height - caption_height, caption_height + 1)
        any(try_caption(classes[label], label, x, y) for y in rows for x in (0, image.width))
    return image


def make_contact_sheet(tiles: Sequence[Image.Image], column_count: int | None = None) -> Image.Image:
    """Return a grid of images that were resized by `CONTACT_SHEET_TILE`."""
    column_count = column_count or math.ceil(math.sqrt(len(tiles))) or 1
    row_count, pitch_px = max(math.ceil(len(tiles) / column_count), 1), CONTACT_SHEET_TILE.imgsz + 4
    sheet = Image.new("RGB", (column_count * pitch_px, row_count * pitch_px), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        left, top = column * pitch_px + (pitch_px - tile.width) // 2, row * pitch_px + (pitch_px - tile.height) // 2
        sheet.paste(tile, (left, top))
    return sheet


def _get_color(label: int) -> tuple[int, int, int]:
    """Hues advance by the golden angle, so that consecutive labels differ."""
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(label * 0.382 % 1, 0.6, 1))
    return red, green, blue


@lru_cache(8)
def _load_font(size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Matplotlib's font covers more scripts than Pillow's, but an inference-only installation lacks it."""
    spec = find_spec("matplotlib")
    if not (spec and spec.origin):
        return ImageFont.load_default(size_px)
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size_px)
