"""The Label Studio JSON reader: a list of tasks, with regions in percent of the image."""

import re
from typing import Any, NotRequired, TypedDict
from urllib.parse import parse_qs, unquote

from pydantic import TypeAdapter

from fsod.data.formats.builder import DatasetBuilder, parse_floats, resolve_image_size, validate_structure
from fsod.data.formats.files import ImageIndex, has_image_suffix
from fsod.errors import InputError
from fsod.structures.boxes import Box, Corners, get_ellipse_bounds, get_polygon_bounds, get_rotated_bounds
from fsod.utils.files import read_json

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to the name of each uploaded file
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


class _Region(TypedDict, total=False):
    id: str | int
    original_width: Any
    original_height: Any
    value: dict[str, Any]


class _Annotation(TypedDict):
    result: list[_Region]
    was_cancelled: NotRequired[Any]


class _Task(TypedDict):
    data: dict[str, Any]
    annotations: NotRequired[list[_Annotation] | None]


_TASK_ADAPTER, _NAMES_ADAPTER = TypeAdapter(_Task), TypeAdapter(list[Any])
_POINTS_ADAPTER = TypeAdapter(list[tuple[Any, Any]])


def matches_format(path: str, content: bytes) -> bool:
    """Return whether the file looks like a Label Studio export."""
    return all(key in content for key in (b'"data"', b'"result"', b'"annotations"')) and b'"categories"' not in content


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the annotation files to `builder`."""
    index = ImageIndex(builder.listing.images)
    for path in paths:
        tasks, file_split = read_json(path), builder.infer_annotation_split(path)
        annotations_by_image: dict[str, list[_Annotation]] = {}
        for number, entry in enumerate(tasks if isinstance(tasks, list) else [tasks], 1):
            with builder.collect_errors(f"{path}: task {number}"):
                task = validate_structure(entry, _TASK_ADAPTER)
                image_path = index.find_image(_find_image_reference(task["data"], index), path, file_split)
                builder.add_warning("repeated tasks of one image merged", image_path in annotations_by_image)
                submitted = (entry for entry in task.get("annotations") or [] if not entry.get("was_cancelled"))
                annotations_by_image.setdefault(image_path, []).extend(submitted)
        for image_path, annotations in annotations_by_image.items():
            with builder.collect_errors(f"{path}: the task of {image_path}"):
                builder.claim_image(image_path, path)
                split = file_split or builder.infer_split(image_path)
                if not annotations:
                    builder.unlabelled.append((split, image_path))
                    continue
                builder.add_warning("tasks with several annotations, of which the last is used", len(annotations) > 1)
                regions = annotations[-1]["result"]
                sized_region = next((region for region in regions if region.get("original_width")), _Region())
                declared_wh = sized_region.get("original_width"), sized_region.get("original_height")
                size_wh = resolve_image_size(image_path, *declared_wh)
                builder.add_sample(split, image_path, _parse_regions(builder, regions, size_wh), size_wh)
    builder.finalize_classes(builder.read_class_list())


def _find_image_reference(data: dict[str, Any], index: ImageIndex) -> str:
    """Each project names its own data key, and the value may be a path or a URL."""
    for value in (value for value in [data.get("image"), *data.values()] if isinstance(value, str)):
        url_path, _, query = value.partition("?")
        for reference in (*parse_qs(query).get("d", []), value, unquote(url_path)):
            if has_image_suffix(reference) and "?" not in reference:
                directory, _, name = reference.rpartition("/")
                return reference if reference in index else f"{directory}/{_UPLOAD_PREFIX.sub('', unquote(name))}"
    raise InputError("expected an image path or URL in `data`")


def _parse_regions(builder: DatasetBuilder, regions: list[_Region], size_wh: tuple[int, int]) -> list[Box]:
    """A region's geometry and its class may be two results with the same id."""
    values_by_id: dict[object, dict[str, Any]] = {}
    for position, region in enumerate(regions):
        values_by_id.setdefault(region.get("id", position), {}).update(region.get("value", {}))
    boxes = []
    for value in values_by_id.values():
        if corners := _parse_geometry(value, size_wh):
            names = validate_structure(next(filter(None, map(value.get, _CLASS_KEYS)), [None]), _NAMES_ADAPTER)
            boxes += [box for name in names for box in builder.make_named_boxes(name, corners, size_wh)]
        else:
            builder.add_warning("annotations without a box, such as choices and brush strokes, skipped")
    return boxes


def _parse_geometry(value: dict[str, Any], size_wh: tuple[int, int]) -> Corners | None:
    def to_pixels(*xy_percents: Any) -> list[float]:
        return [percent * size_wh[index % 2] / 100 for index, percent in enumerate(parse_floats(xy_percents))]

    (degrees,) = parse_floats([value.get("rotation") or 0])
    if "points" in value:
        points = validate_structure(value["points"], _POINTS_ADAPTER)
        return get_polygon_bounds(to_pixels(*(percent for point in points for percent in point)))
    if "radiusX" in value:
        x, y, radius_x, radius_y = to_pixels(*map(value.get, ("x", "y", "radiusX", "radiusY")))
        return get_ellipse_bounds(x, y, radius_x, radius_y, degrees)
    if "height" in value:
        left, top, width, height = to_pixels(*map(value.get, ("x", "y", "width", "height")))
        return get_rotated_bounds((left, top, left + width, top + height), degrees, pivot_xy=(left, top))
    return None
