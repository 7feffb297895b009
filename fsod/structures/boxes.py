"""`Box`, the ground-truth annotation, and box geometry."""

import cmath
import math
from typing import NamedTuple

from fsod.errors import InputError

type Corners = tuple[float, float, float, float]  # left, top, right, bottom


class Box(NamedTuple):
    """A class label, and corners as fractions of the oriented image's width and height."""

    label: int
    left: float
    top: float
    right: float
    bottom: float
    is_crowd: bool = False  # a crowd region is not trained on, and detections inside it are ignored

    @property
    def corners(self) -> Corners:
        """The normalized left, top, right and bottom."""
        return self.left, self.top, self.right, self.bottom

    @property
    def area(self) -> float:
        """The area as a fraction of the image's."""
        return (self.right - self.left) * (self.bottom - self.top)

    def to_yolo_row(self) -> str:
        """Return `label x_center y_center width height`."""
        x, y = (self.left + self.right) / 2, (self.top + self.bottom) / 2
        return f"{self.label} {x:.6f} {y:.6f} {self.right - self.left:.6f} {self.bottom - self.top:.6f}"

    def compute_iou(self, other: Box) -> float:
        """Return the intersection over union."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        intersection = max(width, 0) * max(height, 0)
        return intersection / (self.area + other.area - intersection)

    def apply_dihedral(self, transform: int) -> Box:
        """Return the box under a symmetry of the square: bit 0 flips x, bit 1 flips y, and bit 2 then transposes."""
        left, top, right, bottom = self.corners
        if transform & 1:
            left, right = 1 - right, 1 - left
        if transform & 2:
            top, bottom = 1 - bottom, 1 - top
        if transform & 4:
            left, top, right, bottom = top, left, bottom, right
        return Box(self.label, left, top, right, bottom, self.is_crowd)


def get_polygon_bounds(xy_values: list[float]) -> Corners:
    """Return the axis-aligned bounds of the points `[x0, y0, x1, y1, ...]`."""
    if len(xy_values) < 4 or len(xy_values) % 2:
        raise InputError(f"expected two or more x, y pairs, got {len(xy_values)} values")
    xs, ys = xy_values[0::2], xy_values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_bounds(corners: Corners, degrees: float, pivot_xy: tuple[float, float] | None = None) -> Corners:
    """Return the axis-aligned bounds of a box rotated clockwise about a pivot, by default its center."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    pivot = complex(*pivot_xy) if pivot_xy else complex(left + right, top + bottom) / 2
    rotation = cmath.rect(1, math.radians(degrees))
    points = [pivot + (complex(x, y) - pivot) * rotation for x in (left, right) for y in (top, bottom)]
    return get_polygon_bounds([value for point in points for value in (point.real, point.imag)])


def get_ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    """Return the axis-aligned bounds of a rotated ellipse."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    return x - half_width, y - half_height, x + half_width, y + half_height
