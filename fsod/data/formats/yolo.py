"""The YOLO reader: `data.yaml`, class lists and splits. `yolo_labels` parses the label files."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from fsod.data.formats import files
from fsod.data.formats.builder import MAX_CLASSES, DatasetBuilder
from fsod.data.formats.yolo_labels import (
    CLASS_LAST_ERROR,
    CLASS_LIST_FILES,
    LabelFileIndex,
    LabelParser,
    is_class_last,
    read_first_row,
)
from fsod.errors import InputError
from fsod.media.sources import FileListing, list_files
from fsod.utils.files import read_bytes, read_list_file, read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 32
_CONFIG_KEYS = ("names", "nc", "path", "kpt_shape")
_DATASET_YAML = re.compile(rb"""\bnames["']?\s*:|\A(?=.*\bnc["']?\s*:)(?=.*\btrain["']?\s*:)""", re.DOTALL)
_YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")


def find_config_files(listing: FileListing) -> list[str]:
    """Return the dataset YAML files or, if there are none, the plain class lists."""
    yaml_paths = listing.by_suffix[".yaml"] + listing.by_suffix[".yml"]
    return [path for path in yaml_paths if _DATASET_YAML.search(read_bytes(path))] or _find_class_lists(listing)


def find_label_file(listing: FileListing) -> str | None:
    """Return the first text file that starts with a label row, or None."""
    return next(filter(read_first_row, listing.by_suffix[".txt"]), None)


def read_annotations(builder: DatasetBuilder, paths: list[str]) -> None:
    """Add the classes and images of the dataset that the config files describe to `builder`."""
    listing = builder.listing
    if not paths:
        if (label_path := find_label_file(listing)) and is_class_last(read_first_row(label_path)):
            raise InputError(f"{label_path}: {CLASS_LAST_ERROR}")
        raise InputError(
            f"{builder.dataset.root}: YOLO labels need class names; add a data.yaml, classes.txt or obj.names"
        )
    config_path, config = paths[0], _read_config(paths[0])
    for path in paths[1:]:
        if _read_config(path) != config:
            raise InputError(f"{config_path} and {path} describe the dataset differently; pass one of them as DATA")
    if "names" not in config:
        config["names"] = _find_fallback_names(builder, config)
    builder.set_classes(_parse_class_names(config, config_path), config_path)

    split_entries = {key: config[key] for key in config if key not in _CONFIG_KEYS and config[key] not in _YAML_NULLS}
    split_entries = split_entries or _find_split_lists(listing.by_suffix[".txt"])
    splits = _resolve_splits(builder, split_entries, config, config_path)
    if not split_entries:
        for path in listing.images:
            splits[builder.infer_split(path)].append(path)

    index, parser = LabelFileIndex(builder), LabelParser(builder, has_keypoints="kpt_shape" in config)
    for split, image_paths in splits.items():
        for image_path in dict.fromkeys(image_paths):
            if label_path := index.claim_label_file(image_path):
                builder.add_sample(split, image_path, parser.read_boxes(label_path))
            else:
                builder.unlabelled.append((split, image_path))
    index.report_orphans(has_split_entries=bool(split_entries))


def _find_class_lists(listing: FileListing) -> list[str]:
    paths = (path for suffix in (".txt", ".names", ".labels") for path in listing.by_suffix[suffix])
    return [path for path in paths if os.path.basename(path).lower() in CLASS_LIST_FILES]


def _find_fallback_names(builder: DatasetBuilder, config: dict[str, Any]) -> list[str] | None:
    """For a YAML file without `names`, use a class list, or else the numbers up to `nc`."""
    if class_lists := _find_class_lists(builder.listing):
        return _read_config(class_lists[0])["names"]
    if not re.fullmatch(r"[0-9]{1,9}", class_count := str(config.get("nc"))):
        return None
    builder.add_warning("unnamed classes named by their index", int(class_count))
    return [str(label) for label in range(min(int(class_count), MAX_CLASSES + 1))]


def _read_config(path: str) -> dict[str, Any]:
    if not path.lower().endswith((".yaml", ".yml")):
        return {"names": [line.strip() for line in read_text(path).rstrip().splitlines()]}
    text = read_text(path, MAX_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH:
                raise InputError(f"{path}: the YAML is nested deeper than the limit of {MAX_YAML_DEPTH}")
        config = yaml.load(text, yaml.BaseLoader)  # every scalar stays a string, including classes named `no` or `007`
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path}: expected a mapping with `names`")
    config = {key: value for key, value in config.items() if key in _CONFIG_KEYS or _is_split_entry(key, value)}
    for key, value in config.items():
        if not all(isinstance(item, str) for item in (value.values() if isinstance(value, dict) else value)):
            raise InputError(f"{path}: `{key}` must contain strings, not nested collections")
    return config


def _is_split_entry(key: str, value: Any) -> bool:
    """CVAT writes a subset with any name as `NAME: NAME.txt`."""
    return bool(files.parse_split(key)) or (isinstance(value, str) and os.path.basename(value) == f"{key}.txt")


def _parse_class_names(config: dict[str, Any], path: str) -> list[str]:
    names = config.get("names")
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise InputError(f"{path}: the keys of `names` must be the integers from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not names:
        raise InputError(f"{path}: expected `names`, a list or mapping of class names")
    if config.get("nc", "") not in (str(len(names)), *_YAML_NULLS):
        raise InputError(f"{path}: `nc` is {config['nc']}, but `names` has {len(names)} entries; correct `nc`")
    return [name.strip() for name in names]


def _find_split_lists(text_paths: list[str]) -> dict[str, Any]:
    """Darknet and CVAT write splits as image lists, such as `train.txt`, that no YAML file refers to."""
    stems = {path: files.get_stem(path) for path in text_paths}
    split_lists = {stem: path for path, stem in stems.items() if files.parse_split(stem) and _is_image_list(path)}
    directories = {os.path.dirname(path) for path in split_lists.values()}
    sibling_lists = [path for path in text_paths if os.path.dirname(path) in directories and _is_image_list(path)]
    return {files.get_stem(path): path for path in sibling_lists} | split_lists


def _is_image_list(path: str) -> bool:
    return not read_first_row(path) and any(files.has_image_suffix(line) for _, line in read_list_file(path)[:1])


def _resolve_splits(
    builder: DatasetBuilder, split_entries: dict[str, Any], config: dict[str, Any], config_path: str
) -> defaultdict[str | None, list[str]]:
    """Return split -> image paths."""
    config_directory = Path(config_path).parent
    declared_root = config_directory / str(config.get("path", "")).replace("\\", "/")
    directories = list(dict.fromkeys([*filter(os.path.isdir, [declared_root]), config_directory, builder.dataset.root]))
    references = [
        (key, reference)
        for key, value in split_entries.items()
        for reference in ([value] if isinstance(value, str) else value)
    ]
    # If one relative path resolves as written, another that does not is missing, and must not match by its suffix.
    is_layout_intact = any(
        files.is_nested_relative(reference) and files.exists_as_written(reference, directories)
        for _, reference in references
    )

    splits: defaultdict[str | None, list[str]] = defaultdict(list)
    for key, reference in references:
        try:
            try_suffixes = not (is_layout_intact and files.is_nested_relative(reference))
            path = files.resolve_reference(reference, directories, try_suffixes)
        except InputError as error:
            if reference in ("../valid/images", "../test/images"):  # Roboflow lists splits that it did not export
                builder.add_warning(f"`{key}` splits that the YAML lists but the export lacks")
            else:
                builder.add_error(f"{config_path}: `{key}`", error)
            continue
        if not files.exists_as_written(reference, directories):
            builder.add_warning(f"`{reference}` resolved to `{files.get_relative_name(path, builder.dataset.root)}`")
        is_list = os.path.isfile(path) and not files.has_image_suffix(path)
        builder.lists_images |= is_list
        image_paths = _read_image_list(builder, path, directories) if is_list else list_files(path).images
        splits[files.parse_split(key)] += image_paths
    if other_subsets := splits.pop(None, []):  # their images are trained on, unless a named split has them
        assigned = {path for paths in splits.values() for path in paths}
        splits["train"] += [path for path in other_subsets if path not in assigned]
    return splits


def _read_image_list(builder: DatasetBuilder, list_path: str, directories: list[Path]) -> list[str]:
    image_paths = []
    directories = list(dict.fromkeys([Path(list_path).parent, *directories]))
    resolved_directories: dict[str, str] = {}  # a cache, because a list may have 100,000 lines
    for number, line in read_list_file(list_path):
        directory, _, name = line.replace("\\", "/").rpartition("/")
        path = os.path.join(resolved_directories.get(directory, ""), name)
        try:
            if directory not in resolved_directories or not os.path.exists(path):
                path = files.resolve_reference(line, directories)
                resolved_directories[directory] = os.path.dirname(path)
            image_paths.append(path)
        except InputError as error:
            builder.add_error(f"{list_path}:{number}", error)
    return image_paths
