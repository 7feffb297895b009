"""`fsod.inspect`: the contents and the errors of a dataset."""

import itertools
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fsod.config.settings import Settings
from fsod.data.duplicates import DuplicateKind, find_duplicates
from fsod.data.integrity import verify_images, verify_task
from fsod.data.loader import read_merged_dataset
from fsod.data.sampler import SupportSampler
from fsod.data.scenes import SceneIds, find_scenes, find_shared_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.data.splits import ensure_query_split, get_predefined_splits, shuffle_by_name
from fsod.data.task import build_task, select_classes
from fsod.errors import InputError, format_count, raise_if_errors
from fsod.media.visualization import CONTACT_SHEET_TILE, draw_boxes, make_contact_sheet
from fsod.structures.dataset import Dataset, count_boxes, remap_labels
from fsod.utils.atomic import write_atomically
from fsod.utils.paths import PathLike, PathsLike, to_path_list

MAX_IMAGES_CHECKED_BY_DEFAULT = 5000
DEFAULT_SHEET_IMAGES, MAX_SHEET_IMAGES = 36, 400
_RARE_CLASS_FRACTION = 0.1  # of the median number of images per class
_MIN_SUSPICIOUS_IDENTICAL_BOXES = 20


class SplitSummary(BaseModel):
    """The counts of one split."""

    images: int
    background_images: int
    boxes: dict[str, int]
    images_per_class: dict[str, int]
    crowd_boxes: int
    scenes: int
    sharing_a_scene_with_train: int  # images


class CrossSplitDuplicate(BaseModel):
    """`image` in `split` duplicates `of` in `of_split`."""

    image: str
    split: str
    reason: DuplicateKind
    of: str
    of_split: str


class Inspection(BaseModel):
    """The result of `inspect`."""

    format: str
    classes: list[str]
    splits: dict[str, SplitSummary]
    box_sizes: dict[str, list[float]]  # the 10th, 50th and 90th percentile of sqrt(box area / image area)
    max_shots: int
    duplicates: list[CrossSplitDuplicate]
    images_checked: bool
    hints: list[str]  # valid annotations that are probably mistakes
    notes: dict[str, int]  # warning -> count
    problems: list[str]  # errors


def inspect(
    data: PathsLike,
    *,
    check_images: bool | None = None,
    sheet: PathLike | None = None,
    shots: int | None = None,
    seed: int = 0,
    classes: list[str] | None = None,
    unlabelled: str | None = None,
) -> Inspection:
    """Return the statistics and errors of merged datasets. `sheet` gets a contact sheet, of a task with `shots`."""
    paths = to_path_list(data)
    settings = Settings.parse_values(
        data=paths[0] if len(paths) == 1 else paths, shots=shots, seed=seed, classes=classes, unlabelled=unlabelled
    )
    if shots is not None and not sheet:
        raise InputError(f"--shots {shots} selects the images of the contact sheet; pass --sheet FILE as well")
    dataset = read_merged_dataset(paths, strict=False, unlabelled=unlabelled)
    samples, thumbnail_cache = dataset.samples, ThumbnailCache()
    if check_images is None:
        check_images = len(samples) <= MAX_IMAGES_CHECKED_BY_DEFAULT
    image_errors = verify_images(list({sample.path: sample for sample in samples}.values()))[1] if check_images else []
    if sheet:
        _write_contact_sheet(dataset, settings, Path(sheet))

    box_sizes = defaultdict(list)
    for box in (box for sample in samples for box in sample.objects):
        box_sizes[box.label].append(box.area**0.5)
    scene_ids = find_scenes(samples, thumbnail_cache).ids
    return Inspection(
        format=dataset.format,
        classes=dataset.classes,
        splits={name: _summarize_split(dataset, name, scene_ids) for name in dataset.splits},
        box_sizes={
            dataset.classes[label]: np.percentile(box_sizes[label], [10, 50, 90]).round(4).tolist()
            for label in sorted(box_sizes)
        },
        max_shots=find_max_shots(dataset, thumbnail_cache, register=check_images),
        duplicates=[
            CrossSplitDuplicate(
                image=sample.name, split=split, reason=duplicate.kind, of=duplicate.sample.name, of_split=later_split
            )
            for split, later_split in itertools.combinations(dataset.splits, 2)
            for sample, (duplicate, *_) in find_duplicates(
                dataset.splits[split], dataset.splits[later_split], thumbnail_cache, check_images
            ).items()
        ],
        images_checked=check_images,
        hints=_find_suspicious_annotations(dataset),
        notes=dataset.warning_counts,
        problems=list(dict.fromkeys(dataset.errors + image_errors)),
    )


def find_max_shots(dataset: Dataset, thumbnail_cache: ThumbnailCache, register: bool = True) -> int:
    """Return the largest K for which a support set with every labelled class exists."""
    if "train" not in dataset.splits or not dataset.classes:
        return 0
    classes = select_classes(dataset, None)
    splits = ensure_query_split(get_predefined_splits(dataset), thumbnail_cache)
    pool = shuffle_by_name(remap_labels(splits.pool, dataset.classes, classes), 0)
    sampler = SupportSampler(pool, len(classes), {}, find_duplicates(pool, None, thumbnail_cache, register))
    return next(shot_count for shot_count in itertools.count() if sampler.add_shot() is not None)


def _find_suspicious_annotations(dataset: Dataset) -> list[str]:
    hints, names_by_label = [], defaultdict(list)
    for sample in dataset.splits.get("train", []):
        for label in sample.labels:
            names_by_label[label].append(sample.name)
    image_counts = [len(names) for names in names_by_label.values()] or [0]
    for label, names in sorted(names_by_label.items()):
        if len(names) < _RARE_CLASS_FRACTION * np.median(image_counts) or (len(names) == 1 and max(image_counts) >= 4):
            hints.append(
                f"class {dataset.classes[label]!r} is in only {format_count(len(names), 'training image')} "
                f"({', '.join(names[:3])}), which limits K; correct the labels, or omit the class with --classes"
            )
    repeat_counts = [(len(sample.boxes) - len(set(sample.boxes)), sample.name) for sample in dataset.samples]
    for count, name in sorted(repeat_counts, reverse=True)[:3]:
        if count:
            hints.append(f"{name} has {format_count(count, 'repeated box')}; a run uses each box once")
    for box, count in Counter(box for sample in dataset.samples for box in set(sample.boxes)).most_common(1):
        if count >= _MIN_SUSPICIOUS_IDENTICAL_BOXES:
            hints.append(f"{count} images have the identical box `{box.to_yolo_row()}`; it may be a tool's default")
    return hints


def _summarize_split(dataset: Dataset, split: str, scene_ids: SceneIds) -> SplitSummary:
    samples, classes = dataset.splits[split], dataset.classes
    training_samples = dataset.splits.get("train", []) if split != "train" else []
    image_counts = Counter(label for sample in samples for label in sample.labels)
    return SplitSummary(
        images=len(samples),
        background_images=sum(not sample.boxes for sample in samples),
        boxes=count_boxes(samples, classes),
        images_per_class={name: image_counts[label] for label, name in enumerate(classes)},
        crowd_boxes=sum(box.is_crowd for sample in samples for box in sample.boxes),
        scenes=len({scene_ids[sample.path] for sample in samples}),
        sharing_a_scene_with_train=len(find_shared_scenes(samples, training_samples, scene_ids)),
    )


def _write_contact_sheet(dataset: Dataset, settings: Settings, path: Path) -> None:
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise InputError(f"--sheet {path} must end in .jpg or .png")
    if settings.shots is None:
        classes = dataset.classes
        samples = verify_images(shuffle_by_name(dataset.samples, settings.seed)[:DEFAULT_SHEET_IMAGES])[0]
    else:
        raise_if_errors(dataset.errors)
        task = verify_task(build_task(dataset, settings))
        classes, samples = task.classes, task.support
    if len(samples) > MAX_SHEET_IMAGES:
        raise InputError(f"this task has {len(samples)} images, and a sheet holds {MAX_SHEET_IMAGES}; lower --shots")
    tiles = [
        draw_boxes(
            sample.path,
            np.reshape([box.corners for box in sample.boxes], (-1, 4)),
            [box.label for box in sample.boxes],
            classes,
            preprocess=CONTACT_SHEET_TILE,
        )
        for sample in samples
    ]
    with write_atomically(path) as temporary_path:
        make_contact_sheet(tiles).save(temporary_path)
