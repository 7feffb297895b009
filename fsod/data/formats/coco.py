"""The COCO JSON reader: one file per split, or one for all images."""

import os
import re
from typing import Any

from fsod.data.formats.builder import DatasetBuilder, parse_floats, resolve_image_size
from fsod.data.formats.files import ImageIndex
from fsod.errors import InputError
from fsod.media.image import read_image_size
from fsod.structures.boxes import Box, Corners, get_polygon_bounds, get_rotated_bounds
from fsod.utils.files import read_json

type _Entry = dict[str, Any]
type _Document = dict[str, list[_Entry]]

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_LIST_KEY = re.compile(rb'"(?:images|annotations)"\s*:\s*\[')


def matches_format(path: str, content: bytes) -> bool:
    """Return whether the file looks like COCO detection annotations, even if it is malformed."""
    is_list = content[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    is_other_task = os.path.basename(path).startswith(_OTHER_TASK_PREFIXES)
    return not is_list and not is_other_task and bool(_LIST_KEY.search(content))


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the annotation files to `builder`."""
    documents = {path: _read_document(path) for path in paths}
    builder.set_classes(_collect_class_names(list(documents.values())), paths[0])
    labels = {name: label for label, name in enumerate(builder.dataset.classes)}
    index = ImageIndex(builder.listing.images)
    for path, document in documents.items():
        split = builder.infer_annotation_split(path)
        has_oriented_boxes = _may_have_oriented_boxes(document)
        images: dict[str, tuple[str, tuple[int, int], list[Box]] | None] = {}  # None for an invalid entry
        for entry in document["images"]:
            image_id = _normalize_id(entry.get("id"))
            try:
                if image_id in images:
                    raise InputError("this id is used twice")
                images[image_id] = None
                if not isinstance(entry.get("file_name"), str):
                    raise InputError(f"expected a file_name, got {entry.get('file_name')!r}")
                image_path = index.find_image(entry["file_name"], path, split)
                builder.claim_image(image_path, path, split)
                image_wh = resolve_image_size(image_path, entry.get("width"), entry.get("height"))
                if has_oriented_boxes and read_image_size(image_path) == image_wh[::-1]:
                    image_wh = image_wh[::-1]
                images[image_id] = image_path, image_wh, []
            except InputError as error:
                builder.add_error(f"{path}: image {image_id}", error)

        names_by_id = _map_category_names(document, path)
        for position, entry in enumerate(document["annotations"]):
            try:
                if (image_id := _normalize_id(entry.get("image_id"))) not in images:
                    raise InputError(f"there is no image with id {image_id}")
                if (category_id := _normalize_id(entry.get("category_id"))) not in names_by_id:
                    raise InputError(f"there is no category with id {category_id}")
                if image := images[image_id]:
                    _, size_wh, boxes = image
                    boxes += _parse_annotation(builder, entry, labels[names_by_id[category_id]], size_wh)
            except InputError as error:
                builder.add_error(f"{path}: annotation {entry.get('id', position)}", error)
        for image_path, size_wh, boxes in filter(None, images.values()):
            builder.add_sample(split, image_path, boxes, size_wh)


def _read_document(path: str) -> _Document:
    document = read_json(path)
    for key in ("images", "annotations", "categories"):
        entries = document.get(key) if isinstance(document, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"{path}: not a COCO file: `{key}` must be a list of objects")
    return document


def _may_have_oriented_boxes(document: _Document) -> bool:
    """Label Studio states a photo's size before its EXIF rotation, but its boxes after it."""
    if "Label Studio" in str(document.get("info")):
        return True
    sizes = {_normalize_id(entry.get("id")): (entry.get("width"), entry.get("height")) for entry in document["images"]}
    for entry in document["annotations"]:
        match entry.get("bbox"), sizes.get(_normalize_id(entry.get("image_id"))):
            case [int() | float(), int() | float(), int() | float(), int() | float()] as bbox, (
                int(width),
                int(height),
            ):
                right, bottom = bbox[0] + bbox[2] - 2, bbox[1] + bbox[3] - 2
                if (right > width or bottom > height) and right <= height and bottom <= width:
                    return True
    return False


def _normalize_id(value: Any) -> str:
    """Tools write the same id as 7, "7" or 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _get_name(category: _Entry) -> str:
    name = category.get("name")
    return "" if name is None else str(name).strip()


def _map_category_names(document: _Document, path: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for category in document["categories"]:
        if names.setdefault(_normalize_id(category.get("id")), _get_name(category)) != _get_name(category):
            raise InputError(f"{path}: two categories have the id {category.get('id')}; ids must be unique")
    return names


def _collect_class_names(documents: list[_Document]) -> list[str]:
    """Return the categories in id order, without the unused supercategory that Roboflow adds."""
    names = []
    for document in documents:
        used_ids = {_normalize_id(entry.get("category_id")) for entry in document["annotations"]}
        supercategories = {str(category.get("supercategory")) for category in document["categories"]}
        for category in sorted(document["categories"], key=lambda entry: _normalize_id(entry.get("id")).zfill(20)):
            name = _get_name(category)
            is_supercategory = name in supercategories and category.get("supercategory") != name
            if _normalize_id(category.get("id")) in used_ids or not is_supercategory:
                names.append(name)
    return list(dict.fromkeys(names))


def _parse_annotation(builder: DatasetBuilder, entry: _Entry, label: int, size_wh: tuple[int, int]) -> list[Box]:
    bbox, polygon_bounds = entry.get("bbox"), _get_segmentation_bounds(entry.get("segmentation"))
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, box_width, box_height = parse_floats(bbox)
        corners = x, y, x + box_width, y + box_height
        if polygon_bounds:
            # COCO defines the box as the polygon's bounds, but some converters write a wrong box for a valid polygon.
            left, top, right, bottom = polygon_bounds
            error_px = max(abs(actual - expected) for actual, expected in zip(corners, polygon_bounds, strict=True))
            if error_px > 2 + 0.1 * max(right - left, bottom - top):
                builder.add_warning("boxes that contradict their polygon replaced by its bounds")
                corners = polygon_bounds
        elif isinstance(attributes := entry.get("attributes"), dict) and attributes.get("rotation"):
            corners = get_rotated_bounds(corners, parse_floats([attributes["rotation"]])[0])  # CVAT stores it unrotated
    elif polygon_bounds and not bbox:
        corners = polygon_bounds
    else:
        raise InputError(f"expected `bbox` to be [x, y, width, height], got {bbox!r:.60}")

    (left, top, right, bottom), (width, height) = corners, size_wh
    if 0 < right - left < 1 and 0 < bottom - top < 1 and max(right, bottom) < 2 < min(size_wh):
        raise InputError(f"`bbox` {bbox} looks normalized; COCO boxes are in pixels")
    is_crowd = entry.get("iscrowd") in (1, "1")
    return builder.make_boxes(label, left / width, top / height, right / width, bottom / height, is_crowd)


def _get_segmentation_bounds(polygons: Any) -> Corners | None:
    if not (
        isinstance(polygons, list)
        and polygons
        and all(isinstance(polygon, list) and len(polygon) >= 6 for polygon in polygons)
    ):
        return None
    xy_values = parse_floats(value for polygon in polygons for value in polygon)
    return get_polygon_bounds(xy_values) if max(xy_values) > 1 else None  # a normalized polygon is not comparable
