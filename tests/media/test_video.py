import os
import random
import shutil

import numpy as np
import pytest
from helpers import make_moving_frames, write_tree, write_video
from PIL import Image

from fsod import InputError
from fsod.config.preprocess import PreprocessConfig
from fsod.media.frame_files import read_provenance, write_frame_file
from fsod.media.image import read_image
from fsod.media.sources import expand_sources
from fsod.media.video import VideoReader
from fsod.media.video_index import VideoIndex
from fsod.media.video_writer import VideoWriter

FRAMES = make_moving_frames(50)
JPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}
CONTAINERS = [
    *((suffix, {}) for suffix in ("mp4", "mkv", "ts", "mts", "flv", "3gp", "avi", "h264")),
    ("mkv", JPEG),
    ("avi", JPEG),
]


def read_frames(path):
    return list(VideoReader(str(path)))


@pytest.mark.parametrize(("suffix", "options"), CONTAINERS)
def test_container_is_found_and_has_true_timestamps(tmp_path, suffix, options):
    write_video(tmp_path / f"a.{suffix}", FRAMES, **options)
    (path,) = expand_sources(tmp_path).videos
    assert [frame.seconds for frame in read_frames(path)] == pytest.approx(np.arange(50) / 10)


def test_content_identifies_videos(tmp_path, caplog):
    write_video(tmp_path / "a.mkv", FRAMES).rename(tmp_path / "recording.dav")
    Image.fromarray(FRAMES[0]).save(
        tmp_path / "animated.gif", save_all=True, duration=100, append_images=[Image.fromarray(FRAMES[1])]
    )
    write_tree(
        tmp_path, {"still.gif": None, "notes.txt": "text\n" * 999, "code.ts": "let a = 1", "weights.bin": bytes(999)}
    )
    paths, videos = expand_sources(tmp_path)
    assert set(map(os.path.basename, videos)) == {"recording.dav", "animated.gif"}
    assert len(paths) == 3
    assert "weights.bin" in caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "ts"])
@pytest.mark.parametrize(
    ("options", "last_seconds"),
    [
        ({"timestamps": range(1000, 1050)}, 4.9),
        ({"timestamps": [*range(25), *range(75, 100)]}, 9.9),
        ({"audio_seconds": 8}, 4.9),
    ],
    ids=["start offset", "variable rate", "longer audio"],
)
def test_healthy_file_is_not_corrupt(tmp_path, suffix, options, last_seconds):
    assert read_frames(write_video(tmp_path / f"a.{suffix}", FRAMES, **options))[-1].seconds == pytest.approx(
        last_seconds
    )


def test_edit_list_hides_leading_frames(tmp_path):
    path = write_video(tmp_path / "cut.mp4", FRAMES, timestamps=range(-7, 43))
    assert len(read_frames(path)) == len(VideoIndex(str(path))) == 43


def test_concatenated_streams_have_increasing_timestamps(tmp_path):
    (tmp_path / "b.ts").write_bytes(2 * write_video(tmp_path / "a.ts", FRAMES).read_bytes())
    assert [frame.seconds for frame in read_frames(tmp_path / "b.ts")] == pytest.approx(np.arange(100) / 10)


@pytest.mark.parametrize(("suffix", "options"), [entry for entry in CONTAINERS if entry[0] != "h264"])
def test_zeroed_range_is_reported(tmp_path, suffix, options):
    content = bytearray((path := write_video(tmp_path / f"a.{suffix}", FRAMES * 2, **options)).read_bytes())
    content[len(content) // 3 : len(content) * 2 // 3] = bytes(len(content) * 2 // 3 - len(content) // 3)
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt video; decoded"):
        read_frames(path)


def test_invalid_video_is_rejected(tmp_path):
    (tmp_path / "a.avi").write_text("not a video")
    with pytest.raises(InputError, match="cannot open"):
        VideoReader(str(tmp_path / "a.avi"))


@pytest.mark.parametrize(
    ("matrix", "transpose"),
    [
        ((-1, 0, 0, 1), Image.Transpose.FLIP_LEFT_RIGHT),
        ((1, 0, 0, -1), Image.Transpose.FLIP_TOP_BOTTOM),
        ((-1, 0, 0, -1), Image.Transpose.ROTATE_180),
        ((0, 1, -1, 0), Image.Transpose.ROTATE_270),
        ((0, -1, 1, 0), Image.Transpose.ROTATE_90),
        ((0, 1, 1, 0), Image.Transpose.TRANSPOSE),
        ((0, -1, -1, 0), Image.Transpose.TRANSVERSE),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, transpose):
    a, b, c, d = (value << 16 for value in matrix)
    path = write_video(tmp_path / "a.mov", FRAMES[:2], "png", pix_fmt="rgb24", matrix=[a, b, 0, c, d, 0, 0, 0, 1 << 30])
    np.testing.assert_array_equal(
        read_frames(path)[0].get_values(False), Image.fromarray(FRAMES[0]).transpose(transpose)
    )


def test_16_bit_frame_equals_its_image_file(tmp_path):
    values = FRAMES[0][..., 0].astype(np.uint16) + 7000
    (frame,) = read_frames(write_video(tmp_path / "a.mkv", [values], "ffv1", pix_fmt="gray16le"))
    preprocess, path = PreprocessConfig(96, pixel_range=(7000, 7255)), write_frame_file(tmp_path, "é", frame)
    np.testing.assert_array_equal(Image.open(path), values)
    np.testing.assert_array_equal(read_image(frame, preprocess)[0], read_image(path, preprocess)[0])
    assert read_provenance(str(shutil.move(path, tmp_path / "renamed.png"))) == "é-frame-000000"


def test_frames_follow_a_change_of_resolution(tmp_path):
    parts = [
        write_video(tmp_path / "part.h264", make_moving_frames(5, size)).read_bytes() for size in ((96, 64), (160, 48))
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    assert [read_image(frame)[1] for frame in read_frames(tmp_path / "a.h264")] == [(96, 64)] * 5 + [(160, 48)] * 5


@pytest.mark.parametrize(
    ("suffix", "options"),
    [*CONTAINERS, ("mp4", {"x264-params": "open-gop=1:scenecut=0"}), ("mp4", {"x264-params": "intra-refresh=1"})],
)
def test_indexed_frames_equal_sequential_frames(tmp_path, suffix, options):
    path = write_video(tmp_path / f"a.{suffix}", FRAMES, **options)
    expected, index = {frame.packet_number: frame for frame in read_frames(path)}, VideoIndex(str(path))
    numbers = [*expected, *random.Random(0).sample(list(expected), 10)]
    sampled = list(index.read_frames(index.sample_packets(7)))
    assert len(sampled) == 7
    for frame in (*sampled, *map(index.read_frame, numbers)):
        np.testing.assert_array_equal(frame.get_values(False), expected[frame.packet_number].get_values(False))


@pytest.mark.parametrize("fps", [5, 211.222])
def test_unfinished_preview_is_playable_at_true_rate(tmp_path, fps):
    writer, count = VideoWriter(tmp_path / "a.mp4", (95, 63)), round(2.5 * fps)
    for index in range(count):
        writer.write_frame(Image.fromarray(FRAMES[index % 50][:63, : 95 - 30 * (index % 2)]), index / fps)
    frames = read_frames(shutil.copy(tmp_path / "a.mp4", tmp_path / "killed.mp4"))
    writer.close()
    assert len(frames) >= 2 * fps - 1
    assert frames[-1].seconds == pytest.approx((len(frames) - 1) / fps, abs=0.001)
    assert len(read_frames(tmp_path / "a.mp4")) == count
