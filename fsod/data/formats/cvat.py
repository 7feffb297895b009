"""The CVAT XML reader, for image and video tasks."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from fsod.data.formats.builder import DatasetBuilder, parse_floats, resolve_image_size
from fsod.data.formats.files import ImageIndex
from fsod.structures.boxes import Box, get_ellipse_bounds, get_polygon_bounds, get_rotated_bounds
from fsod.utils.files import MAX_INDEX_FILE_BYTES, read_xml


def matches_format(path: str, content: bytes) -> bool:
    """Return whether the file looks like CVAT XML."""
    return b"<annotations" in content


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the annotation files to `builder`."""
    index, declared_names = ImageIndex(builder.listing.images), []
    for path in paths:
        root = read_xml(path, MAX_INDEX_FILE_BYTES)
        declared_names += [(name.text or "").strip() for name in root.iterfind("meta/*/labels/label/name")]
        frames = _convert_tracks_to_images(root, builder.listing.images, Path(path).parent)
        for entry in [*root.iterfind("image"), *frames]:
            with builder.collect_errors(f"{path}: image {entry.get('name')}"):
                subset = entry.get("subset", "")
                split = builder.infer_annotation_split(path, subset)
                image_path = index.find_image("/".join(filter(None, [subset, entry.get("name")])), path, split)
                builder.claim_image(image_path, path)
                size_wh = resolve_image_size(image_path, entry.get("width"), entry.get("height"))
                boxes = [box for shape in entry for box in _parse_shape(builder, shape, size_wh)]
                builder.add_sample(split, image_path, boxes, size_wh)
    builder.finalize_classes(list(dict.fromkeys(declared_names)))


def _convert_tracks_to_images(root: Element, image_paths: list[str], task_directory: Path) -> list[Element]:
    """Return one `<image>` element per frame of a video task, named as CVAT exports the frames."""
    images: dict[tuple[str, str], Element] = {}

    def get_image(subset: str, frame: str) -> Element:
        name = f"frame_{frame.zfill(6)}.png"
        return images.setdefault((subset, name), Element("image", name=name, subset=subset))

    for track in root.iterfind("track"):
        for shape in track:
            shape.set("label", track.get("label", ""))
            if shape.get("outside") != "1":
                get_image(track.get("subset", ""), shape.get("frame", "")).append(shape)
    if root.find("image") is None:  # an exported frame that no track visits has no object
        subsets = {track.get("subset", "") for track in root.iterfind("track")}
        subsets |= {subset.text or "" for subset in root.iterfind("meta/project/tasks/task/subset")}
        for path in map(Path, image_paths):
            if (match := re.fullmatch(r"frame_(\d{6,})", path.stem)) and path.is_relative_to(task_directory):
                subset = next((name for name in reversed(path.parts) if name in subsets), "")
                if subset or subsets <= {""}:
                    get_image(subset, match[1])
    return list(images.values())


def _parse_shape(builder: DatasetBuilder, shape: Element, size_wh: tuple[int, int]) -> list[Box]:
    def parse_attributes(*names: str) -> list[float]:
        return parse_floats(shape.get(name, name) for name in names)

    (degrees,) = parse_floats([shape.get("rotation", 0)])
    match shape.tag:
        case "box":
            left, top, right, bottom = parse_attributes("xtl", "ytl", "xbr", "ybr")
            corners = get_rotated_bounds((left, top, right, bottom), degrees)
        case "polygon":
            corners = get_polygon_bounds(parse_floats(re.split("[,;]", shape.get("points", ""))))
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            corners = left, top, left + width, top + height
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            corners = get_ellipse_bounds(x, y, radius_x, radius_y, degrees)
        case _:
            builder.add_warning(f"`{shape.tag}` annotations without a box skipped")
            return []
    return builder.make_named_boxes(shape.get("label"), corners, size_wh)
