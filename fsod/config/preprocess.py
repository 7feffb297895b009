"""How images are scaled for a model. Training sets it, the model stores it, and inference and exports follow it."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fsod.config.validation import ImageSize

DEFAULT_MAX_ASPECT = 4.0
_MAX_HIGH_ASPECT_UPSCALE = 2.0

MaxAspect = Annotated[float, Field(ge=1)] | None


@dataclass(frozen=True)
class PreprocessConfig:
    """The input resolution and the intensity range."""

    imgsz: ImageSize = 640  # the long side, in pixels
    max_aspect: MaxAspect = None  # a longer image is scaled as if it were cut into tiles of this aspect ratio
    pixel_range: tuple[float, float] | None = None  # the values of a high-bit-depth image that map to 0 and 255

    def compute_scale(self, size_wh: tuple[int, int]) -> float:
        """Return the factor by which an image of this size is resized."""
        tile_scale = self.imgsz / get_reference_side_px(size_wh, self.max_aspect)
        return max(self.imgsz / max(size_wh), min(tile_scale, _MAX_HIGH_ASPECT_UPSCALE))

    def compute_scaled_size(self, size_wh: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height after resizing."""
        scale = self.compute_scale(size_wh)
        return max(round(size_wh[0] * scale), 1), max(round(size_wh[1] * scale), 1)


def get_reference_side_px(size_wh: tuple[int, int], max_aspect: float | None) -> float:
    """Return the length that is scaled to `imgsz`: the long side, up to `max_aspect` times the short side."""
    return min(max(size_wh), max_aspect * min(size_wh)) if max_aspect else max(size_wh)
