"""The choices of options, and the categories in stored records. Values are stored in files, so they must not change."""

from enum import StrEnum, auto


class Strategy(StrEnum):
    """Which modules are trained: the detection head, the neck as well, or all of them."""

    DET = auto()
    HEAD = auto()
    FULL = auto()


class Selection(StrEnum):
    """Which checkpoint a run keeps: the final one, or the best on the validation set."""

    LAST = auto()
    BEST = auto()


class RecipeName(StrEnum):
    """A preset of hyperparameters."""

    LEAN = auto()
    PAPER = auto()


class Flips(StrEnum):
    """Flip augmentation. `all` adds vertical flips and 90-degree rotations, and `auto` selects from the data."""

    AUTO = auto()
    NONE = auto()
    HORIZONTAL = auto()
    ALL = auto()


class Precision(StrEnum):
    """The floating-point format. `auto` is bf16 on a CPU with native support, and otherwise fp32."""

    AUTO = auto()
    FP32 = auto()
    BF16 = auto()


class Unlabelled(StrEnum):
    """How an image without a label file is treated."""

    SKIP = auto()
    BACKGROUND = auto()


class PredictionFormat(StrEnum):
    """The output of `fsod predict`. `yolo` adds label files to the JSON file."""

    JSON = auto()
    YOLO = auto()


class ExportFormat(StrEnum):
    """The target runtime of `fsod export`."""

    ONNX = auto()
    OPENVINO = auto()
    ULTRALYTICS = auto()


class QueryRule(StrEnum):
    """Where a task's query set came from, or why it is empty."""

    TEST_SPLIT = auto()
    VALIDATION_SPLIT = auto()
    HOLDOUT = auto()
    HALF_OF_VALIDATION_SPLIT = auto()
    HALF_OF_HOLDOUT = auto()
    CROSS_VALIDATION = auto()
    FOLDS_DISABLED = auto()
    TOO_FEW_SCENES = auto()
    SINGLE_SCENE = auto()
    ALL_IN_BASE_TRAINING_SET = auto()


class Scope(StrEnum):
    """What metrics generalize to, given where the evaluated images came from."""

    SAME_RECORDING = auto()
    SIMILAR_IMAGES = auto()
    OTHER_RECORDINGS = auto()


class ExclusionReason(StrEnum):
    """Why an image was excluded from a task."""

    DUPLICATE = auto()
    SHARED_SCENE = auto()
    IN_BASE_TRAINING_SET = auto()
    TIME_GAP = auto()


class FlipRule(StrEnum):
    """The rule that selected a run's flips."""

    CONFIGURED = auto()
    TOO_FEW_OBJECTS = auto()
    MIRRORED_CLASSES = auto()
    ROTATED_CLASSES = auto()
    CONSISTENT_ORIENTATION = auto()
    VARIED_ORIENTATION = auto()
    SHORT_SCHEDULE = auto()
