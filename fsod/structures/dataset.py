"""`Sample` and `Dataset`, which every reader produces."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsod.structures.boxes import Box

SPLIT_NAMES = ("train", "val", "test")


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image and its annotations. `verify_images` sets `size_wh`, `sha256` and `value_range`."""

    path: str
    name: str  # relative to the dataset's root, with forward slashes
    boxes: tuple[Box, ...]
    size_wh: tuple[int, int] | None = None
    sha256: str = ""
    unannotated_labels: frozenset[int] = frozenset()  # classes of a merged dataset that this image's source lacks
    value_range: tuple[float, float] | None = None  # of a high-bit-depth image

    @property
    def objects(self) -> list[Box]:
        """The boxes that are not crowd regions."""
        return [box for box in self.boxes if not box.is_crowd]

    @property
    def labels(self) -> set[int]:
        """The classes that have an object in the image."""
        return {box.label for box in self.boxes if not box.is_crowd}

    @property
    def labels_sha256(self) -> str:
        """The SHA-256 of the parsed boxes, which does not depend on the annotation format."""
        rows = (box.to_yolo_row() + (" crowd" if box.is_crowd else "") for box in self.boxes)
        return hashlib.sha256("\n".join(rows).encode()).hexdigest()

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (N, 4) xywh boxes in pixels, rounded as they are stored, and their labels and crowd flags."""
        assert self.size_wh, "the sample has not been verified"
        table = np.array(self.boxes, float).reshape(-1, 6)
        boxes_xywh = np.hstack([table[:, 1:3], table[:, 3:5] - table[:, 1:3]]) * np.tile(self.size_wh, 2)
        rounded = [round(value, 3) for value in boxes_xywh.ravel().tolist()]  # np.round breaks ties differently
        return np.reshape(rounded, (-1, 4)), table[:, 0].astype(int), table[:, 5] > 0


class GroundTruth(NamedTuple):
    """The verified samples that predictions are evaluated against. Predictions are a list in the same order."""

    classes: list[str]
    samples: list[Sample]


@dataclass
class Dataset:
    """The samples of each split, and what was wrong or unusual in the files."""

    root: Path
    format: str
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    has_class_list: bool = True  # False if the classes are only those that its boxes name
    warning_counts: Counter[str] = field(default_factory=Counter)

    @property
    def samples(self) -> list[Sample]:
        """The samples of all splits."""
        return [sample for split in self.splits.values() for sample in split]

    @property
    def index_sha256(self) -> str:
        """The SHA-256 of the classes and of each image's split, name and boxes."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for split, samples in self.splits.items():
            for sample in samples:
                digest.update(ascii((split, sample.name, *map(tuple, sample.boxes))).encode())
        return digest.hexdigest()


def remap_labels(samples: Iterable[Sample], old_classes: list[str], new_classes: list[str]) -> list[Sample]:
    """Return the samples with labels that index `new_classes`. Boxes of other classes are dropped."""
    if old_classes == new_classes:
        return list(samples)
    mapping = {label: new_classes.index(name) for label, name in enumerate(old_classes) if name in new_classes}
    return [
        replace(
            sample,
            boxes=tuple(box._replace(label=mapping[box.label]) for box in sample.boxes if box.label in mapping),
            unannotated_labels=frozenset(mapping[label] for label in sample.unannotated_labels if label in mapping),
        )
        for sample in samples
    ]


def collect_labels(samples: Iterable[Sample]) -> set[int]:
    """Return the classes that have an object in any of the samples."""
    return {label for sample in samples for label in sample.labels}


def count_boxes(samples: Iterable[Sample], classes: list[str]) -> dict[str, int]:
    """Return class name -> number of objects."""
    counts = Counter(box.label for sample in samples for box in sample.objects)
    return {name: counts[label] for label, name in enumerate(classes)}


def merge_value_ranges(samples: Iterable[Sample]) -> tuple[float, float] | None:
    """Return the range that covers all high-bit-depth samples, or None if there are none."""
    ranges = [sample.value_range for sample in samples if sample.value_range]
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
