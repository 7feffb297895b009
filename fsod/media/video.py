"""Decoding video files, cameras and network streams with PyAV."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from fsod.errors import InputError, SourceLostError
from fsod.media.frame import Frame
from fsod.media.live import drop_stale_frames, run_in_daemon_thread
from fsod.media.urls import is_url, redact_url
from fsod.media.video_damage import DamageTracker

DEFAULT_TIMEOUT_SECONDS = 10.0
_MAX_DECODER_DELAY_PACKETS = 256
_MAX_REORDERING_SECONDS = 1.0  # a timestamp that goes further back starts a new segment, as in concatenated files
# The defaults buffer up to five seconds of a camera's frames to estimate its frame rate.
_LIVE_OPTIONS = {"fpsprobesize": "0", "rtsp_flags": "prefer_tcp"}


def is_stream(source: str) -> bool:
    """Return whether `source` is a camera index, a device, a pipe or a URL."""
    if os.path.exists(source):
        mode = os.stat(source).st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return source.isdecimal() or is_url(source)


class VideoReader:
    """An iterable of frames, for one pass.

    After the readable frames, a damaged file raises `InputError`, and a live source that fails `SourceLostError`.
    """

    def __init__(self, source: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.name, self._timeout_seconds = redact_url(source), timeout_seconds
        self._is_file, self._is_pipe = os.path.isfile(source), Path(source).is_fifo()
        try:
            self._container = run_in_daemon_thread(partial(_open_container, source, timeout_seconds)).result()
        except av.FFmpegError as error:  # its text and its traceback contain the URL
            cause = f"no answer in {timeout_seconds:g} s" if isinstance(error, av.ExitError) else error.strerror
            hint = "; percent-encode any /, ? or # in its password" if self.name.endswith("(hidden)") else ""
            raise InputError(f"{self.name}: cannot open this video: {cause}{hint}") from None
        streams = [
            stream
            for stream in self._container.streams.video
            if stream.codec_context and av.stream.Disposition.attached_pic not in stream.disposition
        ]
        if not streams:
            self.close()
            raise InputError(f"{self.name}: it has no video stream with a supported codec")
        self._stream = streams[0]
        self._stream.codec_context.thread_count = 1
        self._frame_seconds = 1 / float(self._stream.guessed_rate or self._stream.average_rate or 25)
        is_remote_file = is_url(source) and bool(self._container.duration or (self._container.size or 0) > 0)
        self.is_live = not self._is_file and not is_remote_file

    def __iter__(self) -> Iterator[Frame]:
        return self._read_live_frames() if self.is_live else self._read_file_frames()

    def close(self) -> None:
        """Release a source that is not being iterated."""
        self._container.close()

    def iterate_packets(self, on_packet: Callable[[av.Packet[Any]], None] | None = None) -> Iterator[av.Packet[Any]]:
        """Yield the video packets that have data, and then close the source. `on_packet` gets those of all streams."""
        stream_index = self._stream.index
        with self._container:
            for packet in self._container.demux() if on_packet else self._container.demux(self._stream):
                if packet.size and on_packet:
                    on_packet(packet)
                if packet.size and packet.stream_index == stream_index:
                    yield packet

    def decode_packets(
        self, is_needed: Callable[[int], bool] = lambda _: True, damage: DamageTracker | None = None
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield the packet number and the frame of each packet whose number `is_needed`."""
        decoder, is_decoding = self._stream.codec_context, False

        # A packet's number passes through the decoder in place of its timestamp. PyAV's `opaque` would be simpler, but
        # its destructor discards a pending exception.
        timestamps: dict[int, int | None] = {}

        def decode_packet(packet: av.Packet[Any] | None) -> list[tuple[int, av.VideoFrame]]:
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                frames = None
            if damage and (frames is None or any(frame.is_corrupt for frame in frames)):
                damage.add_error()
            numbered = [(frame.pts or 0, frame) for frame in frames or []]
            for number, frame in numbered:
                frame.pts = timestamps.get(number)
            return numbered

        for number, packet in enumerate(self.iterate_packets(damage.add_packet if damage else None)):
            timestamps.pop(number - _MAX_DECODER_DELAY_PACKETS, None)
            if is_needed(number):
                timestamps[number], packet.pts, is_decoding = packet.pts, number, True
                yield from decode_packet(packet)
            elif is_decoding:
                yield from decode_packet(None)
                decoder.flush_buffers()
                is_decoding = False
        yield from decode_packet(None)

    def _read_file_frames(self) -> Iterator[Frame]:
        damage, count = DamageTracker(self._container, self._stream, self._frame_seconds), 0
        try:
            for frame in self._read_frames(_Timeline(self._stream, self._frame_seconds).get_seconds, damage):
                damage.position_seconds, count = frame.seconds, count + 1
                yield frame
        except av.FFmpegError as error:
            if not self._is_file:
                raise self._make_loss_error(error, count) from None
            damage.add_error()
        if description := damage.describe_damage(count):
            raise InputError(f"{self.name}: corrupt video; {description}")

    def _read_live_frames(self) -> Iterator[Frame]:
        # FFmpeg assumes 25 frames per second for a stream of JPEG images or a raw stream.
        is_raw = self._container.format.flags & av.format.Flags.no_timestamps.value
        has_timestamps = not is_raw and self._stream.codec_context.name != "mjpeg"
        timeline, start, count = _Timeline(self._stream, self._frame_seconds), time.monotonic(), 0
        get_seconds = timeline.get_seconds if has_timestamps else lambda _: time.monotonic() - start
        try:
            for frame in drop_stale_frames(self._read_frames(get_seconds), self._timeout_seconds):
                count = frame.index + 1
                yield frame
        except (av.FFmpegError, TimeoutError) as error:
            raise self._make_loss_error(error, count) from None
        if not self._is_pipe or not count:  # only a pipe has a regular end
            raise SourceLostError(f"{self.name}: the source ended after {count} frames")

    def _read_frames(
        self, get_seconds: Callable[[av.VideoFrame], float], damage: DamageTracker | None = None
    ) -> Iterator[Frame]:
        for index, (number, decoded) in enumerate(self.decode_packets(damage=damage)):
            seconds, packet_number = round(get_seconds(decoded), 4), number if self._is_file else None
            yield Frame(partial(convert_frame, decoded), self.name, index, seconds, 0, packet_number)

    def _make_loss_error(self, error: Exception, frame_count: int) -> SourceLostError:
        is_timeout = isinstance(error, av.ExitError | TimeoutError)
        cause = f"no frame for {self._timeout_seconds:g} s" if is_timeout else getattr(error, "strerror", "")
        return SourceLostError(f"{self.name}: the source failed after {frame_count} frames: {cause}")


def convert_frame(decoded: av.VideoFrame, keeps_color_depth: bool) -> np.ndarray:
    """Return the values of `Frame.get_values`, oriented by the display matrix."""
    values = decoded.to_ndarray(format=_select_pixel_format(decoded.format.name, keeps_color_depth), threads=1)
    if (matrix := decoded.side_data.get("DISPLAYMATRIX")) is None:
        return values
    # The matrix maps the stored (x, y) to the displayed (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    values = values.swapaxes(0, 1) if is_transposed else values
    return np.ascontiguousarray(values[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1])


class _Timeline:
    """Converts timestamps to increasing seconds since the first frame."""

    def __init__(self, stream: av.VideoStream, default_duration_seconds: float) -> None:
        self._time_base = float(stream.time_base)
        self._default_duration_seconds = default_duration_seconds
        self._uses_dts = stream.container.format.name == "avi"  # it stores no presentation timestamps
        self._offset_seconds: float | None = None
        self._previous_seconds = self._next_seconds = 0.0

    def get_seconds(self, decoded: av.VideoFrame) -> float:
        seconds, timestamp = self._next_seconds, decoded.dts if self._uses_dts else decoded.pts
        if timestamp is not None:
            stored_seconds = timestamp * self._time_base
            offset_seconds = self._offset_seconds
            if offset_seconds is None or stored_seconds + offset_seconds < seconds - _MAX_REORDERING_SECONDS:
                offset_seconds = self._offset_seconds = seconds - stored_seconds
            seconds = max(stored_seconds + offset_seconds, self._previous_seconds)
        duration_seconds = decoded.duration * self._time_base or self._default_duration_seconds
        self._previous_seconds, self._next_seconds = seconds, seconds + duration_seconds
        return seconds


@cache
def _select_pixel_format(decoded_format: str, keeps_color_depth: bool) -> str:
    components = av.VideoFormat(decoded_format).components
    if components[0].bits > 8 and len(components) == 1:
        return "gray16le"
    return "rgb48le" if components[0].bits > 8 and keeps_color_depth else "rgb24"


def _open_container(source: str, timeout_seconds: float) -> InputContainer:
    if os.path.isfile(source):
        return av.open(os.path.abspath(source), "r")
    if is_url(source):
        return av.open(source, "r", options=_LIVE_OPTIONS, timeout=timeout_seconds)
    path = os.path.abspath(source) if os.path.exists(source) or not source.isdecimal() else f"/dev/video{source}"
    is_pipe = Path(path).is_fifo()  # its writer may start at any time
    return av.open(path, "r", None if is_pipe else "v4l2", _LIVE_OPTIONS, timeout=None if is_pipe else timeout_seconds)
