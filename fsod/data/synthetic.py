"""A synthetic dataset of colored shapes, for the demo and the tests."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from fsod.data.formats.yolo_labels import write_class_names, write_labels
from fsod.structures.boxes import Box

BASE_CLASSES = ("disc", "square", "pentagon", "arrow", "bowtie", "corner")
NOVEL_CLASSES = ("star", "cross", "triangle")
IMAGE_SIZE_PX = 128


def _make_polygon(vertex_count: int, inner_radius: float = 1.0) -> np.ndarray:
    angles = np.arange(vertex_count) * 2 * np.pi / vertex_count
    return np.column_stack([np.sin(angles), -np.cos(angles)]) * np.resize([1, inner_radius], vertex_count)[:, None]


_CROSS_ARM = np.array([(-0.3, -0.3), (-0.3, -1), (0.3, -1)])
_POLYGONS = {
    "disc": _make_polygon(32),
    "square": _make_polygon(8)[1::2] * 1.2,
    "pentagon": _make_polygon(5),
    "arrow": np.array([(0, -1), (0.9, 0), (0.35, 0), (0.35, 1), (-0.35, 1), (-0.35, 0), (-0.9, 0)]),
    "bowtie": np.array([(-1, -0.8), (0, -0.15), (1, -0.8), (1, 0.8), (0, 0.15), (-1, 0.8)]),
    "corner": np.array([(-0.9, -0.9), (-0.2, -0.9), (-0.2, 0.2), (0.9, 0.2), (0.9, 0.9), (-0.9, 0.9)]),
    "star": _make_polygon(10, 0.42),
    "cross": np.concatenate([_CROSS_ARM, _CROSS_ARM[:, ::-1] * (-1, 1), -_CROSS_ARM, _CROSS_ARM[:, ::-1] * (1, -1)]),
    "triangle": _make_polygon(3) * 1.15,
}


def generate_shapes_dataset(directory: Path, classes: Sequence[str], split_sizes: dict[str, int], seed: int) -> Path:
    """Write a YOLO dataset with two to four shapes per image on a noise background, and return its directory."""
    rng = np.random.default_rng(seed)
    for split, image_count in split_sizes.items():
        (directory / split).mkdir(parents=True)
        for index in range(image_count):
            noise = rng.integers(0, 110, (5, 5, 3), np.uint8)
            image = Image.fromarray(cv2.resize(noise, (2 * IMAGE_SIZE_PX,) * 2, interpolation=cv2.INTER_CUBIC))
            boxes = []
            for quadrant in rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])[: rng.integers(2, 5)]:
                label, radius, angle = int(rng.integers(len(classes))), rng.uniform(0.12, 0.21), rng.uniform(-0.3, 0.3)
                center = quadrant / 2 + 0.25 + rng.uniform(-1, 1, 2) * (0.24 - 1.1 * radius)
                rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
                points = (_POLYGONS[classes[label]] @ rotation * radius + center).clip(0, 1)
                color = rng.permutation([255, *rng.integers(60, 256, 2)])
                ImageDraw.Draw(image).polygon((points * image.width).flatten().tolist(), tuple(color.tolist()))
                boxes.append(Box(label, *points.min(0), *points.max(0)))
            image.reduce(2).save(directory / split / f"{split}-{index:03}.jpg", quality=92)  # supersampled 2x
            write_labels(directory / split / f"{split}-{index:03}.txt", boxes)
    write_class_names(directory / "classes.txt", classes)
    return directory
