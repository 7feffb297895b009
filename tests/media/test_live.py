import threading
import traceback

import numpy as np
import pytest

import fsod
from fsod.errors import SourceLostError
from fsod.media.urls import redact_url
from fsod.media.video import VideoReader


def test_live_source_drops_stale_frames():
    first_frame_read, all_frames_sent = threading.Event(), threading.Event()

    def generate_frames():
        yield (pixels := np.zeros((64, 64, 3), np.uint8))
        first_frame_read.wait()
        yield from [pixels] * 9
        all_frames_sent.set()

    frames = fsod.live(generate_frames())
    first_frame = next(frames)
    first_frame_read.set()
    all_frames_sent.wait()
    assert {frame.index: frame.dropped_count for frame in (first_frame, *frames)} == {0: 0, 9: 8}


def collect_frames(reader, frames):
    for frame in reader:
        frames.append(frame)


@pytest.mark.parametrize(
    ("ending", "message"), [("close", "failed|ended"), ("reset", "failed|ended"), ("stall", "no frame for 1 s")]
)
def test_lost_camera_raises_after_its_frames(camera_url, ending, message):
    frames = []
    with pytest.raises(SourceLostError, match=message):
        collect_frames(VideoReader(f"{camera_url}/{ending}", timeout_seconds=1), frames)
    assert frames


def test_jpeg_stream_is_timed_by_arrival(camera_url):
    frames = []
    with pytest.raises(SourceLostError):
        collect_frames(VideoReader(f"{camera_url}/close"), frames)
    assert frames[-1].seconds > 1.2 * frames[-1].index / 25  # the camera sends at most 12.5 per second


def test_remote_file_is_read_completely(camera_url):
    reader = VideoReader(f"{camera_url}/clip.mkv")
    assert not reader.is_live
    assert len(list(reader)) == 30


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://user:p@ss@camera:554/main?token=secret", "rtsp://camera:554"),
        ("rtsp://camera/user=admin&password=secret&channel=1", "rtsp://camera"),
        ("rtmp://[::1]/live/secret", "rtmp://[::1]"),
        ("rtsp://admin:12/secret@camera/main", "rtsp://(hidden)"),
        ("rtsp://admin:se#cret@camera/main", "rtsp://(hidden)"),
        ("http://camera/video?password=se@cret", "http://(hidden)"),
        ("rtsp://admin:secret", "rtsp://(hidden)"),
    ],
)
def test_url_credentials_are_redacted(url, expected):
    assert redact_url(url) == expected


def test_traceback_of_failed_connection_has_no_credentials(camera_url):
    url = camera_url.replace("//", "//admin:secret@") + "/missing?password=secret"
    with pytest.raises(fsod.InputError, match="404") as error_info:
        VideoReader(url)
    assert "secret" not in "".join(traceback.format_exception(error_info.value))
