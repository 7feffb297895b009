"""`fsod.predict`: detections for images, videos and live sources, written as they arrive, with their energy cost."""

import errno
import shutil
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from energy import Meter, Span
from fsod.config.validation import PositiveFloat, parse_option
from fsod.enums import PredictionFormat
from fsod.errors import InputError, RunError, SourceLostError, Terminated
from fsod.inference.backends.base import Backend
from fsod.inference.model import Model, resolve_model
from fsod.inference.options import Confidence, DetectionFilter
from fsod.inference.postprocess import NMS_IOU
from fsod.inference.writers import ImageResultWriter, LabelWriter, VideoResultWriter
from fsod.media.frame import Frame
from fsod.media.image import ImageInput
from fsod.media.sources import expand_sources
from fsod.media.video import DEFAULT_TIMEOUT_SECONDS, VideoReader, is_stream
from fsod.structures.detections import Detections
from fsod.utils.atomic import find_free_path, write_atomically
from fsod.utils.meters import attach_gpu_probe, create_meter
from fsod.utils.paths import PathLike, PathsLike, make_output_names, require_outside, to_path_list
from fsod.utils.progress import Progress

_WARMUP_IMAGES = 4
# Inference and writing alternate in batches, so that the meter can separate their energy.
_IMAGE_BATCH_SIZE, _FRAME_BATCH_SIZE = 128, 24


@dataclass(frozen=True)
class PredictionSummary:
    """The output directory, counts and costs of `predict`. A video frame counts as an image."""

    folder: Path
    images: int
    detections: int
    precision: str = field(repr=False)
    ms_per_image: float = field(repr=False)  # including decoding and writing
    joules_per_image: float = field(repr=False)
    steady_ms: float | None = field(repr=False)  # per image after warm-up, without drawing and writing
    steady_joules: float | None = field(repr=False)
    break_even_images: int | None = field(repr=False)  # inference on this many images costs as much as the fine-tuning
    dropped_frames: int = field(repr=False)
    interrupted: bool = field(repr=False)
    energy: dict[str, Any] = field(repr=False)  # `Meter.get_provenance`
    unreadable: list[str] = field(repr=False)  # one error message per failed file
    failure: str | None = field(repr=False)  # why it ended early: a lost live source, or output that was not written
    signal_number: int | None = field(repr=False)  # of the interruption


def predict(
    model: Model | PathLike,
    images: PathsLike,
    out: PathLike | None = None,
    *,
    conf: Confidence = None,
    iou: float = NMS_IOU,
    max_det: int | None = None,
    classes: Iterable[str | int] | None = None,
    keep_coco: bool = False,
    format: str = "json",
    pictures: bool = True,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    probe: str | None = None,
    tdp: float | None = None,
    progress: bool = True,
    **load_options: Any,
) -> PredictionSummary:
    """Write detections, and annotated images with `pictures`, to `out`. Return a summary that lists failed files.

    A live source fails if it has no frame for `timeout` seconds. The results before a failure or a signal are kept.
    """
    has_labels = parse_option("format", format, PredictionFormat) is PredictionFormat.YOLO
    timeout, sources = parse_option("timeout", timeout, PositiveFloat), to_path_list(images)
    paths, videos = expand_sources(sources)
    streams = _order_streams([path for path in paths if path in videos and is_stream(path)], timeout)
    output_names = make_output_names(path for path in paths if path not in streams)
    output_names |= {source: f"live-{number}" for number, source in enumerate(streams, 1)}
    if out is None:
        out = find_free_path(Path("predictions"))
        for source_directory in filter(Path.is_dir, map(Path, sources)):
            require_outside(out, source_directory)
    model = resolve_model(model, load_options)
    detection_filter = model.create_filter(conf=conf, iou=iou, max_det=max_det, classes=classes, keep_coco=keep_coco)

    with ExitStack() as stack:
        directory, meter = stack.enter_context(write_atomically(Path(out), is_directory=True)), create_meter(probe, tdp)
        if videos:  # publish the directory now, so that results are readable during the run and survive any exit
            stack.close()
            directory = Path(out).resolve()
        total = None if videos else len(output_names)
        progress_bar = stack.enter_context(Progress("Predicting" if progress else None, total, "images"))
        job = _PredictionJob(model, detection_filter, meter, progress_bar)
        if videos:
            stack.callback(lambda: job.image_count or shutil.rmtree(directory))
        attach_gpu_probe(stack.enter_context(meter), model.options.device)
        label_writer = LabelWriter(directory, model.get_backend(keep_coco).classes) if has_labels else None
        try:
            with closing(ImageResultWriter(directory, output_names, pictures, label_writer)) as image_writer:
                job.process_images([path for path in output_names if path not in videos], image_writer)
            for source in (path for path in output_names if path in videos):
                with closing(VideoResultWriter(directory, output_names[source], pictures, label_writer)) as writer:
                    job.process_video(source, timeout, writer)
        except (KeyboardInterrupt, Terminated) as interruption:
            if not job.image_count:
                raise
            job.signal_number = interruption.signal_number if isinstance(interruption, Terminated) else signal.SIGINT
        except OSError as error:
            if not videos:
                raise
            job.failure = f"cannot write to {out}: {error.strerror}"
        if not job.image_count:
            raise RunError(job.failure) if job.failure else InputError("\n".join(job.errors) or "expected an image")
    return job.build_summary(Path(out))


def _order_streams(streams: list[str], timeout_seconds: float) -> list[str]:
    """Return remote files before the live source. There may be only one of those, because it does not end."""

    def is_live(source: str) -> bool:
        if not source.lower().startswith(("http://", "https://")):
            return True
        with closing(VideoReader(source, timeout_seconds)) as video:
            return video.is_live

    live_sources = list(filter(is_live, streams)) if len(streams) > 1 else streams
    if len(live_sources) > 1:
        raise InputError(f"predict reads one live source, but got {len(live_sources)}; run one command for each")
    return [source for source in streams if source not in live_sources] + live_sources


@dataclass
class _PredictionJob:
    model: Model
    detection_filter: DetectionFilter
    meter: Meter
    progress_bar: Progress
    image_count: int = 0  # whose results were written
    steady_count: int = 0  # inferences after the warm-up
    detection_count: int = 0
    dropped_count: int = 0
    signal_number: int | None = None
    failure: str | None = None
    errors: list[str] = field(default_factory=list)

    def process_images(self, paths: list[str], writer: ImageResultWriter) -> None:
        def try_write(detections: Detections) -> str | None:
            try:
                writer.write_files(detections)
            except (OSError, InputError) as error:
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise
                return f"{detections.source}: cannot write its preview or labels: {error}"
            return None

        for batch in self._predict_batches(iter(paths), _IMAGE_BATCH_SIZE):
            results = [detections for _, detections in batch]
            for detections in results:
                writer.append_json(detections)
                self._count_result(detections)
            self.errors += filter(None, self._backend.map_images(try_write, results))

    def process_video(self, source: str, timeout_seconds: float, writer: VideoResultWriter) -> None:
        try:
            video = VideoReader(source, timeout_seconds)
        except InputError as error:
            self.errors.append(str(error))
            return
        with closing(self._read_until_error(video)) as frames:
            for batch in self._predict_batches(frames, 1 if video.is_live else _FRAME_BATCH_SIZE):
                for frame, detections in batch:
                    writer.write_frame(frame, detections)
                    self._count_result(detections)

    def build_summary(self, directory: Path) -> PredictionSummary:
        meter, image_count, training_joules = self.meter, max(self.image_count, 1), self.model.metadata.training_joules
        inference, waiting = (meter.spans.get(name, Span(name)) for name in ("inference", "wait"))
        steady_joules = (inference.joules + waiting.joules) / self.steady_count if self.steady_count else None
        return PredictionSummary(
            directory,
            self.image_count,
            self.detection_count,
            self._backend.precision,
            ms_per_image=1000 * meter.seconds / image_count,
            joules_per_image=meter.joules / image_count,
            steady_ms=1000 * inference.seconds / self.steady_count if self.steady_count else None,
            steady_joules=steady_joules,
            break_even_images=round(training_joules / steady_joules) if training_joules and steady_joules else None,
            dropped_frames=self.dropped_count,
            interrupted=self.signal_number is not None,
            energy=meter.get_provenance(),
            unreadable=self.errors,
            failure=self.failure,
            signal_number=self.signal_number,
        )

    @property
    def _backend(self) -> Backend:
        return self.model.get_backend(self.detection_filter.keep_coco)

    def _count_result(self, detections: Detections) -> None:
        self.image_count += 1
        self.detection_count += len(detections)
        self.dropped_count = max(self.dropped_count, detections.dropped)

    def _predict_batches(self, images: Iterator[Any], batch_size: int) -> Iterator[list[tuple[Any, Detections]]]:
        """A batch size of 1 is for a live source, whose waiting time must not count as latency."""
        while True:
            is_warm, results, interruption = self.image_count >= _WARMUP_IMAGES, [], None
            inputs: Iterable[Any] = islice(images, batch_size if is_warm else min(batch_size, _WARMUP_IMAGES))
            if batch_size == 1:
                with self.meter.span("wait" if is_warm else "warm-up"):
                    inputs = list(inputs)
            with self.meter.span("inference" if is_warm else "warm-up"), self._backend.use_threads():
                map_inputs: Any = map if batch_size == 1 else self._backend.map_images
                try:
                    results += map_inputs(self._try_predict, inputs)
                except (KeyboardInterrupt, Terminated) as error:  # raised again once the finished results are written
                    interruption = error
            batch = [result for result in results if isinstance(result, tuple)]
            self.errors += [str(result) for result in results if isinstance(result, InputError)]
            self.steady_count += len(batch) if is_warm else 0
            yield batch
            self.progress_bar.update(len(results))
            if interruption:
                raise interruption
            if not results:
                return

    def _try_predict(self, image: ImageInput) -> tuple[ImageInput, Detections] | InputError:
        try:
            return image, self.model.predict_image(image, self.detection_filter)
        except InputError as error:
            return error

    def _read_until_error(self, video: VideoReader) -> Generator[Frame]:
        try:
            yield from video
        except InputError as error:
            self.errors.append(str(error))
        except SourceLostError as error:
            self.failure = str(error)
