"""Every rule about older stored formats. Files are migrated in memory as they are read, and never rewritten.

Format 1 was written by 0.1, format 2 by 0.2, and format 3 by 0.3.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from energy.span import JOULES_PER_WH
from fsod.enums import ExclusionReason, FlipRule, QueryRule
from fsod.records.schema import COCO_MAX_DETECTIONS, FORMAT_VERSION, RunRecord
from fsod.utils.files import compute_file_sha256, read_json, read_text

METADATA_KEY = "fsod"  # the checkpoint or export metadata entry that holds `ModelMetadata` as JSON

type Document = dict[str, Any]

_FORMAT_1_PREPROCESS = {"max_aspect": None, "pixel_range": [0, 65536]}  # it kept the high byte of 16-bit pixels
_FORMAT_2_RECIPE_FIELDS = {
    "canvas_px": "crop_size",
    "cooling": "lr_decay_exponent",
    "drop_slivers": "drop_degenerate_boxes",
    "final_lr_share": "final_lr_factor",
    "grids": "level_count",
    "hurried_below_steps": "short_schedule_steps",
    "plain_from": "weak_augmentation_from",
}
_FORMAT_2_PRELABEL = re.compile(
    rb'\{\r?\n "version": "5.4.1",\s+"flags": \{\},\s+"shapes".*'
    rb'"imageData": null,\s+"imageHeight": [1-9]\d*,\s+"imageWidth": [1-9]',
    re.DOTALL,
)
_FORMAT_2_METADATA_FIELDS = {"score_lift": "logit_offset", "seen": "training_images", "made_by": "record_sha256"}
# Formats 1 and 2 stored these categories only as sentences, which are identified by their prefix or suffix.
_QUERY_RULES = {
    "the test split": QueryRule.TEST_SPLIT,
    "the validation split": QueryRule.VALIDATION_SPLIT,
    "a 20% share": QueryRule.HOLDOUT,
    "half of the validation split": QueryRule.HALF_OF_VALIDATION_SPLIT,
    "half of a 20% share": QueryRule.HALF_OF_HOLDOUT,
    "the support set": QueryRule.CROSS_VALIDATION,
    "nothing, as --folds": QueryRule.FOLDS_DISABLED,
    "nothing, as no class": QueryRule.TOO_FEW_SCENES,
    "nothing, as the starting model": QueryRule.ALL_IN_BASE_TRAINING_SET,
}
_EXCLUSION_REASONS = {
    "not scored: in one scene with": ExclusionReason.SHARED_SCENE,
    "not scored: the starting model": ExclusionReason.IN_BASE_TRAINING_SET,
    "not ": ExclusionReason.DUPLICATE,
}
_FLIP_RULES = {
    "the recipe's setting": FlipRule.CONFIGURED,
    "one object": FlipRule.TOO_FEW_OBJECTS,
    "too few objects": FlipRule.TOO_FEW_OBJECTS,
    "the objects stand upright": FlipRule.CONSISTENT_ORIENTATION,
    "the objects lie at many angles": FlipRule.VARIED_ORIENTATION,
    "the budget buys": FlipRule.SHORT_SCHEDULE,
    "": FlipRule.MIRRORED_CLASSES,  # the remaining sentences start with a class name
}


@dataclass(frozen=True)
class FormatRules:
    """How the release that wrote a record behaved, where that cannot be expressed in a migrated record."""

    skipped_checks: Mapping[str, str] = field(default_factory=dict)  # audit check -> why it does not apply
    sampling_skip_reason: str | None = None  # why the task cannot be sampled again
    records_process_totals: bool = True  # `command` and `energy.own_wh`
    stores_threshold_images: bool = True  # in the model's metadata
    drops_repeated_boxes: bool = True
    excludes_near_duplicates: bool = True
    max_detections_per_class: int | None = None  # None if the limit follows the ground truth
    max_detections_per_image: int | None = None
    # Given image paths, returns why this release would decode them differently, or None.
    find_decoding_change: Callable[[Iterable[str]], str | None] = lambda _: None


def get_format_rules(record: RunRecord) -> FormatRules:
    """Return the rules of the format that `record` was written in."""
    if record.format_version > 1:
        return FormatRules(stores_threshold_images=record.format_version > 2)
    return FormatRules(
        stores_threshold_images=False,
        skipped_checks={
            "origin": "a format 1 model has no checksums of its run's record",
            "recipe": "a format 1 record does not store the requested settings",
            "thresholds": "a format 1 model has no thresholds",
        },
        sampling_skip_reason="a format 1 record does not store the requested settings",
        records_process_totals=False,
        drops_repeated_boxes=False,
        excludes_near_duplicates=False,
        max_detections_per_class=COCO_MAX_DETECTIONS,
        max_detections_per_image=300,
        find_decoding_change=_find_format_1_decoding_change,
    )


def migrate_run(document: Document) -> Document:
    """Return the contents of a `run.json` in the current schema. `format_version` is unchanged."""
    return _apply_migrations(document, {1: _migrate_run_from_1, 2: _migrate_run_from_2})


def migrate_study(document: Document) -> Document:
    """Return the contents of a `study.json` in the current schema. `format_version` is unchanged."""
    return _apply_migrations(document, {1: _migrate_study_from_1, 2: _migrate_study_from_2})


def migrate_model_metadata(file_metadata: Mapping[str, Any], record: RunRecord | None) -> Document:
    """Return the `ModelMetadata` fields of a checkpoint or export. `record` is that of its run directory, if any."""
    if file_metadata.get("format_version") != "1":
        if not isinstance(fields := json.loads(str(file_metadata.get(METADATA_KEY, "{}"))), dict):
            raise ValueError("expected a JSON object")
        from_record = {"threshold_sha256": [entry.sha256 for entry in record.task.threshold_images]} if record else {}
        return from_record | _rename_keys(fields, _FORMAT_2_METADATA_FIELDS)
    if record is None:
        return dict(_FORMAT_1_PREPROCESS)
    training_images = record.task.support + record.task.validation
    training_joules = record.finetune.wh * JOULES_PER_WH
    return _FORMAT_1_PREPROCESS | {"training_images": training_images, "training_joules": training_joules}


def is_format_2_prelabel(content: bytes) -> bool:
    """Return whether a JSON file has the layout of 0.2's `suggest`, which a labelling tool changes when it saves."""
    return bool(_FORMAT_2_PRELABEL.match(content)) and b'"description"' not in content


def find_format_2_prelabels(json_paths: list[str], text_paths: list[str]) -> set[str]:
    """Return `json_paths`, which are unsaved pre-labels of 0.2, and the unchanged YOLO files written with them."""
    checksums = set()
    for directory in {os.path.dirname(path) for path in text_paths}:
        if os.path.isfile(manifest_path := os.path.join(directory, ".prelabels.json")):
            match read_json(manifest_path):
                case {"sha256": dict(by_name)}:
                    checksums |= {(Path(name).stem, str(sha256)) for name, sha256 in by_name.items()}
    stems, documents = {stem for stem, _ in checksums}, {Path(path).stem: path for path in json_paths}
    return set(json_paths) | {
        path
        for path in (text_paths if stems or documents else ())
        if ((stem := Path(path).stem) in stems and (stem, compute_file_sha256(path)) in checksums)
        or (stem in documents and _has_same_boxes(read_json(documents[stem]), read_text(path)))
    }


def _has_same_boxes(prelabel: Document, yolo_text: str) -> bool:
    width, height = prelabel["imageWidth"], prelabel["imageHeight"]
    boxes = ((*shape["points"][0], *shape["points"][1]) for shape in prelabel["shapes"])
    expected = [
        ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
        for x1, y1, x2, y2 in boxes
    ]
    values = re.findall(r"\d\.\d{6}\b", yolo_text)
    return (
        len(yolo_text.split()) == 5 * len(expected)
        and len(values) == 4 * len(expected)
        and all(abs(float(actual) - value) < 1e-5 for actual, value in zip(values, chain(*expected), strict=True))
    )


def _apply_migrations(document: Document, migrations: Mapping[int, Callable[[Document], Document]]) -> Document:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"expected a positive format_version, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(f"format_version {version} is newer than {FORMAT_VERSION}; upgrade fsod-energy")
    for source_version in range(version, FORMAT_VERSION):
        try:
            document = migrations[source_version](document)
        except (LookupError, TypeError, AttributeError) as error:  # an old format has no schema to validate it with
            raise ValueError(f"it does not match format {source_version} ({error!r})") from error
    return document


def _migrate_run_from_1(document: Document) -> Document:
    settings = document["settings"]
    defaults: dict[str, Document] = {
        "settings": _FORMAT_1_PREPROCESS
        | {
            "unlabelled": "background",
            "whole_epochs": settings["decay_per_epoch"],
            "warmup_from_zero": settings["decay_per_epoch"],
            "drop_slivers": settings["min_side_px"] == 0,
            "train_box_branch": settings["module_lr"][2] > 0,
            "flips": "horizontal",
            "plain_from": 1.0,
            "grids": 3,
            "stages_until": [1.0] * 5,
            "negatives": None,
            "softmax_gain": 0.0,
            "hurried_below_steps": 0,
        },
        "energy": {"counts_others": True, "own_wh": None, "codecarbon_wh": None, "range_wh": None},
        "training": {"flips": "horizontal", "flips_reason": "the recipe's setting"},
        "task": {
            "scored_by": "held-out",
            "folds": [],
            "threshold_images": [],
            "query_scenes": list(range(len(document["task"]["query"]))),
            "shared_scenes": [],
            "data_sha256": None,
        },
    }
    sections = {name: values | document[name] for name, values in defaults.items()}
    return {"thresholds": {}, "command": None, "asked": None} | document | sections


def _migrate_run_from_2(document: Document) -> Document:
    task, training = document["task"], document["training"]
    is_rotated = training["flips_reason"].endswith("turned or upside down")
    flips_rule = FlipRule.ROTATED_CLASSES if is_rotated else _look_up_prefix(training["flips_reason"], _FLIP_RULES)
    exclusions = {name: _look_up_prefix(sentence, _EXCLUSION_REASONS) for name, sentence in task["left_out"].items()}
    return document | {
        "settings": _rename_keys(document["settings"], _FORMAT_2_RECIPE_FIELDS),
        "asked": document["asked"] and _rename_recipe_values(document["asked"]),
        "training": training | {"flips_rule": flips_rule},
        "task": task | {"query_rule": _look_up_prefix(task["query_origin"], _QUERY_RULES), "exclusions": exclusions},
    }


def _migrate_study_from_1(document: Document) -> Document:
    settings = {"unlabelled": None, "folds": None, "flips": None} | document["settings"]
    recipe_values = settings["recipe_values"] = dict(settings["recipe_values"])
    for name in recipe_values.keys() & {"epochs", "imgsz", "batch", "lr"}:
        settings[name] = recipe_values.pop(name)
    return document | {"settings": settings}


def _migrate_study_from_2(document: Document) -> Document:
    return document | {"settings": _rename_recipe_values(document["settings"])}


def _rename_recipe_values(settings: Document) -> Document:
    return settings | {"recipe_values": _rename_keys(settings["recipe_values"], _FORMAT_2_RECIPE_FIELDS)}


def _rename_keys(document: Document, new_keys: Mapping[str, str]) -> Document:
    return {new_keys.get(key, key): value for key, value in dict(document).items()}


def _look_up_prefix[Value](sentence: str, values_by_prefix: Mapping[str, Value]) -> Value:
    for prefix, value in values_by_prefix.items():
        if sentence.startswith(prefix):
            return value
    raise ValueError(f"unrecognized value {sentence!r}")


def _find_format_1_decoding_change(paths: Iterable[str]) -> str | None:
    from fsod.media.image import open_image  # NumPy must not be imported before a run's meter starts

    for path in paths:
        with open_image(path) as image:
            if image.has_transparency_data or image.mode == "I":
                return "release 0.1 ignored transparency and truncated 32-bit pixels"
    return None
