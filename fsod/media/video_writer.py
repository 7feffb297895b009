"""Writing fragmented MP4, which is playable up to its last complete fragment if the process is killed."""

from fractions import Fraction
from pathlib import Path

import av
from PIL import Image, ImageOps

_TIME_BASE = Fraction(1, 90_000)
_CONTAINER_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "25"}


class VideoWriter:
    """An H.264 file with a timestamp per frame. A frame of another size than the first is scaled and padded to it."""

    def __init__(self, path: Path, size_wh: tuple[int, int]) -> None:
        self._size_wh, self._previous_pts = size_wh, -1
        self._container = av.open(path.absolute(), "w", "mp4", container_options=_CONTAINER_OPTIONS)
        self._stream = self._container.add_stream("libx264", options=dict(_ENCODER_OPTIONS), time_base=_TIME_BASE)
        encoder = self._stream.codec_context
        encoder.width, encoder.height = (side + side % 2 for side in size_wh)  # 4:2:0 needs even sides
        encoder.pix_fmt, encoder.thread_count, encoder.time_base = "yuv420p", 1, _TIME_BASE

    def write_frame(self, image: Image.Image, seconds: float) -> None:
        """Append a frame. Raise `OSError` if it cannot be written."""
        encoder = self._stream.codec_context
        if image.size != self._size_wh:
            image = ImageOps.pad(image, self._size_wh)
        if image.size != (encoder.width, encoder.height):
            image = image.crop((0, 0, encoder.width, encoder.height))
        frame = av.VideoFrame.from_image(image).reformat(format="yuv420p", threads=1)
        pts = max(round(seconds / _TIME_BASE), self._previous_pts + 1)
        frame.pts, frame.time_base = pts, _TIME_BASE
        for packet in self._stream.encode(frame):
            if self._previous_pts >= 0:
                packet.duration = pts - self._previous_pts  # the muxer uses it for the last frame of a fragment
            self._container.mux(packet)
        self._previous_pts = pts

    def close(self) -> None:
        """Write the last fragment."""
        with self._container:
            self._container.mux(self._stream.encode())
