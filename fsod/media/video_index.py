"""Decoding selected frames of a video file, from the keyframe before each.

Frames are identified by their packet number and not by seeking, which is inexact in many containers.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import av
import numpy as np

from fsod.errors import InputError
from fsod.media.frame import Frame
from fsod.media.video import VideoReader, convert_frame

_recent_live_frames: deque[Frame] = deque(maxlen=4)  # keeps them available to a `FrameReference`


class VideoIndex:
    """The packets of a video file, which are listed without decoding them."""

    def __init__(self, path: str) -> None:
        self._path, rows, elapsed_seconds = path, [], 0.0
        with suppress(av.FFmpegError):  # a damaged file has the packets before the error
            for packet in VideoReader(path).iterate_packets():
                time_base = float(packet.time_base)
                seconds = elapsed_seconds if packet.pts is None else packet.pts * time_base
                elapsed_seconds += (packet.duration or 0) * time_base
                rows.append((seconds, packet.is_keyframe, packet.is_discard))
        seconds, is_keyframe, is_discarded = np.array(rows, float).reshape(-1, 3).T
        self._is_keyframe, numbers = is_keyframe > 0, np.arange(len(rows))
        self._start_numbers = np.maximum.accumulate(numbers * self._is_keyframe)  # the keyframe to decode from
        # A keyframe with an earlier timestamp than the one before it starts a new segment.
        segments = np.cumsum(np.diff(seconds[self._start_numbers], prepend=-np.inf) < 0)
        order = np.lexsort((seconds, segments))
        # An edit list hides frames, and a recording of a running stream starts with some that cannot be decoded.
        is_shown = (is_discarded == 0) & (numbers >= self._is_keyframe.argmax() if rows else False)
        self._display_order = order[is_shown[order]]
        self._frame_indices = np.zeros(len(rows), int)
        self._frame_indices[self._display_order] = np.arange(len(self._display_order))
        self._seconds = seconds - seconds[self._display_order[:1]].sum()
        self._cursor: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._cursor_number, self._lock = -1, threading.Lock()

    def __len__(self) -> int:
        return len(self._display_order)

    def get_packet_numbers(self, frame_indices: Iterable[int]) -> set[int]:
        """Return the packet numbers of those frames that exist."""
        return {int(self._display_order[index]) for index in frame_indices if index < len(self)}

    def sample_packets(self, count: int) -> list[int]:
        """Return the packet numbers of up to `count` evenly spaced frames. Keyframes are preferred, as the cheapest."""
        intervals = np.array_split(self._display_order, min(count, len(self))) if len(self) else []
        return [int(numbers[self._is_keyframe[numbers].argmax()]) for numbers in intervals]

    def read_frames(self, packet_numbers: Collection[int]) -> Iterator[Frame]:
        """Yield the frames of those packets that can be decoded."""
        remaining, is_needed = set(packet_numbers), np.zeros(len(self._is_keyframe), bool)
        # With open groups of pictures or intra refresh, a frame also depends on packets before its keyframe.
        for keyframe_count in (1, 3):
            if not remaining:
                return
            for number in remaining:
                start = number + 1
                for _ in range(keyframe_count):
                    start = self._start_numbers[max(start - 1, 0)]
                is_needed[start : number + 1] = True
            needed_numbers = set(np.flatnonzero(is_needed).tolist())
            with suppress(av.FFmpegError):
                for number, decoded in VideoReader(self._path).decode_packets(needed_numbers.__contains__):
                    if number in remaining:
                        remaining.remove(number)
                        yield self._to_frame(number, decoded)
                        if not remaining:
                            return

    def read_frame(self, packet_number: int) -> Frame:
        """Return one frame. Consecutive calls for a later frame continue decoding where the previous one stopped."""
        with self._lock:
            start_number, frame_indices = self._start_numbers[packet_number], self._frame_indices
            is_ahead = (
                frame_indices[start_number] - 1 <= frame_indices[self._cursor_number] < frame_indices[packet_number]
            )
            if self._cursor_number < 0 or not is_ahead:
                self._cursor = VideoReader(self._path).decode_packets(lambda number: number >= start_number)
            for number, decoded in self._cursor:
                self._cursor_number = number
                if number == packet_number:
                    return self._to_frame(number, decoded)
                if frame_indices[number] > frame_indices[packet_number]:
                    break
            self._cursor_number = -1
        if frame := next(self.read_frames([packet_number]), None):
            return frame
        raise InputError(f"{self._path}: cannot decode packet {packet_number} again")

    def _to_frame(self, number: int, decoded: av.VideoFrame) -> Frame:
        index, seconds = int(self._frame_indices[number]), round(float(self._seconds[number]), 4)
        return Frame(partial(convert_frame, decoded), self._path, index, seconds, 0, number)


class FrameReference:
    """Finds a frame again without retaining it: in memory while it is in use, and otherwise in its file."""

    def __init__(self, frame: Frame) -> None:
        self._get_frame, self._packet_number = weakref.ref(frame), frame.packet_number
        if frame.packet_number is None:
            _recent_live_frames.append(frame)
        else:
            self._path = os.path.abspath(str(frame.source))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_get_frame": None}

    def load_frame(self) -> Frame:
        """Return the frame, or raise `InputError` if it is an old frame of a stream."""
        if frame := self._get_frame and self._get_frame():
            return frame
        if self._packet_number is None:
            raise InputError(
                "this frame of a stream is no longer retained; call draw() while iterating over the stream"
            )
        return _load_index(self._path, os.path.getmtime(self._path)).read_frame(self._packet_number)


@lru_cache(1)
def _load_index(path: str, mtime: float) -> VideoIndex:
    return VideoIndex(path)
