"""Detecting lost and corrupt frames in a video file.

Irregular timestamps alone are no evidence, because healthy files have variable frame rates, edit lists and offsets.
"""

import math
import os
from collections import deque
from typing import Any

import av
from av.container import InputContainer

_MAX_MISSING_FRACTION, _MAX_MISSING_FRAMES = 0.01, 2  # containers round their declared duration
# The demuxers of these formats skip an unreadable range without an error. The values bound their header sizes.
_MAX_UNREAD_BYTES = {"matroska,webm": 512, "flv": 512, "asf": 16384}
_SYNC_BYTE_LAYOUTS = ((0, 188), (0, 192), (4, 192), (0, 204))  # offsets and strides of transport stream packets
_MAX_SYNC_CHECK_BYTES = 2**24
_MAX_REORDERED_PACKETS = 4  # a gap in the timestamps appears this many packets after its cause, at most


class DamageTracker:
    """Collects the evidence of damage from the packets of all streams, and from the video decoder."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, frame_seconds: float) -> None:
        self._container, self._stream_index, self._declared_count = container, stream.index, stream.frames
        self._frame_seconds = frame_seconds
        is_declared = container.duration and container.duration_estimation_method == "stream"
        self._declared_seconds = (container.duration or 0) / av.time_base if is_declared else 0.0
        self._max_unread_bytes = _MAX_UNREAD_BYTES.get(container.format.name, math.inf)
        self._packet_count, self._has_keyframe = 0, False
        self._start_byte = self._end_byte = self._suspect_packet_count = 0
        self._recent_positions: deque[int] = deque(maxlen=_MAX_REORDERED_PACKETS)
        self._previous_dts = math.inf
        self._end_seconds = self._video_end_seconds = 0.0
        self._first_error_seconds: float | None = None
        self.position_seconds = 0.0  # of the last decoded frame

    def add_packet(self, packet: av.Packet[Any]) -> None:
        """Record a packet of any stream."""
        if packet.is_corrupt or self._follows_unread_bytes(packet):
            self._suspect_packet_count = _MAX_REORDERED_PACKETS
        time_base = float(packet.time_base)
        end_seconds = (max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)) * time_base
        self._end_seconds = max(self._end_seconds, end_seconds)
        if packet.stream_index != self._stream_index:
            return
        self._has_keyframe |= packet.is_keyframe
        if packet.dts is not None:
            has_time_gap = (packet.dts - self._previous_dts) * time_base > 1.5 * self._frame_seconds
            if has_time_gap and (self._suspect_packet_count > 0 or self._has_lost_sync()):
                self.add_error()
            self._previous_dts = packet.dts
        self._recent_positions.append(self._start_byte)
        self._packet_count, self._suspect_packet_count = self._packet_count + 1, self._suspect_packet_count - 1
        self._video_end_seconds = max(self._video_end_seconds, end_seconds)

    def add_error(self) -> None:
        """Record undecodable data. That before the first keyframe is normal in a recording of a running stream."""
        if self._has_keyframe and self._first_error_seconds is None:
            self._first_error_seconds = self.position_seconds

    def describe_damage(self, decoded_count: int) -> str | None:
        """Return what is wrong with a file that was read to its end, or None."""
        # AVI counts empty frames, so the position of the last packet stands for the number of packets.
        reached_count = max(self._packet_count, self._video_end_seconds / self._frame_seconds)
        declared_count = self._declared_seconds / self._frame_seconds
        is_truncated = any(
            reached < (1 - _MAX_MISSING_FRACTION) * declared - _MAX_MISSING_FRAMES
            for reached, declared in (
                (reached_count, self._declared_count),
                (self._end_seconds / self._frame_seconds, declared_count),
            )
        )
        if decoded_count and not is_truncated and self._first_error_seconds is None:
            return None
        expected_count = self._declared_count or round(
            declared_count if is_truncated else self.position_seconds / self._frame_seconds + 1
        )
        total = f" of {expected_count}" if expected_count > decoded_count > 0 else ""
        error_seconds = self.position_seconds if self._first_error_seconds is None else self._first_error_seconds
        return f"decoded {decoded_count}{total} frames; the first error is after {error_seconds:.2f} s"

    def _follows_unread_bytes(self, packet: av.Packet[Any]) -> bool:
        previous_end = self._end_byte
        if packet.pos not in (None, -1, self._start_byte):  # the packets of one block share its position
            self._start_byte = self._end_byte = packet.pos
        self._end_byte += packet.size
        return previous_end > 0 and self._start_byte - previous_end > self._max_unread_bytes

    def _has_lost_sync(self) -> bool:
        """A transport stream has padding, so its unread bytes are checked for the periodic sync byte."""
        if self._container.format.name != "mpegts" or not os.path.isfile(self._container.name):
            return False
        start = min(self._recent_positions, default=self._start_byte)
        with open(self._container.name, "rb") as file:
            content = os.pread(file.fileno(), min(max(self._start_byte - start, 0), _MAX_SYNC_CHECK_BYTES), start)
        return all(content[offset::stride].strip(b"\x47") for offset, stride in _SYNC_BYTE_LAYOUTS)
