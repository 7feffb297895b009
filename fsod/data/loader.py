"""Reading and merging datasets. Every image is used, counted in a warning, or named in an error."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from fsod.config.validation import parse_option
from fsod.data.formats.builder import DatasetBuilder
from fsod.data.formats.files import get_relative_name, get_stem
from fsod.data.formats.prelabels import REVIEWED_FLAG, find_unreviewed_files
from fsod.data.formats.registry import READERS, describe_unsupported_format, detect_format, has_annotation_files
from fsod.enums import Unlabelled
from fsod.errors import InputError, raise_if_errors
from fsod.media.sources import is_video_file, list_files
from fsod.records.run import PREDICTIONS_FILE
from fsod.structures.dataset import SPLIT_NAMES, Dataset, remap_labels
from fsod.utils.paths import PathLike, PathsLike, get_dataset_root, require_existing_paths, to_path_list

MAX_MISSING_LABEL_FRACTION = 0.2  # of a split's images, up to which a missing label file means background
MAX_MISSING_LISTED_FRACTION = 0.5  # the same for an image list, as CVAT writes it
_ANNOTATION_SUFFIXES = (".txt", ".json", ".xml")
_MAX_DIRECTORIES_NAMED = 10


def read_dataset(data: PathLike, *, strict: bool = True, unlabelled: str | None = None) -> Dataset:
    """Return the dataset in a directory, or that of an annotation or YAML file. No image is decoded.

    With `strict=False`, errors are returned in `Dataset.errors` and not raised. `unlabelled` is "skip" or "background",
    for images with no label file; by default it follows the layout.
    """
    require_existing_paths(data)
    unlabelled_policy, root = parse_option("unlabelled", unlabelled, Unlabelled | None), get_dataset_root(data)
    _reject_prediction_output(root)
    try:
        listing = list_files(root)
        unreviewed = find_unreviewed_files(listing)
        for suffix in (".txt", ".json"):
            listing.by_suffix[suffix] = [path for path in listing.by_suffix[suffix] if path not in unreviewed]
        builder = DatasetBuilder(dataset := Dataset(root, "labelme"), listing, ignored_paths=unreviewed)
        try:
            dataset.format, paths = detect_format(Path(os.path.abspath(data)), listing)
        except InputError:
            if not unreviewed or has_annotation_files(listing):
                raise
            paths = []
        READERS[dataset.format].read_annotations(builder, paths)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    _skip_unreviewed_images(builder)
    _apply_unlabelled_policy(builder, unlabelled_policy)
    _count_unused_files(builder)

    split_names = [name for name in SPLIT_NAMES if name in dataset.splits]
    dataset.splits = {name: sorted(dataset.splits[name], key=lambda sample: sample.name) for name in split_names}
    if not dataset.splits and not dataset.errors:
        message = "no labelled images found" if listing.images else "no images found"
        builder.add_error(root, describe_unsupported_format(listing.by_suffix) or message)
    if strict:
        raise_if_errors(dataset.errors)
    return dataset


def read_merged_dataset(data: PathsLike, *, strict: bool = True, unlabelled: str | None = None) -> Dataset:
    """Return one or more datasets as one. Classes are matched by name, ignoring case if there is no exact match."""
    datasets = [read_dataset(path, strict=strict, unlabelled=unlabelled) for path in to_path_list(data)]
    if len(datasets) == 1:
        return datasets[0]
    root = Path(os.path.commonpath([dataset.root for dataset in datasets]))
    merged = Dataset(root, "+".join(dict.fromkeys(dataset.format for dataset in datasets)))
    canonical_names = []
    for dataset in datasets:
        unmatched = {name.casefold(): name for name in merged.classes if name not in dataset.classes}
        canonical_names.append(
            [name if name in merged.classes else unmatched.pop(name.casefold(), name) for name in dataset.classes]
        )
        merged.classes += [name for name in canonical_names[-1] if name not in merged.classes]

    merged_paths: set[str] = set()
    for dataset, names in zip(datasets, canonical_names, strict=True):
        paths = {sample.path for sample in dataset.samples}
        if repeated_paths := merged_paths & paths:
            raise InputError(f"{min(repeated_paths)} is in more than one DATA argument; pass each dataset once")
        merged_paths |= paths
        unlisted = (label for label, name in enumerate(merged.classes) if name not in names)
        unannotated_labels = frozenset(unlisted if dataset.has_class_list else ())
        for split, samples in dataset.splits.items():
            merged.splits.setdefault(split, []).extend(
                replace(sample, name=get_relative_name(sample.path, root), unannotated_labels=unannotated_labels)
                for sample in remap_labels(samples, names, merged.classes)
            )
        merged.errors += dataset.errors
        merged.warning_counts += dataset.warning_counts
    merged.splits = {split: merged.splits[split] for split in SPLIT_NAMES if split in merged.splits}
    return merged


def _reject_prediction_output(root: Path) -> None:
    if (root / PREDICTIONS_FILE).is_file():
        with (root / PREDICTIONS_FILE).open("rb") as file:
            if file.read(12).startswith(b'[\n{"image"'):
                raise InputError(
                    f"{root} is the output of `fsod predict`, whose images have boxes drawn on them; "
                    "for pre-labels, use `fsod suggest --model MODEL --out DIR`"
                )


def _skip_unreviewed_images(builder: DatasetBuilder) -> None:
    stems = set(map(get_stem, builder.ignored_paths))
    unreviewed = {path for _, path in builder.unlabelled if stems and get_stem(path) in stems}
    builder.unlabelled = [(split, path) for split, path in builder.unlabelled if path not in unreviewed]
    builder.accounted_images |= unreviewed
    builder.add_warning("images with unreviewed pre-labels skipped", len(unreviewed))
    if stems and not builder.dataset.splits:
        fix = f"tick the flag `{REVIEWED_FLAG}` of each image in LabelMe, or add Label Studio's JSON export"
        builder.add_error(builder.dataset.root, f"all annotations are unreviewed pre-labels; {fix}")


def _apply_unlabelled_policy(builder: DatasetBuilder, policy: Unlabelled | None) -> None:
    """By default, a missing label file means background in a YOLO export with splits or lists, and else unlabelled."""
    dataset, missing_counts = builder.dataset, Counter(split or "train" for split, _ in builder.unlabelled)
    is_export = builder.lists_images or {*dataset.splits, *missing_counts} - {"train"}
    if policy is None and dataset.format == "yolo" and is_export:
        policy = Unlabelled.BACKGROUND
        max_fraction = MAX_MISSING_LISTED_FRACTION if builder.lists_images else MAX_MISSING_LABEL_FRACTION
        for split, count in missing_counts.items():
            total = count + len(dataset.splits.get(split, []))
            if count > max_fraction * total:
                builder.add_error(
                    dataset.root,
                    f"{count} of the {total} {split} images have no label file; pass `--unlabelled background` if they "
                    "contain no objects, or `--unlabelled skip` if they are not labelled yet",
                )
    if policy is Unlabelled.BACKGROUND:
        builder.add_warning("images with no label file used as background", len(builder.unlabelled))
        for split_name, path in builder.unlabelled:
            builder.add_sample(split_name, path, [])
    else:
        builder.add_warning("unlabelled images skipped", len(builder.unlabelled))
        builder.accounted_images.update(path for _, path in builder.unlabelled)


def _count_unused_files(builder: DatasetBuilder) -> None:
    dataset, listing = builder.dataset, builder.listing
    used_paths = builder.accounted_images.union(sample.path for sample in dataset.samples)
    unused_paths = (path for path in listing.images if path not in used_paths)
    counts = Counter(get_relative_name(os.path.dirname(path), dataset.root) for path in unused_paths)
    for rank, (directory, count) in enumerate(counts.most_common()):
        location = f"`{directory}`" if rank < _MAX_DIRECTORIES_NAMED else "other directories"
        builder.add_warning(f"images in {location} that no split or annotation refers to skipped", count)
    builder.add_warning("directories of runs, reports or predictions skipped", len(listing.output_directories))
    builder.add_warning("directories skipped (Permission denied)", len(listing.unreadable_directories))
    other_paths = (
        path for suffix, paths in listing.by_suffix.items() if suffix not in _ANNOTATION_SUFFIXES for path in paths
    )
    builder.add_warning("videos skipped", sum(map(is_video_file, other_paths)))
