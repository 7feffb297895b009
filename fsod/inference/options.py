"""The options that select which detections `predict` returns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import field_validator

from fsod.config.settings import DEFAULT_CONFIDENCE
from fsod.config.validation import Fraction, Options, PositiveInt
from fsod.errors import InputError
from fsod.inference.postprocess import NMS_IOU

type Confidence = float | Mapping[str, float] | None


class DetectionFilter(NamedTuple):
    """`PredictionOptions` for one model."""

    thresholds: np.ndarray  # by label; infinite for a class that was not requested
    max_detections: int | None
    nms_iou: float
    keep_coco: bool


class PredictionOptions(Options):
    """The keyword arguments of `Model.predict`. `classes` has names or labels."""

    conf: Fraction | dict[str, Fraction] | None = None
    keep_coco: bool = False
    iou: Fraction = NMS_IOU
    max_det: PositiveInt | None = None
    classes: list[str | int] | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _wrap_single_class(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    def create_filter(self, classes: list[str], stored_thresholds: Sequence[float]) -> DetectionFilter:
        """Return the filter for `classes`, of which the first have `stored_thresholds`."""
        by_name = self.conf if isinstance(self.conf, dict) else {}
        for name in (*by_name, *(self.classes or ())):
            if name not in (range(len(classes)) if isinstance(name, int) else classes):
                raise InputError(f"unknown class {name!r}; the model has {', '.join(classes)}")
        thresholds = np.full(len(classes), DEFAULT_CONFIDENCE)
        thresholds[: len(stored_thresholds)] = stored_thresholds
        for label, name in enumerate(classes):
            if self.classes is not None and name not in self.classes and label not in self.classes:
                thresholds[label] = np.inf
            elif isinstance(self.conf, float) or name in by_name:
                thresholds[label] = by_name.get(name, self.conf)
        return DetectionFilter(thresholds, self.max_det, self.iou, self.keep_coco)
