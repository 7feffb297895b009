"""`DatasetBuilder`: the validation and error collection that all readers share."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fsod.data.formats.files import get_relative_name, get_stem, parse_split
from fsod.errors import InputError
from fsod.media.image import read_image_size
from fsod.media.sources import FileListing
from fsod.structures.boxes import Box, Corners
from fsod.structures.dataset import Dataset, Sample, remap_labels
from fsod.utils.files import read_list_file

MAX_OVERSHOOT = 0.25  # of the image's side; a box further outside has other units, or belongs to another image
MAX_BOXES_PER_IMAGE = 10_000
MAX_CLASSES = 10_000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_CLASS_LIST_FILES = ("classes.txt", "labels.txt")
_ROUNDING_TOLERANCE = 1e-4


@dataclass
class DatasetBuilder:
    """Accumulates a `Dataset` from the files of `listing`. Errors are collected, so that all of them are reported."""

    dataset: Dataset
    listing: FileListing
    ignored_paths: set[str]  # annotation files to treat as absent
    unlabelled: list[tuple[str | None, str]] = field(default_factory=list)  # the split and path of each such image
    lists_images: bool = False  # whether an export names each image, including those with no label file
    accounted_images: set[str] = field(default_factory=set)  # images that an annotation or a warning refers to
    labels_by_name: dict[str, int] = field(default_factory=dict)  # provisional labels, until `finalize_classes`
    _annotation_by_image: dict[tuple[str | None, str], str] = field(default_factory=dict)

    def infer_split(self, path: str, *names: str) -> str | None:
        """Return the split that the directories of `path`, or `names`, denote."""
        return parse_split(*get_relative_name(path, self.dataset.root).split("/")[:-1], *names)

    def infer_annotation_split(self, path: str, *names: str) -> str | None:
        """Return the split of a dataset-level annotation file, whose name may also denote it."""
        return self.infer_split(path, *re.split(r"[\W_]+", get_stem(path)), *names)

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Record an error that the block raises, prefixed with `location`, and continue."""
        try:
            yield
        except InputError as error:
            self.dataset.errors.append(str(error) if str(error).startswith(location) else f"{location}: {error}")

    def add_error(self, location: object, message: object) -> None:
        """Record an error, which prevents training."""
        self.dataset.errors.append(f"{location}: {message}")

    def add_warning(self, message: str, count: int = 1) -> None:
        """Count occurrences of something that was skipped or corrected."""
        if count:
            self.dataset.warning_counts[message] += count

    def claim_image(self, image_path: str, annotation_path: str, split: str | None = None) -> None:
        """Record the image's annotation file. Raise `InputError` if it already has one, within `split` if given."""
        if (previous := self._annotation_by_image.get((split, image_path))) == annotation_path:
            raise InputError(f"{image_path} has two entries in this file; remove one")
        if previous:
            raise InputError(f"{image_path} is also annotated in {previous}; remove one, or pass one file as DATA")
        self._annotation_by_image[split, image_path] = annotation_path
        self.accounted_images.add(image_path)

    def set_classes(self, names: list[str], location: object) -> None:
        """Validate and set the class names."""
        if len(names) > MAX_CLASSES:
            raise InputError(f"{location}: more than the limit of {MAX_CLASSES} classes")
        if not all(names):
            raise InputError(f"{location}: class {names.index('')} has no name")
        if invalid_names := [name for name in names if name.splitlines() != [name] or _CONTROL_CHARACTER.search(name)]:
            raise InputError(
                f"{location}: the class name {invalid_names[0]!r} has a line break or control character; rename it"
            )
        if repeated_names := sorted(name for name, count in Counter(names).items() if count > 1):
            raise InputError(f"{location}: several classes are named {repeated_names[0]!r}; names must be unique")
        self.dataset.classes = names

    def read_class_list(self) -> list[str]:
        """Return the names in the dataset's `classes.txt` or `labels.txt`, or an empty list."""
        paths = (path for path in self.listing.by_suffix[".txt"] if os.path.basename(path) in _CLASS_LIST_FILES)
        return [name for path in islice(paths, 1) for _, name in read_list_file(path)]

    def finalize_classes(self, declared_names: list[str]) -> None:
        """Set the classes to `declared_names` followed by the other names in sorted order, and remap all labels."""
        dataset = self.dataset
        dataset.has_class_list = bool(declared_names)
        self.set_classes(declared_names + sorted(self.labels_by_name.keys() - set(declared_names)), dataset.root)
        for name, samples in dataset.splits.items():
            dataset.splits[name] = remap_labels(samples, list(self.labels_by_name), dataset.classes)

    def make_boxes(
        self, label: int, left: float, top: float, right: float, bottom: float, is_crowd: bool = False
    ) -> list[Box]:
        """Return a list with the normalized box, clipped to the image, or an empty list if it has no area."""
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return [Box(label, left, top, right, bottom, is_crowd)]
        if right < left or bottom < top:
            raise InputError("the box has a negative width or height")
        overshoot = max(-left, -top, right - 1, bottom - 1)
        left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in (left, top, right, bottom))
        is_empty = left == right or top == bottom
        if overshoot > MAX_OVERSHOOT or (is_empty and overshoot > _ROUNDING_TOLERANCE):
            raise InputError(f"the box is outside the image by {overshoot:.0%}; check the units and the image size")
        if is_empty:
            self.add_warning("zero-area boxes skipped")
            return []
        self.add_warning("boxes clipped to the image", overshoot > _ROUNDING_TOLERANCE)
        return [Box(label, left, top, right, bottom, is_crowd)]

    def make_named_boxes(self, name: Any, corners_px: Corners, size_wh: tuple[int, int]) -> list[Box]:
        """Return `make_boxes` for a class name and pixel coordinates. The reader must call `finalize_classes`."""
        if not isinstance(name, str | int) or not (name := str(name).strip()):
            raise InputError(f"expected a class name, got {name!r}")
        (left, top, right, bottom), (width, height) = corners_px, size_wh
        label = self.labels_by_name.setdefault(name, len(self.labels_by_name))
        return self.make_boxes(label, left / width, top / height, right / width, bottom / height)

    def add_sample(
        self, split: str | None, path: str, boxes: list[Box], size_wh: tuple[int, int] | None = None
    ) -> None:
        """Add an image to `split`, or to the training split if that is None."""
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            self.add_error(path, f"{len(boxes)} boxes is more than the limit of {MAX_BOXES_PER_IMAGE} per image")
            return
        self.add_warning("repeated identical boxes skipped", len(boxes) - len(set(boxes)))
        sample = Sample(path, get_relative_name(path, self.dataset.root), tuple(boxes), size_wh)
        self.dataset.splits.setdefault(split or "train", []).append(sample)


def validate_structure[Value](value: object, adapter: TypeAdapter[Value]) -> Value:
    """Return `value` if it has the adapter's structure, or raise an `InputError` that names the offending key."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        details = error.errors()[0]
        raise InputError(f"`{'.'.join(map(str, details['loc'])) or 'it'}`: {details['msg']}") from None


def parse_floats(values: Iterable[Any]) -> list[float]:
    """Return `values` as finite floats, or raise `InputError`."""
    try:
        numbers = list(map(float, values))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"expected numbers ({error})") from error
    if not math.isfinite(sum(numbers)):
        raise InputError(f"expected finite numbers, got {numbers[:8]}")
    return numbers


def resolve_image_size(image_path: str, width: Any, height: Any) -> tuple[int, int]:
    """Return the annotation's (width, height), or the image's if the annotation has none or 0."""
    width, height = map(round, parse_floats([width or 0, height or 0]))
    return (width, height) if width > 0 and height > 0 else read_image_size(image_path)
