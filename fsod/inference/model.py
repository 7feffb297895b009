"""`Model` and `load`. A model from an export runs without importing PyTorch."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from energy.host import count_usable_cores
from fsod.config.settings import DEFAULT_CONFIDENCE, DeviceOptions
from fsod.config.validation import make_unknown_option_error
from fsod.enums import Precision
from fsod.errors import InputError, format_count
from fsod.evaluation.thresholds import shift_scores
from fsod.inference.backends.base import Backend
from fsod.inference.backends.export_metadata import is_export
from fsod.inference.backends.onnx_runtime import OnnxRuntimeBackend
from fsod.inference.backends.openvino import OpenVinoBackend
from fsod.inference.letterbox import letterbox
from fsod.inference.options import Confidence, DetectionFilter, PredictionOptions
from fsod.inference.postprocess import EVALUATION_MIN_SCORE, detect_objects, predict_for_evaluation
from fsod.inference.weights import resolve_checkpoint_path, resolve_weights
from fsod.media.frame import Frame
from fsod.media.image import ImageInput
from fsod.media.sources import ImageSource, iterate_images, may_block
from fsod.media.video_index import FrameReference
from fsod.records.model_metadata import ModelMetadata
from fsod.records.run import find_record_of_model
from fsod.structures.dataset import Sample
from fsod.structures.detections import Detections
from fsod.utils.paths import PathLike

if TYPE_CHECKING:
    from yolov8_lite import Detector


class Model:
    """A trained detector with its `classes` and `thresholds`. It can be pickled; an export pickles as its path."""

    def __init__(self, path: Path, options: DeviceOptions, base_weights: PathLike | None = None) -> None:
        self.path, self.options, self.record = path, options, find_record_of_model(path)
        self.detector: Detector | None = None  # None for an export
        self._base_weights = base_weights
        self._backends: dict[bool, Backend] = {}  # by `keep_coco`
        if is_export(path):
            self._backends[False] = backend = self._create_export_backend()
            self.classes, imgsz, self.metadata = backend.info
        else:
            from fsod.inference.backends.pytorch import load_detector
            from fsod.utils.device import DeviceConfig

            self.detector = load_detector(path).to(DeviceConfig.from_options(**dict(options)).device)
            self.classes, imgsz = self.detector.classes, self.detector.image_size_px
            self.metadata = ModelMetadata.from_file_metadata(self.detector.metadata, self.record)
            self.detector.add_logit_offset(self.metadata.logit_offset)
        self.preprocess = self.metadata.get_preprocess(imgsz)
        self.thresholds = {name: self.metadata.thresholds.get(name, DEFAULT_CONFIDENCE) for name in self.classes}

    def __repr__(self) -> str:
        name = self.path.parent.name if self.record else self.path.name
        class_names = ", ".join(self.classes[:5] + ["..."] if len(self.classes) > 5 else self.classes)
        class_count = format_count(len(self.classes), "class")
        return f"<Model {name}: {class_count} ({class_names}) at {self.preprocess.imgsz} px>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backends": {}}

    def predict(
        self, images: ImageSource, conf: Confidence = None, keep_coco: bool = False, **options: Any
    ) -> list[Detections]:
        """Return one `Detections` per image or video frame, above `conf` or else the model's thresholds.

        `images` is a file, directory, glob, video, encoded bytes, PIL image, (H, W, 3) RGB array or (3, H, W) tensor,
        or a list of those. `conf` is one threshold, or class name -> threshold. `keep_coco` adds the base model's
        detections. `options` are `iou`, `max_det` and `classes`.
        """
        return list(self.stream(images, conf, keep_coco, **options))

    __call__ = predict

    def stream(
        self, images: ImageSource, conf: Confidence = None, keep_coco: bool = False, **options: Any
    ) -> Iterator[Detections]:
        """Yield the results of `predict` with bounded memory. `images` may also be a camera or a stream."""
        detection_filter = self.create_filter(conf=conf, keep_coco=keep_coco, **options)
        backend, inputs = self.get_backend(keep_coco), iterate_images(images)
        lookahead = [] if may_block(images) else list(islice(inputs, 2))
        if len(lookahead) == 2:
            inputs = chain(lookahead, inputs)
            # Each frame is retained while its detections are current, so that drawing them needs no decoding.
            results = backend.map_images(lambda image: (image, self.predict_image(image, detection_filter)), inputs)
            yield from (detections for _, detections in results)
            return
        for image in chain(lookahead, inputs):
            with backend.use_threads():
                detections = self.predict_image(image, detection_filter)
            yield detections

    def create_filter(self, **options: Any) -> DetectionFilter:
        """Return the validated options of `predict`, with a threshold for each class of the backend."""
        parsed = PredictionOptions.parse_values(**options)
        return parsed.create_filter(self.get_backend(parsed.keep_coco).classes, list(self.thresholds.values()))

    def predict_image(self, image: ImageInput, detection_filter: DetectionFilter) -> Detections:
        """Return the detections of one image. Call it within the backend's `use_threads` or `map_images`."""
        thresholds, max_detections, nms_iou, keep_coco = detection_filter
        backend = self.get_backend(keep_coco)
        letterboxed = letterbox(image, self.preprocess, True, backend.input_wh)
        detections = detect_objects(backend, letterboxed, thresholds, True, max_detections, nms_iou)
        origin: dict[str, Any] = {"source": os.fspath(image)} if isinstance(image, str | os.PathLike) else {}
        if isinstance(image, Frame):
            origin = {
                "source": image.source,
                "frame": image.index,
                "seconds": image.seconds,
                "dropped": image.dropped_count,
                "frame_reference": FrameReference(image),
            }
        detections = replace(detections, pixel_range=self.preprocess.pixel_range, **origin)
        if keep_coco:
            return detections[np.argsort(detections.labels >= len(self.classes), kind="stable")]
        return detections

    def predict_for_evaluation(self, samples: list[Sample]) -> list[Detections]:
        """Return each sample's detections under the mAP protocol of a run."""
        min_score = shift_scores(EVALUATION_MIN_SCORE, self.metadata.logit_offset)
        return predict_for_evaluation(self.get_backend(), samples, self.preprocess, min_score=min_score)

    def get_backend(self, keep_coco: bool = False) -> Backend:
        """Return the cached backend. With `keep_coco`, the base model's classes follow this model's."""
        if keep_coco not in self._backends:
            self._backends[keep_coco] = self._create_backend(keep_coco)
        return self._backends[keep_coco]

    def _create_backend(self, keep_coco: bool) -> Backend:
        if self.detector is None:
            if keep_coco:
                raise InputError(f"--keep-coco needs a run directory or a checkpoint, but {self.path} is an export")
            return self._create_export_backend()
        from fsod.inference.backends.pytorch import TorchBackend, load_detector
        from fsod.utils.device import DeviceConfig

        config = DeviceConfig.from_options(**dict(self.options))
        base_detectors = [load_detector(self._resolve_base_path()).to(config.device)] if keep_coco else []
        return TorchBackend.from_detectors([self.detector, *base_detectors], config)

    def _create_export_backend(self) -> OnnxRuntimeBackend | OpenVinoBackend:
        options, threads = self.options, self.options.threads or count_usable_cores()
        if options.device != "cpu":
            raise InputError(f"--device {options.device} is not supported for an export; use cpu")
        if self.path.is_dir():
            return OpenVinoBackend(self.path, threads, options.precision)
        if options.precision == Precision.BF16:
            raise InputError("--precision bf16 is not supported for an ONNX export; use fp32")
        return OnnxRuntimeBackend(self.path, threads)

    def _resolve_base_path(self) -> Path:
        if self.record and not self.record.base and not self._base_weights:
            raise InputError("--keep-coco needs a base model, but this one was trained from scratch; pass --weights")
        recorded_path = self.record.base.path if self.record and self.record.base else ""
        if path := resolve_weights(self._base_weights or (recorded_path if os.path.isfile(recorded_path) else None)):
            return path
        raise InputError("--keep-coco needs a base model, but --weights is `none`; pass a checkpoint")


def load(
    model: PathLike,
    *,
    threads: int | None = None,
    device: str = "cpu",
    precision: str = "auto",
    weights: PathLike | None = None,
) -> Model:
    """Return the model of a run directory, checkpoint or export. `weights` is the base model for `keep_coco`."""
    options = DeviceOptions.parse_values(threads=threads, device=device, precision=precision)
    path = Path(os.path.abspath(model))
    return Model(path if path.exists() and is_export(path) else resolve_checkpoint_path(model), options, weights)


def resolve_model(model: Model | PathLike, load_options: dict[str, Any], **defaults: Any) -> Model:
    """Return a loaded model as it is, or else load it. Raise `InputError` for an option that would have no effect."""
    valid_names = list(inspect.signature(load).parameters)[1:]
    if unknown_names := load_options.keys() - valid_names:
        raise make_unknown_option_error(min(unknown_names), [*valid_names, *PredictionOptions.model_fields])
    if not isinstance(model, Model):
        return load(model, **defaults | load_options)
    if load_options:
        raise InputError(f"`{min(load_options)}` has no effect on a loaded model; pass it to fsod.load")
    return model
