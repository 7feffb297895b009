import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import edit_json, read_tree, write_tree, write_video
from PIL import Image

import fsod
from fsod.data.recordings import parse_frame_name
from fsod.media.video import VideoReader


@pytest.fixture(scope="module")
def frames_with_burst(frames, tmp_path_factory):
    directory = Path(shutil.copytree(frames, tmp_path_factory.mktemp("burst") / "frames"))
    for index in range(20):
        Image.open(directory / "train-020.jpg").save(directory / f"burst-{index}.jpg", quality=70 + index)
    return directory


@pytest.fixture(scope="module")
def suggestions(frames_with_burst, pretrained_run):
    return fsod.suggest(frames_with_burst, 15, weights=pretrained_run)


def test_suggestions_are_deterministic_and_read_only(suggestions, frames_with_burst, pretrained_run):
    files = read_tree(frames_with_burst)
    assert fsod.suggest(frames_with_burst, 15, weights=pretrained_run).images == suggestions.images
    assert read_tree(frames_with_burst) == files


def test_labelled_images_are_skipped(suggestions):
    assert suggestions.already_labelled == 12
    assert len(set(suggestions.images)) == 15
    assert not any(Path(path).with_suffix(".txt").exists() for path in suggestions.images)


def test_near_duplicates_are_suggested_once(suggestions):
    assert sum(Path(path).stem.startswith(("burst", "train-020")) for path in suggestions.images) <= 1


def test_count_is_limited_to_unlabelled_images(frames_with_burst, pretrained_run):
    assert len(fsod.suggest(frames_with_burst, 99, weights=pretrained_run).images) == 38


def test_output_inside_input_is_rejected(frames):
    with pytest.raises(fsod.InputError, match="is inside the input"):
        fsod.suggest(frames, 1, out=frames / "next")


@pytest.fixture
def prelabelled(run_cli, frames, cross_validated_run, tmp_path):
    """The output directory of `suggest --model`, and the original paths of its images."""
    result = run_cli(
        "suggest", frames, "--count", 4, "--model", cross_validated_run, "--out", tmp_path / "next", "--json"
    )
    return tmp_path / "next", list(map(Path, json.loads(result.stdout)["images"]))


def test_prelabels_are_used_only_after_review(prelabelled, frames, cross_validated_run, train_run):
    directory, paths = prelabelled
    edit_json(directory / f"{paths[0].stem}.json", lambda document: document["flags"].update(reviewed=True))
    (sample,), (expected,) = fsod.read_dataset(directory).samples, fsod.load(cross_validated_run).predict(paths[0])
    assert len(expected)
    np.testing.assert_allclose([box.corners for box in sample.boxes], expected.normalized_xyxy, atol=0.01)
    assert len(train_run([frames, directory], None, epochs=1, folds=0).task.support) == 13


def test_images_are_copied_unchanged(prelabelled):
    directory, paths = prelabelled
    assert [(directory / path.name).read_bytes() for path in paths] == [path.read_bytes() for path in paths]


def test_directory_with_longer_name_is_searched_for_labels(frames, pretrained_run, tmp_path):
    write_tree(tmp_path / "frames", {"x.jpg": None})
    shutil.copytree(frames, tmp_path / "frames2")
    result = fsod.suggest([tmp_path / "frames", tmp_path / "frames2/*.jpg"], 1, weights=pretrained_run)
    assert result.already_labelled == 12


def test_copied_frames_keep_their_recording(frames, pretrained_run, tmp_path):
    files = {f"frame_{index}.jpg": path.read_bytes() for index, path in enumerate(sorted(frames.glob("*.jpg"))[:4])}
    fsod.suggest(write_tree(tmp_path / "monday", files), 2, weights=pretrained_run, out=tmp_path / "next")
    assert [parse_frame_name(str(path)).recording for path in (tmp_path / "next").iterdir()] == ["monday"] * 2


def test_video_frames_are_written_losslessly_and_not_repeated(frames, pretrained_run, tmp_path):
    video = write_video(tmp_path / "shift.mp4", sorted(frames.glob("*.jpg")))
    result = fsod.suggest(video, 4, weights=pretrained_run, out=tmp_path / "first")
    decoded = list(VideoReader(str(video)))
    assert sorted(result.images) == sorted(map(str, (tmp_path / "first").iterdir()))
    for path in result.images:
        np.testing.assert_array_equal(Image.open(path), decoded[int(path[-10:-4])].get_values(False))
    write_tree(tmp_path / "first", {"classes.txt": "a"} | {f"{Path(path).stem}.txt": "" for path in result.images})
    remaining = fsod.suggest([video, tmp_path / "first"], 99, weights=pretrained_run).images
    assert len(remaining) == 26
    assert not {f"{video}#t={int(path[-10:-4]) / 10:g}" for path in result.images} & set(remaining)
