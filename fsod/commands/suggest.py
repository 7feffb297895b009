"""`fsod.suggest`: the images to label next."""

import os
import shutil
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from energy.host import count_usable_cores
from fsod.config.preprocess import PreprocessConfig
from fsod.config.settings import DeviceOptions
from fsod.config.validation import PositiveInt, Seed, parse_option
from fsod.data.formats.prelabels import write_prelabels
from fsod.data.formats.yolo_labels import write_class_names
from fsod.data.frame_sampling import FrameSampler
from fsod.data.integrity import verify_images
from fsod.data.loader import read_dataset
from fsod.data.recordings import parse_frame_name
from fsod.data.scenes import Scenes, find_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.errors import InputError, raise_if_errors
from fsod.inference.model import Model, load
from fsod.inference.weights import resolve_weights
from fsod.media.sources import expand_sources
from fsod.media.urls import redact_url
from fsod.media.video import is_stream
from fsod.structures.dataset import Sample, merge_value_ranges
from fsod.utils.atomic import find_free_path, write_atomically
from fsod.utils.meters import create_meter
from fsod.utils.paths import PathLike, PathsLike, make_output_names, require_outside, to_path_list
from fsod.utils.progress import Progress

if TYPE_CHECKING:
    from fsod.active_learning import Patches

MAX_IMAGES = 200_000
_MIN_UNCERTAIN_SCORE = 0.1
_IMAGES_FOR_STATISTICS = 32
_PREVIEW_SIZE = PreprocessConfig(512)


@dataclass(frozen=True)
class Suggestions:
    """The selected images, most informative first, and the cost of selecting them."""

    images: list[str]  # a frame is its written file, or `VIDEO#t=SECONDS` without an output directory
    folder: Path | None
    candidates: int = field(repr=False)  # the number of unlabelled images
    already_labelled: int = field(repr=False)
    unreadable: list[str] = field(repr=False)  # one error message per failed file
    seconds: float = field(repr=False)
    wh: float = field(repr=False)
    energy: dict[str, Any] = field(repr=False)  # `Meter.get_provenance`


def suggest(
    images: PathsLike,
    count: int,
    *,
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    weights: PathLike | None = None,
    threads: int | None = None,
    probe: str | None = None,
    tdp: float | None = None,
    progress: bool = True,
) -> Suggestions:
    """Return `count` diverse, representative unlabelled images or video frames, and write them to `out`.

    With `model`, its uncertain detections have the most weight, and `out` gets its detections as pre-labels.
    """
    count, seed = parse_option("count", count, PositiveInt), parse_option("seed", seed, Seed)
    sources, threads = to_path_list(images), DeviceOptions.parse_values(threads=threads).threads or count_usable_cores()
    for source_directory in filter(Path.is_dir, map(Path, sources)) if out else ():
        require_outside(Path(out or ""), source_directory)
    with (
        create_meter(probe, tdp) as meter,
        write_atomically(Path(out), is_directory=True) if out else nullcontext() as staging_directory,
        tempfile.TemporaryDirectory() as preview_directory,
    ):
        image_paths, video_paths = _list_inputs(sources)
        model = model if model is None or isinstance(model, Model) else load(model, threads=threads)
        samples, errors = verify_images([Sample(path, path, ()) for path in image_paths], threads)
        labelled_paths, classes = _find_labelled_images(samples, sources, model)

        sampler = FrameSampler(video_paths)
        known_paths = [*labelled_paths, *(entry.path for entry in (model.metadata.training_images if model else ()))]
        preprocess = model.preprocess if model else _PREVIEW_SIZE
        sampler.write_previews(Path(preview_directory), count, known_paths, preprocess, threads, progress)
        samples += [Sample(path, os.path.basename(path), ()) for path in sampler.frames]
        labelled_paths |= {path for path, frame in sampler.frames.items() if frame.is_labelled}
        errors += sampler.errors
        if not samples:
            raise_if_errors(errors or ["expected at least one image"])
        if len(labelled_paths) == len(samples):
            raise InputError(f"all {len(samples)} images are already labelled; pass unlabelled images")

        scenes = find_scenes(samples, ThumbnailCache(threads), links_recordings=False)
        patches = _extract_patches(samples, model, seed, weights, threads, progress)
        selected = _select_paths(patches, scenes, labelled_paths, count, seed)
        locations = {path: f"{frame.video_path}#t={frame.seconds:g}" for path, frame in sampler.frames.items()}
        if staging_directory and out:
            written = sampler.write_frames([path for path in selected if path in sampler.frames], staging_directory)
            locations = {path: str(Path(out, file.name)) for path, file in written.items()}
            written |= _copy_images([path for path in selected if path not in written], scenes, staging_directory)
            _write_annotations([written[path] for path in selected], Path(out).resolve().name, model, classes)
    counts = len(samples) - len(labelled_paths), len(labelled_paths)
    selected, output_directory = [locations.get(path, path) for path in selected], Path(out) if out else None
    return Suggestions(selected, output_directory, *counts, errors, meter.seconds, meter.wh, meter.get_provenance())


def _list_inputs(sources: list[str]) -> tuple[list[str], list[str]]:
    """Return the image files and the video files, each once."""
    paths, videos = expand_sources(sources)
    if stream := next(filter(is_stream, videos), None):
        raise InputError(f"{redact_url(stream)}: suggest reads files, not streams; record a video first")
    paths = list({os.path.realpath(path): path for path in paths}.values())
    if len(paths) > MAX_IMAGES:
        raise InputError(f"{len(paths):,} images is more than the limit of {MAX_IMAGES:,}; pass a subset")
    return [path for path in paths if path not in videos], [path for path in paths if path in videos]


def _find_labelled_images(samples: list[Sample], sources: list[str], model: Model | None) -> tuple[set[str], list[str]]:
    """Return the paths of the samples that have labels or that trained `model`, and the classes of those labels."""
    directories = {os.path.abspath(source) for source in sources if os.path.isdir(source)}
    absolute_paths = [os.path.abspath(sample.path) for sample in samples]
    prefixes = tuple(os.path.join(directory, "") for directory in directories)
    directories |= {os.path.dirname(path) for path in absolute_paths if not path.startswith(prefixes)}
    labelled_paths: set[str] = set()
    classes: list[str] = []
    for directory in sorted(directories):
        is_images_directory = os.path.basename(directory).lower() == "images"  # its labels are in a sibling directory
        with suppress(InputError):  # no annotations yet
            root = os.path.dirname(directory) if is_images_directory else directory
            dataset = read_dataset(root, strict=False, unlabelled="skip")
            labelled_paths.update(sample.path for sample in dataset.samples)
            classes += [name for name in dataset.classes if name not in classes]
    checksums = {entry.sha256 for entry in model.metadata.training_images} if model else set()
    checksums |= {sample.sha256 for sample, path in zip(samples, absolute_paths, strict=True) if path in labelled_paths}
    return {sample.path for sample in samples if sample.sha256 in checksums}, classes


def _extract_patches(
    samples: list[Sample], model: Model | None, seed: int, weights: PathLike | None, threads: int, show_progress: bool
) -> dict[str, Patches]:
    # PyTorch is imported here, so that the meter includes it.
    from fsod.active_learning import PatchExtractor
    from fsod.inference.backends.pytorch import load_detector
    from fsod.utils.device import DeviceConfig

    config, paths = DeviceConfig.from_options(threads=threads), [sample.path for sample in samples]
    if (detector := model.detector if model else None) is None:
        if (weights_path := resolve_weights(weights)) is None:
            raise InputError("invalid value 'none' for weights: suggest needs a pretrained backbone")
        detector = load_detector(weights_path)
    sample_paths = np.random.default_rng(seed).permutation(paths)[:_IMAGES_FOR_STATISTICS].tolist()
    pixel_range = model.preprocess.pixel_range if model else merge_value_ranges(samples)
    extractor = PatchExtractor(detector.backbone, pixel_range, sample_paths, config)

    detection_filter = model.create_filter(conf=_MIN_UNCERTAIN_SCORE) if model else None

    def extract_patches(path: str) -> Patches:
        detections = model.predict_image(path, detection_filter) if model and detection_filter else None
        return extractor.extract_patches(path, detections)

    patches = {}
    with Progress("Embedding" if show_progress else None, len(paths), "images") as progress_bar:
        for path, image_patches in zip(paths, config.map_images(extract_patches, paths), strict=True):
            patches[path] = image_patches
            progress_bar.update()
    return patches


def _select_paths(
    patches: dict[str, Patches], scenes: Scenes, labelled_paths: set[str], count: int, seed: int
) -> list[str]:
    from fsod.active_learning import select_images

    paths = list(patches)
    labelled_indices = [index for index, path in enumerate(paths) if path in labelled_paths]
    indices = select_images(list(patches.values()), [scenes.ids[path] for path in paths], labelled_indices, count, seed)
    return [paths[index] for index in indices]


def _copy_images(paths: list[str], scenes: Scenes, directory: Path) -> dict[str, Path]:
    """Return source -> copy. A frame whose recording is named only by its directory gets that name as a prefix."""
    recording_names = {frame.path: name for name, frames in scenes.recordings.items() for frame in frames}
    copies = {}
    for path, stem in make_output_names(paths, "-").items():
        copy = directory / f"{stem}{Path(path).suffix}"
        frame_name, recording_name = parse_frame_name(str(copy)), recording_names.get(path)
        if recording_name and frame_name and frame_name.recording != recording_name:
            copy = directory / f"{recording_name}-{Path(path).name}"
        copies[path] = Path(shutil.copyfile(path, find_free_path(copy)))
    return copies


def _write_annotations(image_paths: list[Path], directory_name: str, model: Model | None, classes: list[str]) -> None:
    if classes := model.classes if model else classes:
        write_class_names(image_paths[0].with_name("classes.txt"), classes)
    if model:
        write_prelabels(directory_name, image_paths, model.predict(image_paths), classes)
