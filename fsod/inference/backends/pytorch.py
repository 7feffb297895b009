"""The PyTorch backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

import yolov8_lite
from fsod.config.preprocess import PreprocessConfig
from fsod.errors import InputError
from fsod.inference.postprocess import predict_for_evaluation
from fsod.structures.dataset import Sample
from fsod.structures.detections import Detections
from fsod.utils.device import DeviceConfig, compute_module_sha256
from yolov8_lite import MODULE_NAMES, Detector
from yolov8_lite.fusion import make_frozen_copy
from yolov8_lite.model import DetectionHead
from yolov8_lite.sparse_head import predict_candidates
from yolov8_lite.winograd import enable_winograd


class TorchBackend:
    """A `Backend` that runs a shared prefix of modules once, and then the remaining modules of each detector."""

    input_wh: tuple[int, int] | None = None

    def __init__(
        self, prefix: nn.Module, suffixes: Sequence[nn.Sequential], classes: list[str], config: DeviceConfig
    ) -> None:
        self.prefix, self._suffixes, self.classes, self._config = prefix, suffixes, classes, config
        self.precision, self.use_threads, self.map_images = str(config.precision), config.use_threads, config.map_images

    @classmethod
    def from_detectors(cls, detectors: Sequence[Detector], config: DeviceConfig) -> TorchBackend:
        """Return a backend for the concatenated classes of `detectors`. Their identical leading modules are shared."""
        shared_count = _count_shared_modules(detectors) if len(detectors) > 1 else 0
        prefix = make_inference_copy(detectors[0].get_sequential(MODULE_NAMES[:shared_count]), config)
        unshared_names = MODULE_NAMES[shared_count:]
        suffixes = [make_inference_copy(detector.get_sequential(unshared_names), config) for detector in detectors]
        return cls(prefix, suffixes, [name for detector in detectors for name in detector.classes], config)

    @torch.no_grad()
    def compute_features(self, pixels: np.ndarray) -> Any:
        """Return the output of the prefix for (H, W, 3) uint8 pixels. `predict_candidates` accepts it as well."""
        return self.prefix(self._config.to_input_tensor(pixels[None]))

    @torch.no_grad()
    def predict_candidates(self, content: Any, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        features = self.compute_features(content) if isinstance(content, np.ndarray) else content
        candidates = [
            predict_candidates(cast(DetectionHead, head), nn.Sequential(*body)(features), min_score)
            for *body, head in self._suffixes
        ]
        boxes, scores = zip(*candidates, strict=True)
        return torch.cat(boxes).cpu().numpy(), torch.block_diag(*scores).cpu().numpy()


def load_detector(path: Path) -> Detector:
    """Return the detector of a checkpoint, or raise `InputError`."""
    try:
        return yolov8_lite.load(path)
    except yolov8_lite.CheckpointError as error:
        raise InputError(str(error)) from error


def make_inference_copy[Module: nn.Module](module: Module, config: DeviceConfig) -> Module:
    """Return a frozen, fused copy of `module` with the fastest kernels for this CPU."""
    return cast(Module, enable_winograd(make_frozen_copy(module, config.dtype)))


def predict_samples(
    detector: Detector,
    samples: Sequence[Sample],
    preprocess: PreprocessConfig,
    config: DeviceConfig,
    max_detections: int | None = None,
) -> list[Detections]:
    """Return each sample's detections for mAP, computed in fp32 so that any machine can reproduce them."""
    backend = TorchBackend.from_detectors([detector], config.with_fp32())
    return predict_for_evaluation(backend, samples, preprocess, max_detections=max_detections)


def _count_shared_modules(detectors: Sequence[Detector]) -> int:
    for index, name in enumerate(MODULE_NAMES[:-1]):
        modules = [detector.get_submodule(name) for detector in detectors]
        if len({(compute_module_sha256(module), getattr(module, "level_count", None)) for module in modules}) > 1:
            return index
    return len(MODULE_NAMES) - 1
