"""The LabelMe and X-AnyLabeling reader: one JSON file per image."""

import math
from collections import defaultdict
from typing import Any, NotRequired, TypedDict

from pydantic import TypeAdapter

from fsod.data.formats.builder import DatasetBuilder, parse_floats, resolve_image_size, validate_structure
from fsod.data.formats.files import ImageIndex
from fsod.structures.boxes import Box, get_polygon_bounds
from fsod.utils.files import read_json

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")  # for LabelMe's segmentation masks


class _Shape(TypedDict):
    label: str | int | None
    points: list[tuple[Any, Any]]
    shape_type: NotRequired[str | None]
    group_id: NotRequired[Any]


class _Document(TypedDict):
    imagePath: str | None
    imageWidth: NotRequired[Any]
    imageHeight: NotRequired[Any]
    shapes: list[_Shape]


_DOCUMENT_ADAPTER = TypeAdapter(_Document)


def matches_format(path: str, content: bytes) -> bool:
    """Return whether the file looks like a LabelMe annotation."""
    return b'"shapes"' in content and b'"imagePath"' in content


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the annotation files to `builder`."""
    images = builder.listing.images
    index = ImageIndex(images)
    for path in paths:
        with builder.collect_errors(path):
            document, split = validate_structure(read_json(path), _DOCUMENT_ADAPTER), builder.infer_split(path)
            image_path = index.find_sidecar_image(document["imagePath"] or "", path, split)
            builder.claim_image(image_path, path)
            size_wh = resolve_image_size(image_path, document.get("imageWidth"), document.get("imageHeight"))
            builder.add_sample(split, image_path, _parse_shapes(builder, path, document["shapes"], size_wh), size_wh)
    builder.unlabelled += [(builder.infer_split(path), path) for path in images if path not in builder.accounted_images]
    builder.finalize_classes([name for name in builder.read_class_list() if name not in _RESERVED_LABELS])


def _parse_shapes(builder: DatasetBuilder, path: str, shapes: list[_Shape], size_wh: tuple[int, int]) -> list[Box]:
    """Polygons with the same class and `group_id` form one object."""
    points_by_object: defaultdict[tuple[str, object], list[float]] = defaultdict(list)
    for number, shape in enumerate(shapes, 1):
        with builder.collect_errors(f"{path}: shape {number}"):
            shape_type = shape.get("shape_type") or "polygon"
            if shape_type in _SHAPES_WITHOUT_AREA:
                builder.add_warning("point and line annotations skipped")
                continue
            if shape["label"] in _RESERVED_LABELS:
                builder.add_warning(f"shapes with LabelMe's reserved label `{shape['label']}` skipped")
                continue
            points = parse_floats(value for point in shape["points"] for value in point)
            if shape_type == "circle" and len(points) == 4:
                (x, y), radius = points[:2], math.hypot(points[2] - points[0], points[3] - points[1])
                points = [x - radius, y - radius, x + radius, y + radius]
            is_grouped = shape_type == "polygon" and shape.get("group_id") is not None
            corners = get_polygon_bounds(points)
            object_name = f"group {shape['group_id']}" if is_grouped else f"shape {number}"
            points_by_object[object_name, shape["label"]] += corners
    boxes = []
    for (location, name), points in points_by_object.items():
        with builder.collect_errors(f"{path}: {location}"):
            boxes += builder.make_named_boxes(name, get_polygon_bounds(points), size_wh)
    return boxes
