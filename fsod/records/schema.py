"""The schema of `run.json`. Field names are stored keys, so renaming one needs a migration."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from energy import Gap, Span, describe_source
from energy.span import MAX_OTHER_CPU_FRACTION
from fsod.config.recipe import Recipe
from fsod.config.settings import DEFAULT_CONFIDENCE, Settings
from fsod.config.validation import Options
from fsod.enums import ExclusionReason, FlipRule, Flips, Precision, QueryRule, Scope, Selection, Strategy, Unlabelled
from fsod.errors import InputError

FORMAT_VERSION = 3
COCO_MAX_DETECTIONS = 100  # per class and image
FINETUNE_PHASES = ("load", "train", "validate")
PHASES = ("startup", "index", "weights", *FINETUNE_PHASES, "folds", "thresholds", "score", "save")


class Metrics(BaseModel):
    """Detection metrics in percent. A class with no object in the evaluated images has an AP of None."""

    map50_95: float
    map50: float
    per_class: dict[str, float | None]
    max_detections: int = COCO_MAX_DETECTIONS
    images: int | None = None
    scenes: int | None = None
    interval: tuple[float, float] | None = None  # the 95% confidence interval of `map50_95`
    precision: float | None = None  # precision, recall and F1 are at IoU 0.5 and the model's thresholds
    recall: float | None = None
    f1: float | None = None
    unscored: dict[str, str] = {}  # class -> why it has no AP
    without_shared_scenes: Metrics | None = None  # on the images that share no scene with the support set
    scope: Scope | None = None

    def __repr__(self) -> str:
        return f"<Metrics {self}>"

    def __str__(self) -> str:
        interval = " ({:.1f} to {:.1f})".format(*self.interval) if self.interval else ""
        return f"mAP50-95 {self.map50_95:.1f}{interval}, mAP50 {self.map50:.1f}"


class ImageEntry(BaseModel):
    """The identity of one image and its annotations."""

    path: str  # relative to the dataset's root
    sha256: str
    labels_sha256: str


class TaskEntry(BaseModel):
    """The images of a run. `query_origin` and `left_out` are for people; code reads `query_rule` and `exclusions`."""

    classes: list[str]
    support: list[ImageEntry]
    support_boxes: dict[str, int]
    validation: list[ImageEntry]
    query: list[ImageEntry]
    query_rule: QueryRule
    query_origin: str
    exclusions: dict[str, ExclusionReason]
    left_out: dict[str, str]
    data_notes: dict[str, int]
    scored_by: Literal["held-out", "cross-validation"] | None
    folds: list[list[str]]  # the image names of each fold
    threshold_images: list[ImageEntry]
    query_scenes: list[int]  # the scene id of each query image
    shared_scenes: list[str]  # the query images that share a scene with the support set
    scope: Scope | None = None  # None without a query set, and before format 3
    data_sha256: str | None  # `Dataset.index_sha256`

    @property
    def is_cross_validated(self) -> bool:
        """Whether the reported metrics come from out-of-fold predictions."""
        return self.query_rule is QueryRule.CROSS_VALIDATION


class BaseModelEntry(BaseModel):
    """The checkpoint that a run started from."""

    path: str
    sha256: str
    loaded_tensors: int
    new_tensors: list[str]
    ap_before_tuning: dict[str, float | None]  # the baseline AP of the classes that the base model has


class ModuleEntry(BaseModel):
    """The backbone, the neck or the head, before and after training."""

    trained: bool
    parameters: int
    sha256_before: str
    sha256_after: str


class ParameterCounts(BaseModel):
    """The number of parameters in the model."""

    total: int
    trainable: int


class TrainingEntry(BaseModel):
    """What the training loop did. `flips_reason` is for people; code reads `flips_rule`."""

    steps: int
    optimizer_steps: int
    peak_lr: float
    final_loss: float
    losses: list[float] | None = None  # of each step; None before format 3
    selected_step: int
    flips: Flips
    flips_rule: FlipRule
    flips_reason: str
    validation_fitness: dict[int, float]  # by step
    schedule: list[tuple[float, bool]] | None  # the `ScheduleStep`s of a run with a budget


class Cost(BaseModel):
    """Wall time, CPU time and energy."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    wh: float = 0.0

    @classmethod
    def from_span(cls, span: Span, *excluded: Span) -> Cost:
        """Return the cost of `span` minus that of `excluded`, clamped at 0 against rounding errors."""
        values = {
            name: getattr(span, name) - sum(getattr(child, name) for child in excluded) for name in cls.model_fields
        }
        return cls(**{name: max(value, 0.0) for name, value in values.items()})


class EnergyEntry(BaseModel):
    """`Meter.get_provenance` of the `finetune` span."""

    probe: str
    measured: bool
    covers: str
    domains: dict[str, float]  # joules
    assumptions: dict[str, Any]
    gaps: list[Gap]
    bridged_joules: float  # interpolated over the gaps
    other_cpu_share: float
    counts_others: bool
    own_wh: float | None  # the estimated energy of this process tree
    codecarbon_wh: float | None
    range_wh: tuple[float, float] | None  # the likely range of an estimate

    @property
    def is_contended(self) -> bool:
        """Whether other processes contribute so much of the energy that it cannot be compared between runs."""
        return self.counts_others and self.other_cpu_share > MAX_OTHER_CPU_FRACTION

    def __str__(self) -> str:
        return describe_source(self.model_dump())


class MachineEntry(BaseModel):
    """The hardware and software of a run."""

    cpu: str
    instruction_set: str
    logical_cpus: int
    threads: int
    os: str
    packages: dict[str, str]


class ResolvedOptions(Options):
    """The typed values of `RunRecord.settings` that are not recipe fields."""

    model_config = ConfigDict(extra="ignore")

    data: str | list[str]
    shots: int | Literal["all"] | None
    strategy: Strategy
    select: Selection
    seed: int
    unlabelled: Unlabelled | None
    weights: str
    threads: int
    device: str
    precision: Precision
    budget_wh: float | None
    budget_seconds: float | None
    probe: str
    tdp: float | None
    grams_co2_per_kwh: float


class RunRecord(BaseModel):
    """What a run trained, its accuracy and its cost."""

    format_version: int = FORMAT_VERSION  # as written; an older record is migrated in memory only
    metrics: Metrics | None  # None if the run has no query set
    thresholds: dict[str, float]
    ef: float | None
    ef50: float | None
    finetune: Cost
    command: Cost | None
    phases: dict[str, Cost]
    energy: EnergyEntry
    settings: dict[str, Any]  # the resolved options and the flat recipe
    asked: dict[str, Any] | None  # the requested `Settings`
    parameters: ParameterCounts
    modules: dict[str, ModuleEntry]
    base: BaseModelEntry | None
    machine: MachineEntry
    training: TrainingEntry
    task: TaskEntry

    @property
    def options(self) -> ResolvedOptions:
        """The resolved options in `settings`."""
        return ResolvedOptions.parse_values(**self.settings)

    @property
    def recipe(self) -> Recipe:
        """The recipe in `settings`."""
        return Recipe.from_flat(self.settings)

    @property
    def requested_settings(self) -> Settings:
        """The settings in `asked`."""
        return Settings.parse_values(**self.asked or {})

    @property
    def class_thresholds(self) -> list[float]:
        """The confidence threshold of each class, by label."""
        return [self.thresholds.get(name, DEFAULT_CONFIDENCE) for name in self.task.classes]


class EvaluatedRecord(RunRecord):
    """A record that has metrics."""

    metrics: Metrics
    ef: float
    ef50: float

    @classmethod
    def from_record(cls, record: RunRecord) -> EvaluatedRecord:
        """Return `record` with non-optional metrics, or raise `InputError`."""
        if record.metrics is None:
            raise InputError(
                f"this run has no metrics (query set: {record.task.query_origin}); train with --folds or a test split"
            )
        return cls(**{name: getattr(record, name) for name in cls.model_fields})


def compute_efficiency_factor(map_percent: float, wh: float) -> float:
    """Return the paper's Efficiency Factor, mAP / (1 + Wh)."""
    return map_percent / (1 + wh)
