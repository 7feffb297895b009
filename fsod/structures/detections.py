"""`Detections`: a model's output for one image, in prediction and in evaluation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fsod.config.preprocess import PreprocessConfig
from fsod.errors import InputError
from fsod.media.image import ImageInput
from fsod.media.video_index import FrameReference
from fsod.media.visualization import draw_boxes
from fsod.structures.boxes import Box, Corners
from fsod.utils.optional_imports import import_optional

_MAX_JPEG_SIDE_PX = 65_500


class Detection(NamedTuple):
    """One row of `Detections`."""

    name: str
    score: float
    box_xyxy: Corners
    label: int


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """N detections by descending score, in the pixels of the oriented original. With `keep_coco`, COCO's come last."""

    size_wh: tuple[int, int]
    boxes_xyxy: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,) indices into `classes`
    classes: list[str]
    is_top1: np.ndarray  # (N,) whether the class is its anchor's best; only evaluation retains the others
    pixel_range: tuple[float, float] | None = None  # the model's, for drawing high-bit-depth images
    source: str | None = None  # None for an in-memory image
    frame: int | None = None  # the index in a video or live source
    seconds: float | None = None  # since the start of the video or live source
    dropped: int = 0  # frames of a live source that have been dropped so far
    frame_reference: FrameReference | None = None

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels]

    @property
    def boxes_xywh(self) -> np.ndarray:
        """The (N, 4) left, top, width and height, rounded to 0.001 px so that stored boxes convert back exactly."""
        return np.hstack([self.boxes_xyxy[:, :2], self.boxes_xyxy[:, 2:] - self.boxes_xyxy[:, :2]]).round(3)

    @property
    def normalized_xyxy(self) -> np.ndarray:
        """The (N, 4) corners as fractions of the image's width and height."""
        return self.boxes_xyxy / np.tile(self.size_wh, 2)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        for label, score, box in zip(self.labels.tolist(), self.scores.tolist(), self.boxes_xyxy.tolist(), strict=True):
            yield Detection(self.classes[label], score, tuple(box), label)

    def __getitem__(self, index: Any) -> Any:
        """Return a `Detection` for an integer, and `Detections` for a mask, a slice or a list of integers."""
        if isinstance(index, int | np.integer):
            return next(iter(self[[index]]))
        columns = {name: getattr(self, name)[index] for name in ("boxes_xyxy", "scores", "labels", "is_top1")}
        return replace(self, **columns)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common(6))
        return f"<Detections in {self.source or 'an image'}: {counts or 'none'}>"

    def filter(self, *names: str, min_score: float = 0) -> Detections:
        """Return the detections of the named classes, or of all classes, that have at least `min_score`."""
        if unknown_names := [name for name in names if name not in self.classes]:
            raise InputError(f"unknown class {unknown_names[0]!r}; the model has {', '.join(self.classes)}")
        return self[np.isin(self.names, names or self.classes) & (self.scores >= min_score)]

    def apply_thresholds(self, thresholds: Sequence[float]) -> Detections:
        """Return what `predict` would: the top-1 detections with a score above `thresholds[label]`."""
        return self[self.is_top1 & (self.scores > np.asarray(thresholds)[self.labels])]

    def remap_labels(self, label_map: np.ndarray, classes: list[str]) -> Detections:
        """Return the detections with `label_map[label]` as an index into `classes`. Those mapped to -1 are dropped."""
        return replace(self, labels=label_map[self.labels], classes=classes)[label_map[self.labels] >= 0]

    def draw(self, picture: ImageInput | None = None) -> Image.Image:
        """Return the image with the boxes drawn on it. An in-memory image must be passed again."""
        if picture is None and self.frame_reference:
            picture = self.frame_reference.load_frame()
        if picture is None and self.source is None:
            raise InputError("an in-memory image is not retained; pass it as draw(picture=...)")
        preprocess = PreprocessConfig(min(max(self.size_wh), _MAX_JPEG_SIDE_PX), pixel_range=self.pixel_range)
        image = str(self.source) if picture is None else picture
        return draw_boxes(image, self.normalized_xyxy, self.labels, self.classes, self.scores, preprocess)

    def to_annotations(self) -> list[Box]:
        """Return the detections as normalized annotations, without scores."""
        rows = zip(self.labels.tolist(), self.normalized_xyxy.tolist(), strict=True)
        return [Box(label, *corners) for label, corners in rows]

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with the names in `data["class_name"]`."""
        return import_optional("supervision").Detections(
            xyxy=self.boxes_xyxy.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            data={"class_name": np.array(self.names, str)},
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entry that `fsod predict` writes for this image or frame."""
        detections = [
            {"class": name, "label": label, "score": round(score, 5), "box_xyxy": [round(value, 2) for value in box]}
            for name, score, box, label in self
        ]
        frame_fields = {"source": self.source, "frame": self.frame, "seconds": self.seconds, "dropped": self.dropped}
        origin: dict[str, Any] = {"image": self.source} if self.frame is None else frame_fields
        return origin | {"width": self.size_wh[0], "height": self.size_wh[1], "detections": detections}
