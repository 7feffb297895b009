"""Validation during training, and selection of the best or last checkpoint."""

import copy
from dataclasses import dataclass, field

from torch import Tensor, nn

from energy import Meter
from fsod.config.preprocess import PreprocessConfig
from fsod.evaluation.coco_eval import compute_map
from fsod.inference.backends.pytorch import TorchBackend, make_inference_copy
from fsod.inference.letterbox import LetterboxedImage, letterbox
from fsod.inference.postprocess import predict_for_evaluation
from fsod.structures.dataset import GroundTruth, Sample
from fsod.utils.device import DeviceConfig
from yolov8_lite.fusion import copy_trained_weights

FEATURE_CACHE_BYTES = 2**29


@dataclass
class CheckpointSelector:
    """Writes the best validated weights into `target`, or the last weights if `validation` has no samples."""

    target: nn.Sequential  # the detector's own trained modules
    frozen_prefix: nn.Module
    validation: GroundTruth
    preprocess: PreprocessConfig
    config: DeviceConfig
    meter: Meter
    fitness_by_step: dict[int, float] = field(default_factory=dict)
    best_step: int = 0
    validations_since_best: int = 0
    _best_state: dict[str, Tensor] = field(default_factory=dict)
    _feature_cache: dict[Sample, LetterboxedImage] = field(default_factory=dict)
    _cached_bytes: int = 0

    def validate_checkpoint(self, model: nn.Module, step: int) -> None:
        """Evaluate `model`, a working copy of `target`, by Ultralytics' fitness: 0.1 mAP50 + 0.9 mAP50-95."""
        if not self.validation.samples or step in self.fitness_by_step:
            return
        with self.meter.span("validate"):
            copy_trained_weights(model, self.target)
            suffix = make_inference_copy(self.target, self.config)
            backend = TorchBackend(self.frozen_prefix, [suffix], self.validation.classes, self.config)
            predictions = predict_for_evaluation(
                backend,
                self.validation.samples,
                self.preprocess,
                load_image=lambda sample: self._load_features(sample, backend),
            )
            metrics = compute_map(self.validation, predictions)
            self.fitness_by_step[step] = 0.1 * metrics.map50 + 0.9 * metrics.map50_95
            self.validations_since_best += 1
            if self.fitness_by_step[step] >= self.fitness_by_step.get(self.best_step, 0):
                self.best_step, self.validations_since_best = step, 0
                self._best_state = copy.deepcopy(self.target.state_dict())

    def restore_best(self, model: nn.Module, step: int) -> None:
        """Validate the final `model`, and leave the selected weights in `target`."""
        self.validate_checkpoint(model, step)
        if self._best_state:
            self.target.load_state_dict(self._best_state)
        else:
            copy_trained_weights(model, self.target)
            self.best_step = step

    def _load_features(self, sample: Sample, backend: TorchBackend) -> LetterboxedImage:
        """The output of the frozen prefix never changes, so it is cached up to `FEATURE_CACHE_BYTES`."""
        if sample in self._feature_cache:
            return self._feature_cache[sample]
        image = letterbox(sample.path, self.preprocess, center=False)
        tiles = [tile._replace(content=backend.compute_features(tile.content)) for tile in image.tiles]
        image = image._replace(tiles=tiles)
        size_bytes = sum(tensor.nbytes for tile in image.tiles for tensor in tile.content)
        if self._cached_bytes + size_bytes <= FEATURE_CACHE_BYTES:
            self._cached_bytes += size_bytes
            self._feature_cache[sample] = image
        return image
