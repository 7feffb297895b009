"""Lossless image files of video frames, which retain their origin if they are renamed."""

import io
from pathlib import Path

import cv2
from PIL import PngImagePlugin

from fsod.media.frame import Frame

_TEXT_KEY = b"fsod-frame\0"
_HEADER_BYTES = 33  # the PNG signature and the IHDR chunk, which the provenance follows


def get_frame_stem(video_name: str, index: int) -> str:
    """Return a file name without a suffix, from which `parse_frame_name` recovers the recording and the index."""
    return f"{video_name}-frame-{index:06d}"


def write_frame_file(directory: Path, video_name: str, frame: Frame) -> Path:
    """Write the frame at its full size and bit depth, and return the path of the PNG file."""
    values, stem = frame.get_values(True), get_frame_stem(video_name, frame.index)
    content = cv2.imencode(".png", values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", _TEXT_KEY + stem.encode("unicode_escape"))
    (path := directory / f"{stem}.png").write_bytes(
        content[:_HEADER_BYTES] + chunk.getvalue() + content[_HEADER_BYTES:]
    )
    return path


def read_provenance(path: str) -> str | None:
    """Return the original stem of a file that `write_frame_file` wrote, or None for any other or unreadable file."""
    if not path.lower().endswith(".png"):
        return None
    try:
        with open(path, "rb") as file:
            file.seek(_HEADER_BYTES)
            length, chunk_type = int.from_bytes(file.read(4)), file.read(4)
            text = file.read(min(length, 4096)) if chunk_type == b"tEXt" else b""
    except OSError:
        return None
    return text.removeprefix(_TEXT_KEY).decode("unicode_escape", "replace") if text.startswith(_TEXT_KEY) else None
