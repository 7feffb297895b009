"""The inputs of an audit: a run's files, and its dataset and base model if they are still available."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fsod.audits.results import CheckResult
from fsod.data.recorded_task import RecordedTask, load_recorded_task
from fsod.data.similarity import ThumbnailCache
from fsod.errors import raise_if_errors
from fsod.evaluation.thresholds import shift_scores
from fsod.inference.backends.pytorch import load_detector
from fsod.inference.weights import get_cached_weights_path, get_requested_weights, resolve_checkpoint_path
from fsod.record_builder import build_machine_entry
from fsod.records.migrations import get_format_rules
from fsod.records.model_metadata import ModelMetadata
from fsod.records.run import MODEL_FILE, find_record_of_model, read_evaluation_files, read_record
from fsod.records.schema import FINETUNE_PHASES, ImageEntry, RunRecord
from fsod.structures.detections import Detections
from fsod.structures.task import Task
from fsod.training.loop import TrainingJob
from fsod.utils.device import DeviceConfig
from fsod.utils.files import compute_file_sha256
from fsod.utils.paths import PathLike
from yolov8_lite import MODULE_NAMES, Detector


class AuditContext:
    """A loaded run. A `*_skip_reason` is None if that input is available and unchanged."""

    def __init__(self, directory: Path, data: Sequence[str], weights: PathLike | None) -> None:
        self.directory, self.record = directory, read_record(directory)
        self.options, self.recipe, self.rules = self.record.options, self.record.recipe, get_format_rules(self.record)
        self.detector = load_detector(directory / MODEL_FILE)
        self.metadata = ModelMetadata.from_file_metadata(self.detector.metadata)
        self.ground_truth, self.predictions = read_evaluation_files(directory)
        self._check_structure()
        self.config, self.thumbnail_cache = DeviceConfig.from_options(), ThumbnailCache()
        self._data, self.base_path = data or self.options.data, _locate_base(self.record, weights)
        base, self._machine = self.record.base, build_machine_entry(1)
        self.has_base_changed = bool(base and self.base_path and compute_file_sha256(self.base_path) != base.sha256)

    @cached_property
    def base(self) -> Detector | None:
        """The base model, or None if there is none or it was not found."""
        return load_detector(self.base_path) if self.base_path else None

    @cached_property
    def base_training_images(self) -> list[ImageEntry]:
        """The training images of the base model and its parents, or an empty list if it is unavailable."""
        if self.base_skip_reason or not (self.base and self.base_path):
            return []
        metadata = ModelMetadata.from_file_metadata(self.base.metadata, find_record_of_model(self.base_path))
        return metadata.training_images

    @cached_property
    def recorded_task(self) -> RecordedTask | None:
        """The run's images as they are now, or None if the dataset was not found."""
        return load_recorded_task(self.record, self._data)

    @property
    def task(self) -> Task:
        """The run's task. It requires that the dataset was found."""
        assert self.recorded_task, "check data_skip_reason first"
        return self.recorded_task.task

    @cached_property
    def has_same_arithmetic(self) -> bool:
        """Whether the CPU and the versions of all other packages are those of the run."""
        current, recorded = (
            (machine.cpu, machine.instruction_set, machine.packages | {"fsod-energy": ""})
            for machine in (self._machine, self.record.machine)
        )
        return current == recorded

    @cached_property
    def other_release(self) -> str | None:
        """The release that made the run, if it is not the installed one."""
        release, current = (machine.packages.get("fsod-energy") for machine in (self.record.machine, self._machine))
        return None if release == current else release or "unknown"

    @property
    def base_skip_reason(self) -> str | None:
        """Why the base model cannot be used."""
        if self.record.base and not self.base_path:
            return f"the base weights are no longer at {self.record.base.path}; pass --weights"
        return "the base weights have changed" if self.has_base_changed else None

    @property
    def data_skip_reason(self) -> str | None:
        """Why the run's images cannot be used."""
        if self.recorded_task is None:
            return f"the dataset is no longer at {self._data}; pass --data"
        return "the dataset has changed" if self.recorded_task.mismatches else None

    @cached_property
    def inference_skip_reason(self) -> str | None:
        """Why inference on the query set cannot be repeated."""
        return self.data_skip_reason or self.rules.find_decoding_change(sample.path for sample in self.task.query)

    @cached_property
    def raw_predictions(self) -> list[Detections]:
        """The stored predictions without the model's logit offset, as its weights compute them."""
        offset = -self.metadata.logit_offset
        return [replace(result, scores=shift_scores(result.scores, offset).round(6)) for result in self.predictions]

    def conclude_derivation(self, name: str, mismatches: list[str], claim: str) -> CheckResult:
        """Return the result of repeating a derivation. A mismatch is inconclusive for a run from another release."""
        if mismatches and self.other_release:
            return CheckResult.from_skip_reason(name, f"release {self.other_release} may differ: {mismatches[0]}")
        return CheckResult.from_mismatches(name, mismatches, claim)

    def create_job(self, config: DeviceConfig) -> TrainingJob:
        """Return the job that trained the model. It requires the dataset and the base model."""
        return TrainingJob(self.task, self.base, self.recipe, self.options.strategy, self.options.seed, config)

    def _check_structure(self) -> None:
        """Raise `InputError` unless the files have the entries and lengths that the checks index."""
        record, task, energy = self.record, self.record.task, self.record.energy
        query_names, assumptions = [entry.path for entry in task.query], energy.assumptions
        required_keys = {"curve": ("tdp_watts", "physical_cores"), "estimate": ("tdp_watts",)}.get(energy.probe, ())
        zones = assumptions.get("summed_zones", [])
        requirements = {
            "modules": record.modules.keys() == set(MODULE_NAMES),
            "phases": record.phases.keys() >= set(FINETUNE_PHASES),
            "finetune": record.finetune.seconds > 0 and record.finetune.wh >= 0,
            "machine.logical_cpus": record.machine.logical_cpus > 0,
            "energy.assumptions": all(
                isinstance(value := assumptions.get(key), int | float) and value > 0 for key in required_keys
            )
            and isinstance(zones, list)
            and all(isinstance(zone, str) for zone in zones),
            "task.classes": task.classes == self.ground_truth.classes == self.detector.classes,
            "task.support": bool(task.support),
            "task.query": query_names == [sample.name for sample in self.ground_truth.samples],
            "task.query_scenes": len(task.query_scenes) == len(query_names),
            "task.folds": not task.is_cross_validated
            or {name for fold in task.folds for name in fold} <= set(query_names),
        }
        raise_if_errors(
            [f"{name} does not fit the run's other entries" for name, is_met in requirements.items() if not is_met]
        )


def _locate_base(record: RunRecord, weights: PathLike | None) -> Path | None:
    """Return `weights`, or a default location with the recorded checksum, or the recorded path. It never downloads."""
    if not record.base:
        return None
    if weights:
        return resolve_checkpoint_path(weights)
    recorded_path = Path(record.base.path)
    for path in (recorded_path, Path(get_requested_weights(None) or ""), get_cached_weights_path()):
        if path.is_file() and compute_file_sha256(path) == record.base.sha256:
            return path
    return recorded_path if recorded_path.is_file() else None
