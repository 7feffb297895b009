"""YOLO label files: pairing them with images, parsing them and writing them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from fsod.data.formats.builder import DatasetBuilder, parse_floats
from fsod.data.formats.files import get_stem, has_image_suffix
from fsod.errors import InputError
from fsod.structures.boxes import Box, get_polygon_bounds
from fsod.utils.files import read_text

CLASS_LIST_FILES = {"classes.txt", "classes.names", "obj.names", "_darknet.labels"}
CLASS_LAST_ERROR = (
    "the rows look like `left top right bottom class` in pixels; expected normalized `class x y width height`"
)
_IMAGE_DIRECTORIES = {"images", "image", "imgs", "img", "jpegimages"}
_LABEL_DIRECTORIES = ("labels", "Labels", "label", "annotations", "Annotations")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE]-?\d+)?")


class LabelFileIndex:
    """Pairs images with label files. Each directory is listed once."""

    def __init__(self, builder: DatasetBuilder) -> None:
        self._builder = builder
        self._label_paths: dict[str, defaultdict[str, list[str]]] = {}  # image directory -> stem -> label files
        self._image_by_label_path: dict[str, str] = {}

    def claim_label_file(self, image_path: str) -> str | None:
        """Return the image's label file, or None. An ambiguous pairing is recorded as an error."""
        if not (paths := self._find_candidates(image_path)):
            return None
        if len(paths) > 1 and len({tuple(read_text(path).split()) for path in paths}) > 1:
            self._builder.add_error(image_path, f"has two different label files, {paths[0]} and {paths[1]}; remove one")
        if (previous := self._image_by_label_path.setdefault(paths[0], image_path)) != image_path:
            self._builder.add_error(paths[0], f"matches two images, {previous} and {image_path}; rename one")
        return paths[0]

    def report_orphans(self, has_split_entries: bool) -> None:
        """Record each label file with no image as an error, or as a warning if it is outside the listed splits."""
        builder = self._builder
        in_splits = {path for by_stem in self._label_paths.values() for paths in by_stem.values() for path in paths}
        orphans = in_splits.union(builder.listing.by_suffix[".txt"]) - self._image_by_label_path.keys()
        if orphans:  # an image list may omit images that exist
            siblings = [entry.path for directory in self._label_paths for entry in os.scandir(directory)]
            for image_path in filter(has_image_suffix, {*builder.listing.images, *siblings}):
                orphans.difference_update(self._find_candidates(image_path))
        unlabelled_by_stem = {get_stem(image_path): image_path for _, image_path in builder.unlabelled}
        for path in sorted(filter(read_first_row, orphans)):
            if unlabelled_path := unlabelled_by_stem.get(get_stem(path)):
                builder.add_error(path, f"no image in the matching directory; move it if it is for {unlabelled_path}")
            elif path in in_splits or not has_split_entries:
                builder.add_error(path, "no image has the same name; add the image, or remove this file")
            else:
                builder.add_warning("label files outside the splits, with no image, skipped")

    def _find_candidates(self, image_path: str) -> list[str]:
        directory = os.path.dirname(image_path)
        if directory not in self._label_paths:
            names = Path(directory).parts
            indices = [index for index, name in enumerate(names) if name.lower() in _IMAGE_DIRECTORIES]
            label_directories = [
                os.path.join(*names[:index], name, *names[index + 1 :])
                for index in reversed(indices)
                for name in _LABEL_DIRECTORIES
            ]
            label_directories += [os.path.join(directory, name) for name in _LABEL_DIRECTORIES if not indices]
            by_stem = self._label_paths[directory] = defaultdict(list)
            for label_directory in filter(os.path.isdir, [*label_directories, directory]):
                for name in os.listdir(label_directory):
                    path = os.path.join(label_directory, name)
                    if (
                        name.lower().endswith(".txt")
                        and not name.startswith(".")
                        and path not in self._builder.ignored_paths
                    ):
                        by_stem[get_stem(name)].append(path)
        return self._label_paths[directory].get(get_stem(image_path), [])


class LabelParser:
    """Parses boxes, boxes followed by a confidence, a track id or keypoints, and polygons."""

    def __init__(self, builder: DatasetBuilder, has_keypoints: bool) -> None:
        self._builder, self._has_keypoints = builder, has_keypoints

    def read_boxes(self, path: str) -> list[Box]:
        """Return the boxes of the valid rows, and record the other rows as errors."""
        boxes = []
        with self._builder.collect_errors(path):
            for number, row in _read_rows(path):
                try:
                    boxes += self._parse_row(row[:5] if self._has_keypoints else row)
                except InputError as error:
                    self._builder.add_error(f"{path}:{number}", error)
        return boxes

    def _parse_row(self, row: list[str]) -> list[Box]:
        builder, class_count = self._builder, len(self._builder.dataset.classes)
        if len(row) < 5 or (len(row) > 6 and len(row) % 2 == 0):
            raise InputError(f"expected `class x y width height`, or a class and a polygon, got {len(row)} values")
        try:
            label, *values = parse_floats(row)
        except InputError:
            label, *values = parse_floats(_replace_decimal_commas(row))
            builder.add_warning("rows with decimal commas")
        if len(row) == 6 or (_may_have_track_id(row) and not self._has_polygons):
            builder.add_warning("rows whose confidence or track id was ignored")
            values = values[:4]
        if max(values) >= 2 and len(values) == 4 and is_class_last([label, *values]) and values[3] < class_count:
            raise InputError(CLASS_LAST_ERROR)
        if not (label.is_integer() and 0 <= label < class_count):
            raise InputError(f"class {row[0]} is invalid; expected an integer from 0 to {class_count - 1}")
        if max(values) >= 2:
            raise InputError(f"{max(values):g} looks like pixels; YOLO coordinates are normalized to 0 to 1")
        if len(values) == 4:
            x, y, width, height = values
            return builder.make_boxes(int(label), x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return builder.make_boxes(int(label), *get_polygon_bounds(values))

    @cached_property
    def _has_polygons(self) -> bool:
        """A row of seven values with an integer is a triangle only if the dataset has other polygons."""
        label_paths = filter(read_first_row, self._builder.listing.by_suffix[".txt"])
        return any(len(row) >= 7 and not _may_have_track_id(row) for path in label_paths for _, row in _read_rows(path))


def read_first_row(path: str) -> list[float]:
    """Return the first five numbers of a label file, or an empty list for any other file."""
    if os.path.basename(path).lower() in CLASS_LIST_FILES or not os.path.isfile(path):
        return []
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = [line for line in file.read(1024).splitlines() if line.strip() and not line.lstrip().startswith("#")]
    try:
        numbers = parse_floats(_replace_decimal_commas(lines[0].split()[:5]) if lines else [])
    except InputError:
        return []
    return numbers if len(numbers) == 5 else []


def is_class_last(row: list[float]) -> bool:
    """Return whether five numbers look like `left top right bottom class` in pixels."""
    left, top, right, bottom, label = row
    is_pixel_box = left < right and top < bottom and min(right, bottom) >= 2
    return is_pixel_box and label.is_integer() and label < min(right, bottom)


def write_labels(path: Path, boxes: Iterable[Box]) -> None:
    """Write a label file, and create its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{box.to_yolo_row()}\n" for box in boxes))


def write_class_names(path: Path, classes: Iterable[str]) -> None:
    """Write one name per line. A line break in a name, which a checkpoint may have, becomes a space."""
    path.write_text("".join(" ".join(name.splitlines()) + "\n" for name in classes), "utf-8")


def _may_have_track_id(row: list[str]) -> bool:
    return len(row) == 7 and any(re.fullmatch(r"-?\d+([.,]0*)?", value) for value in row[5:])


def _read_rows(path: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (row := line.split()) and not row[0].startswith("#"):
            yield number, row


def _replace_decimal_commas(row: list[str]) -> list[str]:
    return [value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value for value in row]
