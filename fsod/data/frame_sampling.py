"""Frames of videos as candidates for labelling: small previews first, and then the selected frames at full quality."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from fsod.config.preprocess import PreprocessConfig
from fsod.data.recordings import FrameName, parse_frame_name
from fsod.errors import InputError
from fsod.media.frame_files import get_frame_stem, write_frame_file
from fsod.media.image import read_image
from fsod.media.video_index import VideoIndex
from fsod.utils.paths import make_output_names
from fsod.utils.progress import Progress
from fsod.utils.threads import parallel_map

MAX_SAMPLED_FRAMES = 600  # from all videos, unless more are needed for the requested count
_MIN_CANDIDATES_PER_SELECTION, _MIN_STRIDE_FRAMES = 8, 10


class SampledFrame(NamedTuple):
    """The origin of a preview."""

    video_path: str
    packet_number: int
    seconds: float
    is_labelled: bool


class FrameSampler:
    """Samples evenly from videos. `errors` has one message for each video that cannot be read."""

    def __init__(self, video_paths: Iterable[str]) -> None:
        self._names, self._indices = make_output_names(video_paths, "-"), {}
        self.frames: dict[str, SampledFrame] = {}  # by the path of the preview
        self.errors: list[str] = []
        for path in self._names:
            try:
                self._indices[path] = VideoIndex(path)
            except InputError as error:
                self.errors.append(str(error))

    def write_previews(
        self,
        directory: Path,
        selection_count: int,
        labelled_paths: Collection[str],
        preprocess: PreprocessConfig,
        threads: int,
        show_progress: bool,
    ) -> None:
        """Write enough candidates for `selection_count`, and the frames that `labelled_paths` name, to `directory`."""
        total_count = sum(map(len, self._indices.values())) or 1
        sample_count = max(
            min(total_count / _MIN_STRIDE_FRAMES, MAX_SAMPLED_FRAMES), _MIN_CANDIDATES_PER_SELECTION * selection_count
        )
        labelled_names = [name for name in map(parse_frame_name, labelled_paths) if name and name.is_video]

        def write_chunk(index: VideoIndex, packet_numbers: np.ndarray) -> list[tuple[str, int, float]]:
            previews = []
            for frame in index.read_frames(packet_numbers.tolist()):
                path = directory / f"{get_frame_stem(self._names[str(frame.source)], frame.index)}.jpg"
                path.write_bytes(cv2.imencode(".jpg", read_image(frame, preprocess)[0][..., ::-1])[1].tobytes())
                previews.append((str(path), frame.packet_number or 0, frame.seconds))
                progress_bar.update()
            return previews

        with Progress("Decoding" if show_progress and self._indices else None, None, "frames") as progress_bar:
            for video_path, index in self._indices.items():
                labelled = index.get_packet_numbers(self._find_frame_indices(video_path, labelled_names))
                numbers = sorted({*index.sample_packets(math.ceil(sample_count * len(index) / total_count)), *labelled})
                chunks = parallel_map(partial(write_chunk, index), np.array_split(numbers, threads), threads)
                previews = sorted(chain.from_iterable(chunks))
                for path, number, seconds in previews:
                    self.frames[path] = SampledFrame(video_path, number, seconds, number in labelled)
                if len(previews) < max(len(numbers), 1):
                    self.errors.append(
                        f"{video_path}: corrupt video; decoded {len(previews)} of {len(numbers)} sampled frames"
                    )

    def write_frames(self, preview_paths: Iterable[str], directory: Path) -> dict[str, Path]:
        """Write the frames of some previews losslessly, and return preview path -> written path."""
        previews_by_video: defaultdict[str, dict[int | None, str]] = defaultdict(dict)
        for path in preview_paths:
            previews_by_video[self.frames[path].video_path][self.frames[path].packet_number] = path
        return {
            previews[frame.packet_number]: write_frame_file(directory, self._names[video_path], frame)
            for video_path, previews in previews_by_video.items()
            for frame in self._indices[video_path].read_frames(
                [self.frames[path].packet_number for path in previews.values()]
            )
        }

    def _find_frame_indices(self, video_path: str, frame_names: list[FrameName]) -> list[int]:
        own_name = parse_frame_name(f"{get_frame_stem(self._names[video_path], 0)}.jpg")
        return [int(name.time[-1]) for name in frame_names if own_name and name.recording == own_name.recording]
