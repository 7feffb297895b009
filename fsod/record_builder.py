"""Building the entries of `run.json`. The audit builds them again and compares."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from energy import Meter, host
from energy.span import JOULES_PER_WH
from fsod.config.recipe import ModelConfig
from fsod.config.settings import Settings
from fsod.data.scenes import find_shared_scenes
from fsod.data.splits import HOLDOUT_FRACTION
from fsod.enums import QueryRule, Strategy
from fsod.evaluation.coco_eval import compute_map
from fsod.inference.backends.pytorch import predict_samples
from fsod.inference.weights import RANDOM_WEIGHTS
from fsod.records.model_metadata import ModelMetadata
from fsod.records.run import PREDICTIONS_FILE
from fsod.records.schema import (
    PHASES,
    BaseModelEntry,
    Cost,
    ImageEntry,
    MachineEntry,
    ModuleEntry,
    ParameterCounts,
    RunRecord,
    TaskEntry,
)
from fsod.structures.dataset import Dataset, GroundTruth, Sample, collect_labels, count_boxes, remap_labels
from fsod.structures.task import Task
from fsod.training.loop import TrainingJob
from fsod.training.model_setup import TRAINED_MODULES, count_trainable_parameters
from fsod.utils.device import compute_module_sha256
from fsod.utils.files import compute_file_sha256
from yolov8_lite import MODULE_NAMES, Detector, TransferReport, replace_classes

_RECORDED_PACKAGES: tuple[str, ...] = ("fsod-energy", "torch", "torchvision", "numpy", "pillow")
_RECORDED_PACKAGES += ("opencv-python", "opencv-python-headless", "pycocotools")
_QUERY_DESCRIPTIONS = {
    QueryRule.TEST_SPLIT: "the test split",
    QueryRule.VALIDATION_SPLIT: "the validation split",
    QueryRule.HOLDOUT: f"a {HOLDOUT_FRACTION:.0%} holdout set from the training split",
    QueryRule.HALF_OF_VALIDATION_SPLIT: "the half of the validation split that did not select the checkpoint",
    QueryRule.HALF_OF_HOLDOUT: f"the half of a {HOLDOUT_FRACTION:.0%} holdout set that did not select the checkpoint",
    QueryRule.CROSS_VALIDATION: "the training images, by cross-validation",
    QueryRule.FOLDS_DISABLED: "none, because --folds is 0",
    QueryRule.TOO_FEW_SCENES: "none, because no class is labelled in two scenes",
    QueryRule.SINGLE_SCENE: "none, because the images are near-identical and form one scene; label different frames",
    QueryRule.ALL_IN_BASE_TRAINING_SET: "none, because the base model was trained on these images",
}


def build_machine_entry(threads: int) -> MachineEntry:
    """Return the description of this machine."""
    versions = {name: package.version for name in _RECORDED_PACKAGES for package in metadata.distributions(name=name)}
    return MachineEntry(
        cpu=host.get_cpu_model(),
        instruction_set=torch.backends.cpu.get_cpu_capability(),
        logical_cpus=host.count_logical_cpus(),
        threads=threads,
        os=platform.platform(),
        packages={"python": platform.python_version()} | versions,
    )


def build_task_entry(task: Task, dataset: Dataset) -> TaskEntry:
    """Return the entry of a verified task."""

    def to_entries(samples: list[Sample]) -> list[ImageEntry]:
        return [
            ImageEntry(path=sample.name, sha256=sample.sha256, labels_sha256=sample.labels_sha256) for sample in samples
        ]

    is_held_out = task.query and not task.is_cross_validated
    shared_scenes = find_shared_scenes(task.query, task.support, task.scene_ids) if is_held_out else {}
    return TaskEntry(
        classes=task.classes,
        support=to_entries(task.support),
        support_boxes=count_boxes(task.support, task.classes),
        validation=to_entries(task.validation),
        query=to_entries(task.query),
        query_rule=task.query_rule,
        query_origin=_QUERY_DESCRIPTIONS[task.query_rule],
        exclusions={name: exclusion.reason for name, exclusion in task.exclusions.items()},
        left_out={name: exclusion.description for name, exclusion in task.exclusions.items()},
        data_notes=task.warning_counts,
        scored_by="cross-validation" if task.is_cross_validated else "held-out" if task.query else None,
        folds=[[sample.name for sample in fold] for fold in task.folds],
        threshold_images=to_entries(task.threshold_images),
        query_scenes=[task.scene_ids[sample.path] for sample in task.query],
        shared_scenes=[sample.name for sample in shared_scenes],
        scope=task.scope,
        data_sha256=dataset.index_sha256,
    )


def build_base_entry(path: Path, transfer: TransferReport, baseline_ap: dict[str, float | None]) -> BaseModelEntry:
    """Return the entry of the checkpoint that a run started from."""
    return BaseModelEntry(
        path=str(path),
        sha256=compute_file_sha256(path),
        loaded_tensors=len(transfer.loaded_keys),
        new_tensors=transfer.new_keys,
        ap_before_tuning=baseline_ap,
    )


def build_module_entries(initial: Detector, trained: Detector, strategy: Strategy) -> dict[str, ModuleEntry]:
    """Return the entries of the backbone, the neck and the head."""
    return {
        name: ModuleEntry(
            trained=name in TRAINED_MODULES[strategy],
            parameters=sum(parameter.numel() for parameter in trained.get_submodule(name).parameters()),
            sha256_before=compute_module_sha256(initial.get_submodule(name)),
            sha256_after=compute_module_sha256(trained.get_submodule(name)),
        )
        for name in MODULE_NAMES
    }


def count_parameters(detector: Detector, strategy: Strategy, model_config: ModelConfig) -> ParameterCounts:
    """Return the total and trainable parameter counts."""
    total = sum(parameter.numel() for parameter in detector.parameters())
    return ParameterCounts(total=total, trainable=count_trainable_parameters(detector, strategy, model_config))


def compute_baseline_ap(job: TrainingJob, reused_classes: list[str]) -> dict[str, float | None]:
    """Return the base model's AP on the query set for the classes that it already has."""
    query = remap_labels(job.task.query, job.task.classes, reused_classes)
    if job.base is None or not collect_labels(query):
        return {}
    detector = replace_classes(job.base, reused_classes)[0].to(job.config.device)
    predictions = predict_samples(detector, query, job.recipe.preprocess, job.config)
    return compute_map(GroundTruth(reused_classes, query), predictions).per_class


def resolve_settings(settings: Settings, job: TrainingJob, weights: Path | None, meter: Meter) -> dict[str, Any]:
    """Return `RunRecord.settings`: every option and recipe field as it was used, in JSON types."""
    data = settings.data
    resolved = {
        "data": os.path.abspath(data) if isinstance(data, str) else list(map(os.path.abspath, data)),
        "strategy": job.strategy,
        "weights": str(weights or RANDOM_WEIGHTS),
        "threads": job.config.threads,
        "precision": job.config.precision,
        "probe": meter.probe.name,
        "tdp": meter.probe.assumptions.get("tdp_watts", settings.tdp),
    }
    return json.loads(json.dumps(settings.model_dump(exclude={"recipe_values"}) | resolved | job.recipe.to_flat()))


def compute_phase_costs(meter: Meter) -> tuple[Cost, dict[str, Cost]]:
    """Return the cost of the command so far, and the phases that sum to it. `startup` is the time outside all spans."""
    spans = meter.take_snapshot()
    total = spans.pop("")
    phases = {
        name: Cost.from_span(spans[path]) for name in PHASES for path in (name, f"finetune/{name}") if path in spans
    }
    nested_spans = (span for path, span in spans.items() if path.startswith("finetune/"))
    phases["train"] = Cost.from_span(spans["finetune"], *nested_spans)
    phases["startup"] = Cost.from_span(total, *(span for path, span in spans.items() if "/" not in path))
    return Cost.from_span(total), {name: phases.get(name, Cost()) for name in PHASES}


def build_model_metadata(
    record: RunRecord, base_training_images: list[ImageEntry], record_sha256: dict[str, str]
) -> ModelMetadata:
    """Return the metadata of a run's checkpoint."""
    entries = base_training_images + record.task.support + record.task.validation
    training_images = {entry.sha256: entry for entry in entries}
    preprocess = record.recipe.preprocess
    return ModelMetadata(
        max_aspect=preprocess.max_aspect,
        pixel_range=preprocess.pixel_range,
        thresholds=record.thresholds,
        training_images=list(training_images.values()),
        threshold_sha256=[entry.sha256 for entry in record.task.threshold_images],
        record_sha256=record_sha256,
        training_joules=record.finetune.wh * JOULES_PER_WH,
    )


def hash_record(document: Mapping[str, Any], run_directory: Path) -> dict[str, str]:
    """Return section -> SHA-256 for the sections of `run.json` that describe how the model was made.

    `document` is the JSON as stored, before any migration, so that a schema change cannot affect the checksums.
    """
    sections = {name: document[name] for name in ("settings", "asked", "task", "training", "machine")}
    for name in ("settings", "asked"):  # the files may be moved
        sections[name] = {key: value for key, value in (sections[name] or {}).items() if key not in ("data", "weights")}
    encoded = {name: json.dumps(section, sort_keys=True).encode() for name, section in sections.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in encoded.items()}
    if document["task"]["scored_by"] == "cross-validation":  # the fold models are not stored
        digests[PREDICTIONS_FILE] = compute_file_sha256(run_directory / PREDICTIONS_FILE)
    return digests
