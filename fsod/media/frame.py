"""`Frame`: one image of a video or a live source."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame and its position. Its colors are converted on demand, so a dropped frame costs only its decoding."""

    # Returns oriented (H, W, 3) RGB or (H, W) gray values. If its argument is False, color is reduced to 8 bits.
    get_values: Callable[[bool], np.ndarray]
    source: str | None
    index: int
    seconds: float
    dropped_count: int = 0
    packet_number: int | None = None  # in a video file, from which the frame can be decoded again
