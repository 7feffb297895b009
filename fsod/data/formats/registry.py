"""The readers by format name, and format detection."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from fsod.data.formats import coco, cvat, label_studio, labelme, voc, yolo
from fsod.data.formats.files import get_stem
from fsod.errors import InputError
from fsod.media.sources import FileListing
from fsod.utils.files import MAX_INDEX_FILE_BYTES, read_bytes

READERS = {"labelme": labelme, "label-studio": label_studio, "coco": coco, "cvat": cvat, "voc": voc, "yolo": yolo}
_FORMATS_BY_SUFFIX = {".json": ("labelme", "label-studio", "coco"), ".xml": ("cvat", "voc")}
_PER_IMAGE_FORMATS = {"labelme", "voc"}
_YOLO_CONFIG_SUFFIXES = (".yaml", ".yml", ".txt", ".names")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
# The suffix, a pattern for the start of the file, and the name of the format.
_UNSUPPORTED_FORMATS = [
    (".json", rb'"shape_attributes"|"_via_', "VGG Image Annotator (VIA) JSON"),
    (".json", rb'"coordinates"', "CreateML JSON"),
    (".json", rb'"geometryType"|"classTitle"', "Supervisely JSON"),
    (".json", rb'"annotation_id"|(?s:\A(?!.*"predictions").*"original_width")', "Label Studio's JSON-MIN"),
    (".ndjson", rb'"class_names"', "Ultralytics NDJSON"),
    (".ndjson", rb'"data_row"', "Labelbox NDJSON"),
    (".ndjson", rb"", "NDJSON"),
    (".jsonl", rb"", "JSON Lines"),
    (".manifest", rb"", "a SageMaker Ground Truth manifest"),
    (".csv", rb"(?i)x_?min|bbox|region_shape|x1|\.(jpe?g|png)", "a CSV table of boxes"),
    (".tfrecord", rb"", "TFRecord"),
    (".parquet", rb"", "Parquet"),
    (".txt", rb"\A\S+\.(jpe?g|png) \d+,\d+,\d+,\d+,\d+", "a YOLO Keras list"),
    (".txt", rb"\A[A-Za-z]\S*( -?[\d.]+){14}", "KITTI"),
    (".txt", rb"(?m)^(-?[\d.]+ ){8}[A-Za-z]\S* \d", "DOTA"),
]


def detect_format(path: Path, listing: FileListing) -> tuple[str, list[str]]:
    """Return the format name and the annotation or config files of a dataset, given its directory or one such file."""
    paths_by_format = _group_annotation_files(listing)
    if not path.is_dir():
        return _detect_file_format(path, paths_by_format)
    config_paths = yolo.find_config_files(listing)
    if yolo.find_label_file(listing) or (config_paths and not paths_by_format):
        paths_by_format["yolo"] = config_paths
    if not paths_by_format:
        message = f"{path}: no YOLO, COCO JSON, Pascal VOC, LabelMe, CVAT or Label Studio annotations found"
        raise InputError(describe_unsupported_format(listing.by_suffix) or message)
    if len(paths_by_format) > 1:
        choices = (
            f"{paths[0] if paths else 'its classes.txt'} ({name.upper()})" for name, paths in paths_by_format.items()
        )
        raise InputError(f"{path} has annotations in several formats; pass {' or '.join(choices)} as DATA")
    return next(iter(paths_by_format.items()))


def has_annotation_files(listing: FileListing) -> bool:
    """Return whether any file has annotations in a supported format."""
    return bool(_group_annotation_files(listing) or yolo.find_label_file(listing))


def describe_unsupported_format(paths_by_suffix: Mapping[str, list[str]]) -> str | None:
    """Return an error message if one of the files is in a known but unsupported format."""
    for suffix, pattern, name in _UNSUPPORTED_FORMATS:
        for path in paths_by_suffix.get(suffix, [])[:20]:
            with open(path, "rb") as file:
                if re.search(pattern, file.read(2**16)):
                    formats = "JSON" if "Label Studio" in name else "YOLO, COCO JSON or Pascal VOC"
                    return f"{path} is {name}, which is not supported; export it as {formats}"
    archives = [path for suffix in _ARCHIVE_SUFFIXES for path in paths_by_suffix.get(suffix, [])]
    return f"{archives[0]} is an archive; extract it, and pass the directory as DATA" if archives else None


def _group_annotation_files(listing: FileListing) -> dict[str, list[str]]:
    """Return format name -> JSON or XML files."""
    paths_by_format = defaultdict(list)
    for suffix, formats in _FORMATS_BY_SUFFIX.items():
        unrecognized = []
        for path in listing.by_suffix[suffix]:
            content = read_bytes(path, MAX_INDEX_FILE_BYTES)
            if format_name := next((name for name in formats if READERS[name].matches_format(path, content)), None):
                paths_by_format[format_name].append(path)
            else:
                unrecognized.append(path)
        # An unrecognizable file with an image's name is corrupt. The reader must report it, and not skip the image.
        image_stems = set(map(get_stem, listing.images)) if unrecognized else set()
        for format_name in paths_by_format.keys() & _PER_IMAGE_FORMATS.intersection(formats):
            paths_by_format[format_name] += [path for path in unrecognized if get_stem(path) in image_stems]
    return paths_by_format


def _detect_file_format(path: Path, paths_by_format: dict[str, list[str]]) -> tuple[str, list[str]]:
    suffix = path.suffix.lower()
    if suffix in _YOLO_CONFIG_SUFFIXES:
        return "yolo", [str(path)]
    for format_name, paths in paths_by_format.items():
        if str(path) in paths:
            return format_name, paths if format_name in _PER_IMAGE_FORMATS else [str(path)]
    if message := describe_unsupported_format({suffix: [str(path)]}):
        raise InputError(message)
    if suffix not in _FORMATS_BY_SUFFIX:
        raise InputError(f"{path}: DATA must be a directory, or its YAML, class list, JSON or XML file")
    return _FORMATS_BY_SUFFIX[suffix][-1], [str(path)]  # that reader reports what is wrong with the file
