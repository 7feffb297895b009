"""Accuracy-aware int8 post-training quantization with NNCF, for an ONNX graph or an OpenVINO model."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import rich

from fsod.config.preprocess import PreprocessConfig
from fsod.data.splits import shuffle_by_name
from fsod.inference.backends.export_metadata import to_input_array
from fsod.inference.letterbox import letterbox
from fsod.structures.dataset import Sample
from fsod.utils.optional_imports import disable_telemetry, import_optional

MAX_CALIBRATION_IMAGES = 100
MAX_MAP_LOSS = 1.0
_BOX_DECODING_NODES = r"^(?!/network/)"  # one scale for pixels and scores would round every score to zero
# Description -> the node patterns that stay in floating point, from the fastest to the most accurate.
# NNCF matches each pattern at the start of a node name.
FLOAT_LAYER_CANDIDATES = {
    "the output layers": [r".*/output/"],
    "the output layers and the first stage": [r".*/output/", r".*/p1/"],
    "the output layers and the first two stages": [r".*/output/", r".*/p[12][/.]"],
    "the detection head and the first three stages": [r".*/(box|cls)\.\d/", r".*/p[123][/.]"],
}


def collect_calibration_tiles(
    samples: Sequence[Sample], preprocess: PreprocessConfig, input_wh: tuple[int, int]
) -> list[np.ndarray]:
    """Return up to 200 letterboxed (H, W, 3) uint8 inputs from up to 100 of the samples."""
    selected = shuffle_by_name(samples, 0)[:MAX_CALIBRATION_IMAGES]
    tiles = [tile.content for sample in selected for tile in letterbox(sample.path, preprocess, True, input_wh).tiles]
    return tiles[:: len(tiles) // (2 * MAX_CALIBRATION_IMAGES) + 1]


def quantize_within_tolerance(
    model: Any, tiles: list[np.ndarray], measure_map: Callable[[Any], float]
) -> tuple[Any, str]:
    """Return the fastest int8 model within `MAX_MAP_LOSS`, or else the most accurate, and its floating-point layers."""
    float_map, attempts = measure_map(model), []
    for description, patterns in FLOAT_LAYER_CANDIDATES.items():
        quantized = _quantize_model(model, tiles, patterns)
        attempts.append((float_map - measure_map(quantized), quantized, description))
        if attempts[-1][0] <= MAX_MAP_LOSS:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1:]


def _quantize_model(model: Any, tiles: list[np.ndarray], float_patterns: Sequence[str]) -> Any:
    nncf, console = import_optional("nncf"), rich.get_console()
    nncf.set_log_level(logging.ERROR)
    extension_logger = logging.getLogger("torch.utils.cpp_extension")  # warns of a missing GPU when NNCF imports it
    was_disabled, extension_logger.disabled = extension_logger.disabled, True
    was_quiet, console.quiet = console.quiet, True  # hides NNCF's progress bars
    try:
        with disable_telemetry, warnings.catch_warnings(action="ignore"):
            return nncf.quantize(
                model,
                nncf.Dataset(tiles, lambda pixels: {"images": to_input_array(pixels)}),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(tiles),
                ignored_scope=nncf.IgnoredScope(patterns=[_BOX_DECODING_NODES, *float_patterns]),  # raises on a miss
            )
    finally:
        extension_logger.disabled, console.quiet = was_disabled, was_quiet
