"""The hyperparameters that the training loop reads. docs/recipes.md describes each field.

Field names are unique across groups, so a recipe converts to and from the flat keys of `recipe_values` and `run.json`.
The defaults are those of Ultralytics 8.1.0. "Progress" is the completed fraction of the schedule.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from fsod.config.preprocess import DEFAULT_MAX_ASPECT, MaxAspect, PreprocessConfig
from fsod.config.validation import (
    BatchSize,
    Fraction,
    ImageSize,
    NonNegativeFloat,
    NonNegativeInt,
    Options,
    PositiveFloat,
    PositiveInt,
    make_invalid_value_error,
)
from fsod.enums import Flips


def _require_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the smaller bound should be first")
    return bounds


ScaleRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_require_ascending)]
FloatTriple = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]
StageProgress = tuple[Fraction, Fraction, Fraction, Fraction, Fraction]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of training and the learning-rate schedule. An epoch is one augmented image per training image."""

    steps: PositiveInt
    epochs: PositiveFloat
    batch: BatchSize = 16
    nominal_batch: PositiveInt = 64  # gradients accumulate over this many images
    whole_epochs: bool = True  # batches and gradient accumulation do not cross epoch boundaries
    validations: NonNegativeInt  # evenly spaced, with `select="best"`
    patience: PositiveInt | None = 50  # validations without improvement before early stopping
    warmup_steps: PositiveInt
    warmup_from_zero: bool = True
    final_lr_factor: Fraction = 0.01
    decay_per_epoch: bool = True
    lr_decay_exponent: NonNegativeFloat = 0.0  # if a budget allows n times `steps`, divide the rates by n to this power
    # If a budget allows fewer steps than this, freeze backbone stages p1 to p4 and disable automatic rotations.
    short_schedule_steps: NonNegativeInt = 0


@dataclass(frozen=True, kw_only=True)
class _Augmentation:
    crop_size: ImageSize = 640  # the side of a training image, in pixels
    mosaic: Fraction = 1.0  # the probability of combining four images
    mosaic_until: Fraction = 1.0  # progress
    zoom: ScaleRange = (0.5, 1.5)
    shift: Fraction = 0.1
    flips: Flips = Flips.HORIZONTAL
    mirror: Fraction = 0.5  # the probability of each flip that `flips` allows
    weak_augmentation_from: Fraction = 1.0  # the progress from which flips stop and the zoom range narrows
    hsv: tuple[Fraction, Fraction, Fraction] = (0.015, 0.7, 0.4)
    min_visible: Fraction = 0.1  # a cropped box needs this fraction of its area
    drop_degenerate_boxes: bool = True


@dataclass(frozen=True, kw_only=True)
class MosaicAugmentation(_Augmentation):
    """YOLO's mosaic: entire images that meet at a random point."""

    layout: Literal["mosaic"] = "mosaic"


@dataclass(frozen=True, kw_only=True)
class CropAugmentation(_Augmentation):
    """Crops that each contain a random object."""

    layout: Literal["crops"] = "crops"
    stretch: Fraction = 0.0  # the largest log scale factor of the aspect-ratio jitter


@dataclass(frozen=True, kw_only=True)
class NewClassBranch:
    """Initialize the class branch randomly, at the default width for the class count."""

    keep_class_branch: Literal[False] = False


@dataclass(frozen=True, kw_only=True)
class PretrainedClassBranch:
    """Reuse the base model's class branch, and replace only its output layers."""

    keep_class_branch: Literal[True] = True
    objectness_start: bool = False  # initialize each new class to the mean of the base classes


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Which parts of the network are computed and trained."""

    train_box_branch: bool = True
    level_count: Annotated[int, Field(ge=1, le=3)] = 3  # active pyramid levels, from the finest
    stages_until: StageProgress = (1, 1, 1, 1, 1)  # the progress at which each backbone stage is frozen
    batch_statistics: bool = True  # if False, BatchNorm is fused and uses its stored statistics


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """Anchor assignment and loss weights."""

    negatives: PositiveInt | None = None  # sampled negative anchors per image, or None for all
    min_side_px: NonNegativeFloat = 0.0
    loss_gains: FloatTriple = (7.5, 0.5, 1.5)  # box, class and DFL
    softmax_gain: NonNegativeFloat = 0.0


@dataclass(frozen=True, kw_only=True)
class _OptimizerConfig:
    lr: PositiveFloat
    vector_lr: PositiveFloat | None = None  # for biases and BatchNorm scales; None means `lr`
    module_lr: FloatTriple = (1.0, 1.0, 1.0)  # factors for the backbone, the neck and class branch, and the box branch
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.0005
    max_gradient_norm: PositiveFloat = 10.0
    ema: bool = True


@dataclass(frozen=True, kw_only=True)
class StandardOptimizerConfig(_OptimizerConfig):
    """AdamW, or SGD with Nesterov momentum."""

    optimizer: Literal["adamw", "sgd"] = "adamw"


@dataclass(frozen=True, kw_only=True)
class MuonConfig(_OptimizerConfig):
    """Muon for convolution weights, and AdamW for the rest. `lr` is the update norm relative to the weight norm."""

    optimizer: Literal["muon"] = "muon"
    whiten: bool = False


Augmentation = MosaicAugmentation | CropAugmentation
OptimizerConfig = StandardOptimizerConfig | MuonConfig


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All hyperparameters of a run."""

    schedule: Schedule
    preprocess: PreprocessConfig
    augmentation: Annotated[Augmentation, Field(discriminator="layout")]
    class_branch: Annotated[NewClassBranch | PretrainedClassBranch, Field(discriminator="keep_class_branch")]
    model: ModelConfig
    loss: LossConfig
    optimizer: Annotated[OptimizerConfig, Field(discriminator="optimizer")]

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Recipe:
        """Return a validated recipe, or raise `InputError`. Keys that the selected variants lack are ignored."""
        try:
            return _ADAPTER.validate_python({group.name: values for group in fields(cls)})
        except ValidationError as error:
            details = error.errors()[0]
            context, message = details.get("ctx", {}), details["msg"]
            if "expected_tags" in context:
                name, message = context["discriminator"].strip("'"), f"it should be one of {context['expected_tags']}"
            else:
                name = [key for key in details["loc"] if isinstance(key, str)][-1]
            raise make_invalid_value_error(name, values.get(name), message) from None

    def to_flat(self) -> dict[str, Any]:
        """Return a value for every name in `RECIPE_FIELDS`. A field of an unselected variant has its default."""
        values = {name: value for group in vars(self).values() for name, value in vars(group).items()}
        return {name: values.get(name, field.default) for name, field in RECIPE_FIELDS.items()}


class RecipeOverrides(Options):
    """The recipe values that the user set. The fields are those that presets read, and the others are extras."""

    model_config = ConfigDict(extra="allow")

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch: BatchSize | None = None
    imgsz: ImageSize | None = None
    max_aspect: MaxAspect = DEFAULT_MAX_ASPECT
    crop_size: ImageSize | None = None
    flips: Flips | None = None
    mirror: Fraction | None = None
    train_box_branch: bool | None = None
    stages_until: StageProgress | None = None
    batch_statistics: bool | None = None
    lr: PositiveFloat | None = None
    module_lr: FloatTriple | None = None


_GROUP_TYPES = (
    Schedule,
    PreprocessConfig,
    CropAugmentation,
    PretrainedClassBranch,
    ModelConfig,
    LossConfig,
    MuonConfig,
)
RECIPE_FIELDS = {field.name: field for group_type in _GROUP_TYPES for field in fields(group_type)}
_ADAPTER = TypeAdapter(Recipe)
