"""The Pascal VOC reader: one XML file per image."""

import os
from collections import Counter, defaultdict
from xml.etree.ElementTree import Element

from fsod.data.formats.builder import DatasetBuilder, parse_floats, resolve_image_size
from fsod.data.formats.files import ImageIndex, get_stem, has_image_suffix, parse_split
from fsod.errors import InputError
from fsod.structures.boxes import Box, get_rotated_bounds
from fsod.utils.files import read_list_file, read_xml

type _SplitsByName = dict[str, list[str | None]]


def matches_format(path: str, content: bytes) -> bool:
    """Return whether the file looks like a VOC annotation. CVAT's root element is `<annotations>`."""
    return b"<annotation" in content and b"<annotations" not in content


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the annotation files to `builder`."""
    index, image_sets = ImageIndex(builder.listing.images), _read_image_sets(builder.listing.by_suffix[".txt"])

    def get_splits(path: str) -> list[str | None]:
        return _look_up_splits(path, image_sets) if image_sets else [builder.infer_split(path)]

    for path in paths:
        with builder.collect_errors(path):
            root = read_xml(path)
            if root.tag != "annotation":
                continue
            file_name = (root.findtext("filename") or "").strip()
            image_path = index.find_sidecar_image(file_name, path, builder.infer_split(path))
            builder.claim_image(image_path, path)
            size_wh = resolve_image_size(image_path, root.findtext("size/width"), root.findtext("size/height"))
            boxes = []
            for number, element in enumerate(root.iterfind("object"), 1):
                with builder.collect_errors(f"{path}: object {number}"):
                    boxes += _parse_object(builder, element, size_wh)
            splits = get_splits(path)
            builder.add_warning("annotations that are in no ImageSets list skipped", not splits)
            for split in splits:
                builder.add_sample(split, image_path, boxes, size_wh)
    unannotated = [path for path in builder.listing.images if path not in builder.accounted_images]
    builder.unlabelled += [(split, path) for path in unannotated for split in get_splits(path)]
    builder.finalize_classes(_read_label_map(builder) or builder.read_class_list())


def _parse_object(builder: DatasetBuilder, element: Element, size_wh: tuple[int, int]) -> list[Box]:
    name, bndbox = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or bndbox is None:
        raise InputError("expected <name> and <bndbox>")
    left, top, right, bottom = parse_floats(bndbox.findtext(tag, tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
    (degrees,) = parse_floats([element.findtext("attributes/attribute[name='rotation']/value") or 0])  # from CVAT
    return builder.make_named_boxes(name, get_rotated_bounds((left, top, right, bottom), degrees), size_wh)


def _read_image_sets(text_paths: list[str]) -> _SplitsByName:
    """Return the splits of each name in `ImageSets/Main`. Names retain their directories and have no suffix."""
    parent_names = {path: os.path.basename(os.path.dirname(path)).lower() for path in text_paths}
    list_paths = {get_stem(path).lower(): path for path in text_paths if parent_names[path] in ("main", "imagesets")}
    splits: defaultdict[str, list[str | None]] = defaultdict(list)
    for list_name, path in list_paths.items():
        if split := parse_split(list_name):
            for name in _read_listed_names(path):
                splits[name].append(split)
    for list_name, path in list_paths.items():
        is_split_or_class_list = parse_split(list_name.rpartition("_")[2]) or list_name.endswith("_trainval")
        if not is_split_or_class_list:
            splits.update({name: ["train"] for name in _read_listed_names(path) - splits.keys()})
    # A list may include directories, such as JPEGImages, that do not contain the XML files.
    stem_counts = Counter(name.rpartition("/")[2] for name in splits)
    return {stem: value for name, value in splits.items() if stem_counts[stem := name.rpartition("/")[2]] == 1} | splits


def _read_listed_names(path: str) -> set[str]:
    names = set()
    for _, line in read_list_file(path):
        *directories, name = line.replace("\\", "/").split("/")
        names.add("/".join([*directories, get_stem(name if has_image_suffix(name) else f"{name}.")]))
    return names


def _look_up_splits(path: str, image_sets: _SplitsByName) -> list[str | None]:
    """Return the splits of the longest suffix of `path` that is listed."""
    components = [*os.path.dirname(path).split(os.sep), get_stem(path)]
    suffixes = ("/".join(components[start:]) for start in range(len(components)))
    return next((image_sets[suffix] for suffix in suffixes if suffix in image_sets), [])


def _read_label_map(builder: DatasetBuilder) -> list[str]:
    """Return the class order of CVAT's `labelmap.txt`, without its unused `background` row."""
    for path in builder.listing.by_suffix[".txt"]:
        if os.path.basename(path) == "labelmap.txt":
            names = [line.rsplit(":", 3)[0] for _, line in read_list_file(path)]
            return [name for name in names if name != "background" or name in builder.labels_by_name]
    return []
