"""`fsod.export`: a model for another runtime, benchmarked against the original."""

import copy
import logging
import math
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path, PosixPath
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fsod.config.validation import ImageSize, Options
from fsod.data.formats.yolo_labels import write_class_names
from fsod.data.recorded_task import load_recorded_task
from fsod.enums import ExportFormat
from fsod.errors import InputError, format_count
from fsod.evaluation.coco_eval import compute_map
from fsod.evaluation.thresholds import shift_scores
from fsod.exporters import quantization
from fsod.exporters.onnx import build_onnx_model, save_onnx_model
from fsod.exporters.openvino import convert_to_openvino, save_openvino_model
from fsod.exporters.ultralytics_subprocess import save_ultralytics_checkpoint
from fsod.inference.backends.export_metadata import ExportInfo, build_export_metadata
from fsod.inference.model import Model, load
from fsod.records.model_metadata import ModelMetadata
from fsod.structures.dataset import GroundTruth, Sample, collect_labels
from fsod.structures.task import Task
from fsod.utils.atomic import write_atomically
from fsod.utils.meters import create_meter
from fsod.utils.optional_imports import require_packages
from fsod.utils.paths import PathLike, PathsLike, require_existing_paths
from yolov8_lite import Detector

_TIMED_IMAGES = 60
_SUFFIX_AND_PACKAGES = {
    ExportFormat.ONNX: (".onnx", ["onnx", "onnxscript"]),
    ExportFormat.OPENVINO: ("_openvino_model", ["onnx", "onnxscript", "openvino"]),
    ExportFormat.ULTRALYTICS: (".pt", ["ultralytics"]),
}

logger = logging.getLogger("fsod")


class ModelBenchmark(NamedTuple):
    """One model's accuracy in percent, size, and cost from an image file to boxes after warm-up."""

    precision: str
    map50_95: float
    megabytes: float
    ms_per_frame: float
    joules_per_frame: float


class ExportBenchmark(NamedTuple):
    """An export and its original on the same images."""

    pictures: str  # a description of the images
    original: ModelBenchmark
    exported: ModelBenchmark
    energy: dict[str, Any]  # `Meter.get_provenance`


class ExportResult(PosixPath):
    """The path of an export. `proof` is its benchmark, if the run's images are available."""

    proof: ExportBenchmark | None = None
    float_layers: str | None = None  # the layers of an int8 model that were not quantized


class _ExportOptions(Options):
    format: ExportFormat
    int8: bool
    input_size: tuple[ImageSize, ImageSize] | None
    min_threshold: Annotated[float, Field(gt=0, le=0.9)] | None


def export(
    model: PathLike,
    format: str,
    out: PathLike,
    *,
    int8: bool = False,
    input_size: tuple[int, int] | None = None,
    min_threshold: float | None = None,
    data: PathsLike | None = None,
    threads: int | None = None,
) -> ExportResult:
    """Write a run or checkpoint as "onnx", "openvino" or "ultralytics", and return its path and benchmark.

    `input_size` is a (width, height), by default a square. `min_threshold` raises all scores, in the same order, until
    the lowest class threshold has that value. `data` overrides the recorded location of the run's dataset.
    """
    options = _ExportOptions.parse_values(format=format, int8=int8, input_size=input_size, min_threshold=min_threshold)
    result = ExportResult(out)
    _check_request(options, result)
    original = load(model, threads=threads, precision="fp32")
    detector, metadata = _prepare_detector(original, options.min_threshold)
    task, skip_reason = _load_task(original, require_existing_paths(data))
    if int8 and not task:
        raise InputError(f"--int8 calibrates on the run's training images, but {skip_reason}")

    is_directory = options.format is ExportFormat.OPENVINO
    with ExitStack() as stack:
        labels_path = None if is_directory else stack.enter_context(write_atomically(Path(f"{result}.labels.txt")))
        path = stack.enter_context(write_atomically(Path(out), is_directory=is_directory))
        write_class_names(labels_path or path / "labels.txt", original.classes)
        if options.format is ExportFormat.ULTRALYTICS:
            save_ultralytics_checkpoint(detector, path)
        else:
            result.float_layers = _write_graph(detector, metadata, options, task, path, threads)
        if task and (options.format is not ExportFormat.ONNX or find_spec("onnxruntime")):
            result.proof = _benchmark_export(original, load(path, threads=threads, precision="fp32"), task)
        else:
            logger.info("The export was not benchmarked, because %s", skip_reason or "onnxruntime is not installed")
    return result


def _check_request(options: _ExportOptions, path: Path) -> None:
    suffix, packages = _SUFFIX_AND_PACKAGES[options.format]
    if not path.name.endswith(suffix):
        raise InputError(f"--out {path} must end in {suffix}, by which other tools recognize the format")
    if options.format is ExportFormat.ULTRALYTICS and (options.int8 or options.input_size):
        raise InputError("--format ultralytics supports neither --int8 nor --input-size; use onnx or openvino")
    require_packages(*packages)
    if options.int8:
        require_packages("nncf", "onnxruntime" if options.format is ExportFormat.ONNX else "openvino")


def _prepare_detector(model: Model, min_threshold: float | None) -> tuple[Detector, ModelMetadata]:
    """Return a copy of the detector and its metadata. Any logit offset is in the weights, for other consumers."""
    if model.detector is None:
        raise InputError(f"{model.path} is already an export; pass its run directory")
    detector, metadata = copy.deepcopy(model.detector), model.metadata.model_copy(update={"logit_offset": 0.0})
    lowest = min(model.thresholds.values())
    if min_threshold and lowest < min_threshold:
        offset = math.log(min_threshold / (1 - min_threshold)) - math.log(lowest / (1 - lowest))
        detector.add_logit_offset(offset)
        metadata.thresholds = {name: round(shift_scores(value, offset), 6) for name, value in model.thresholds.items()}
    detector.metadata = metadata.to_file_metadata()
    return detector, metadata


def _load_task(model: Model, data: list[str]) -> tuple[Task | None, str]:
    """Return the run's task, or None and the reason."""
    if model.record is None:
        return None, "the model is not in its run directory"
    if (recorded := load_recorded_task(model.record, data)) is None:
        return None, f"the dataset is no longer at {model.record.options.data}; pass --data"
    return (None, f"the dataset has changed: {recorded.mismatches[0]}") if recorded.mismatches else (recorded.task, "")


def _write_graph(
    detector: Detector,
    metadata: ModelMetadata,
    options: _ExportOptions,
    task: Task | None,
    path: Path,
    threads: int | None,
) -> str | None:
    """Write an ONNX or OpenVINO model. For int8, return a description of the layers that stay in floating point."""
    imgsz = detector.image_size_px
    input_wh = options.input_size or (imgsz, imgsz)
    entries = build_export_metadata(ExportInfo(detector.classes, imgsz, metadata), input_wh)
    graph, save_graph, float_layers = build_onnx_model(detector, input_wh), save_onnx_model, None
    if options.format is ExportFormat.OPENVINO:
        graph, save_graph = convert_to_openvino(graph), save_openvino_model
    if options.int8 and task:
        # The candidates are never compared on the query set.
        samples = task.threshold_images if collect_labels(task.threshold_images) else task.support[:100]

        def measure_map(candidate: Any) -> float:
            save_graph(candidate, entries, path)
            return _measure_map(load(path, threads=threads, precision="fp32"), samples)

        tiles = quantization.collect_calibration_tiles(task.support, metadata.get_preprocess(imgsz), input_wh)
        graph, float_layers = quantization.quantize_within_tolerance(graph, tiles, measure_map)
        entries["precision"] = "int8"
    save_graph(graph, entries, path)
    return float_layers


def _measure_map(model: Model, samples: list[Sample]) -> float:
    return compute_map(GroundTruth(model.classes, samples), model.predict_for_evaluation(samples)).map50_95


def _benchmark_export(original: Model, exported: Model, task: Task) -> ExportBenchmark:
    if task.query and not task.is_cross_validated:
        samples, description = task.query, f"the run's {format_count(len(task.query), 'query image')}"
    else:
        samples = task.support
        description = (
            f"the run's {format_count(len(samples), 'training image')}, so only the difference in mAP is meaningful"
        )
    timed_paths = list(islice(cycle(sample.path for sample in samples), _TIMED_IMAGES))

    def benchmark_model(model: Model, span_name: str) -> ModelBenchmark:
        map50_95 = _measure_map(model, samples)  # also the warm-up
        with meter.span(span_name) as span:
            model.predict(timed_paths)
        model_files = model.path.glob("[!.]*") if model.path.is_dir() else [model.path]
        megabytes = sum(path.stat().st_size for path in model_files) / 1e6
        frame_ms, frame_joules = 1000 * span.seconds / _TIMED_IMAGES, span.joules / _TIMED_IMAGES
        return ModelBenchmark(model.get_backend().precision, map50_95, megabytes, frame_ms, frame_joules)

    with create_meter() as meter:
        benchmarks = benchmark_model(original, "original"), benchmark_model(exported, "exported")
        return ExportBenchmark(description, *benchmarks, meter.get_provenance())
