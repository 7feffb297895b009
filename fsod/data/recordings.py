"""Finding the recording and the time of each frame, from `suggest`'s provenance or from file and directory names."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsod.data.formats.files import parse_split
from fsod.data.similarity import ThumbnailCache
from fsod.media.frame_files import read_provenance
from fsod.structures.dataset import Sample

type Recordings = dict[str, list[Sample]]  # name -> frames in order of time

# Fitted on the 13 benchmark datasets and five clips. The median correlation of consecutive images is at most 0.11 in a
# series of unrelated photos, and at least 0.25 in one video.
_MIN_MEDIAN_CORRELATION = 0.2
_NOISE_LEVELS = 2
_MAX_COMPARED_PAIRS = 16
_PRIOR_PAIR_COUNT = 4  # a shorter sequence follows the other sequences of its dataset
# Label Studio's prefix, which is not a date, and Roboflow's suffix.
_TOOL_AFFIXES = re.compile(r"^(?!\d{8}-)[0-9a-f]{8}(-|__)|(_(jpe?g|png))?\.rf\.\w+$", re.IGNORECASE)
_NUMBERED_STEM = re.compile(r"(.*?)(\d\d[-_.:]\d\d[-_.:]\d\d(?:\.\d+)?|\d+(?:\.\d+)?)\)?")  # a time, or a number
_CONTAINER = r"mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|m?ts|flv|h26[45]"
_VIDEO_PREFIX = re.compile(rf"(?<![a-z])({_CONTAINER}|frame)(?![a-z])", re.IGNORECASE)
_VIDEO_DIRECTORY = re.compile(rf"\.({_CONTAINER})(?![a-z])", re.IGNORECASE)
_GENERIC_WORD = rf"{_CONTAINER}|frames?|images?|imgs?|jpegimages"
_GENERIC_VIDEO_SUFFIX = re.compile(rf"((?<![a-z])({_GENERIC_WORD})|[\W_])*$", re.IGNORECASE)
_GENERIC_SUFFIX = re.compile(rf"((?<![a-z])({_GENERIC_WORD}|train|val|valid|test)|[\W_])*$", re.IGNORECASE)


class FrameName(NamedTuple):
    """What an image's path states about its origin."""

    recording: str
    time: tuple[float, ...]
    is_video: bool  # whether it names a video or a frame; other numbered files may be unrelated photos


def parse_frame_name(path: str) -> FrameName | None:
    """Return the origin of a numbered image. It is "a" for `a/29.jpg`, `a_29.jpg` and `a.mp4/frame_29.jpg`."""
    directory, file_name = os.path.split(path)
    stem = read_provenance(path) or _TOOL_AFFIXES.sub("", os.path.splitext(file_name)[0])
    if not (match := _NUMBERED_STEM.fullmatch(stem)):
        return None
    recording, is_video = _name_recording(os.path.abspath(directory), match[1])
    return FrameName(recording, tuple(map(float, re.findall(r"\d+(?:\.\d+$)?", match[2]))), is_video)


def find_recordings(samples: Sequence[Sample], thumbnail_cache: ThumbnailCache) -> Recordings:
    """Return the numbered sequences that are named as a video, or whose consecutive images resemble each other."""
    frames_by_name = defaultdict(list)
    for sample in samples:
        if frame_name := parse_frame_name(sample.path):
            frames_by_name[frame_name.recording].append((frame_name, sample))
    sequences, correlations = {}, {}
    for name, frames in frames_by_name.items():
        sequences[name] = [sample for _, sample in sorted(frames, key=lambda frame: (frame[0].time, frame[1].name))]
        if not all(frame_name.is_video for frame_name, _ in frames):
            correlations[name] = _correlate_consecutive_images(sequences[name], thumbnail_cache)
    medians = [statistics.median(values) for values in correlations.values() if values]
    prior = [statistics.median(medians or [0])] * _PRIOR_PAIR_COUNT
    for name, values in correlations.items():
        if not values or statistics.median(values + prior) < _MIN_MEDIAN_CORRELATION:
            del sequences[name]
    return sequences


@lru_cache(1024)
def _name_recording(directory: str, prefix: str) -> tuple[str, bool]:
    """Return the file name's prefix or else the nearest directory that is specific, and whether they name a video."""
    is_video = bool(_VIDEO_PREFIX.search(prefix))
    recording = (_GENERIC_VIDEO_SUFFIX if is_video else _GENERIC_SUFFIX).sub("", prefix)
    for name in reversed(Path(directory).parts[1:]):
        if recording:
            break
        is_video |= (names_video := bool(_VIDEO_DIRECTORY.search(name)))
        recording = _GENERIC_VIDEO_SUFFIX.sub("", name)
        recording = "" if parse_split(recording) and not names_video else recording
    return recording.casefold(), is_video


def _correlate_consecutive_images(frames: list[Sample], thumbnail_cache: ThumbnailCache) -> list[float]:
    """Correlate the directions of gradients, which a shared background gives and a similar composition does not."""
    pairs = list(pairwise(frames))[:: len(frames) // _MAX_COMPARED_PAIRS + 1]
    gray = thumbnail_cache.get_thumbnails([frame for pair in pairs for frame in pair]).astype(np.float32)
    gradients = np.stack([np.diff(gray, axis=1)[:, :, :-1], np.diff(gray, axis=2)[:, :-1]], axis=-1)
    directions = gradients / (np.linalg.norm(gradients, axis=-1, keepdims=True) + _NOISE_LEVELS)
    directions /= np.sqrt(np.square(directions).sum((1, 2, 3), keepdims=True)) + 1e-6
    return (directions[0::2] * directions[1::2]).sum((1, 2, 3)).tolist()
