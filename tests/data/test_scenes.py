import random
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from helpers import sample_task, write_tree
from PIL import Image

from fsod import read_dataset
from fsod.data import similarity, splits
from fsod.data.scenes import find_scenes
from fsod.data.similarity import ThumbnailCache
from fsod.enums import QueryRule, Scope


def write_frame(directory, stem, background_seed, x, y=40, label=0):
    patches = np.random.default_rng(background_seed).choice(np.uint8([10, 170]), (6, 8))
    image = Image.fromarray(patches).convert("RGB").resize((128, 96), Image.Resampling.BICUBIC)
    image.paste("white", (x, y, x + 16, y + 16))
    (directory / f"{stem}.jpg").parent.mkdir(parents=True, exist_ok=True)
    image.save(directory / f"{stem}.jpg")
    write_tree(
        directory, {f"{stem}.txt": f"{label} {(x + 8) / 128} {(y + 8) / 96} 0.125 {1 / 6}", "classes.txt": "a\nb"}
    )


def count_scenes(directory):
    return len(set(find_scenes(read_dataset(directory).samples, ThumbnailCache()).ids.values()))


@pytest.fixture(scope="module")
def video_frames(tmp_path_factory):
    """A dataset of 12 videos of 6 frames with random names, and name -> video index."""
    directory, video_indices = tmp_path_factory.mktemp("videos"), {}
    for index, stem in enumerate(random.Random(0).sample(range(999), 72)):
        video, frame = divmod(index, 6)
        write_frame(directory, f"{stem}x", video, 20 + 2 * frame)
        video_indices[f"{stem}x.jpg"] = video
    return read_dataset(directory), video_indices


@pytest.mark.parametrize(("leaf_size", "max_scene_count"), [(512, 12), (32, 16)], ids=["exhaustive", "approximate"])
def test_frames_are_grouped_by_content(video_frames, monkeypatch, leaf_size, max_scene_count):
    monkeypatch.setattr(similarity, "_LEAF_SIZE", leaf_size)
    dataset, video_indices = video_frames
    scene_ids = find_scenes(dataset.samples, ThumbnailCache()).ids
    pairs = {(scene_ids[sample.path], video_indices[sample.name]) for sample in dataset.samples}
    assert len(pairs) == len(set(scene_ids.values())) <= max_scene_count


# A large pool is not searched entirely, so the two ends of a video may not be linked.
@pytest.mark.parametrize(
    ("max_grouped_images", "min_shift_px"), [(5000, 128), (10, 8)], ids=["small pool", "large pool"]
)
@pytest.mark.parametrize("select", ["last", "best"])
def test_holdout_excludes_frames_near_support_frames(
    video_frames, monkeypatch, max_grouped_images, min_shift_px, select
):
    monkeypatch.setattr(splits, "MAX_IMAGES_GROUPED_BY_CONTENT", max_grouped_images)
    dataset, video_indices = video_frames
    task = sample_task(dataset, 4, select=select)
    assert task.query
    assert all(
        128 * abs(support.boxes[0].left - query.boxes[0].left) > min_shift_px
        for support in task.support
        for query in task.query
        if video_indices[support.name] == video_indices[query.name]
    )


def test_task_on_large_dataset_decodes_only_its_images(video_frames, monkeypatch):
    monkeypatch.setattr(splits, "MAX_IMAGES_GROUPED_BY_CONTENT", 10)
    monkeypatch.setattr("fsod.data.task.MAX_THRESHOLD_IMAGES", 4)
    monkeypatch.setattr(similarity, "_read_thumbnail", read_thumbnail := mock.Mock(wraps=similarity._read_thumbnail))
    sample_task(video_frames[0], 2)
    assert len(read_thumbnail.call_args_list) == 14 + 2 + 4  # the query, support and threshold images


@pytest.mark.parametrize("stem_format", ["{}", "line_mp4-{}", "frame_{}"])
def test_fixed_camera_frames_with_different_objects_are_separate(tmp_path, stem_format):
    for index in range(20):
        write_frame(tmp_path, stem_format.format(index), 0, 22 * (index % 5), 22 * (index // 5))
    assert count_scenes(tmp_path) == 20


@pytest.mark.parametrize(
    ("stem_format", "scene_count"), [("clip{video}_mp4-{index}_jpg.rf.{index}", 4), ("image_jpg.rf.{index}", 12)]
)
def test_only_specific_names_group_dissimilar_frames(tmp_path, stem_format, scene_count):
    for index in range(12):
        write_frame(tmp_path, stem_format.format(video=index // 3, index=index), index, 30)
    assert count_scenes(tmp_path) == scene_count


def write_moving_object(directory, stem_format, count, video="a", background_seed=0, label=0):
    for index in range(count):
        stem = stem_format.format(video=video, index=29 * index)
        write_frame(directory, stem, background_seed, 22 * (index % 5), 20 * (index // 5), label)


def get_frame_indices(samples):
    return sorted(int(sample.name.removesuffix(".jpg")[-4:]) // 29 for sample in samples)


@pytest.mark.parametrize("stem_format", ["clip_mp4-{}", "IMG_{}", "{}x"])
@pytest.mark.parametrize("count", [3, 15, 60])
def test_near_identical_frames_are_one_scene_with_no_metrics(tmp_path, stem_format, count):
    for index in range(count):
        write_frame(tmp_path, stem_format.format(index), 0, 40 + 3 * index // count)
    assert count_scenes(tmp_path) == 1
    assert sample_task(read_dataset(tmp_path), None).query_rule is QueryRule.SINGLE_SCENE


def test_slow_motion_does_not_chain_a_recording_into_one_scene(tmp_path):
    for index in range(100):
        write_frame(tmp_path, f"frame_{index}", 0, index)
    assert len(sample_task(read_dataset(tmp_path), None).folds) == 3


@pytest.mark.parametrize("stem_format", ["frame_{index:04d}", "{index:04d}", "clip_mp4-{index:04d}"])
def test_one_recording_is_split_into_blocks_of_time_with_gaps(tmp_path, stem_format):
    write_moving_object(tmp_path, stem_format, 15)
    task = sample_task(read_dataset(tmp_path), None)
    blocks = sorted(map(get_frame_indices, task.folds))
    assert task.scope is Scope.SAME_RECORDING
    assert len(task.support) == 15
    assert [block == list(range(block[0], block[-1] + 1)) for block in blocks] == [True] * 3
    assert all(later[0] - earlier[-1] == 2 for earlier, later in pairwise(blocks))
    for fold in task.folds:
        training_indices = get_frame_indices(task.hold_out(fold).support)
        assert np.abs(np.subtract.outer(get_frame_indices(fold), training_indices)).min() > 1


def test_holdout_of_one_recording_is_a_block_with_gaps(tmp_path):
    write_moving_object(tmp_path, "frame_{index:04d}", 25)
    pool, query = splits.split_holdout(read_dataset(tmp_path).samples, 0.2, ThumbnailCache())
    indices = get_frame_indices(query)
    assert indices == list(range(indices[0], indices[-1] + 1))
    assert np.abs(np.subtract.outer(indices, get_frame_indices(pool))).min() > 1


@pytest.mark.parametrize("has_one_camera", [False, True])
@pytest.mark.parametrize(
    "stem_format",
    [
        "clip_{video}/{index:04d}",
        "{video}_{index:04d}",
        "{video}.mp4_frames/frame_{index:04d}",
        "{video}/frames/{index:04d}",
        "0a1b2c3d-{video}-frame-{index:06d}",
        "{video}_2027-01-08_12-00-00.{index:03d}",
    ],
)
def test_several_recordings_are_split_by_recording(tmp_path, stem_format, has_one_camera):
    for number, video in enumerate("abcde"):
        for index in range(4):
            write_frame(
                tmp_path,
                stem_format.format(video=video, index=29 * index),
                0 if has_one_camera else number,
                22 * index,
                19 * number,
            )
    task = sample_task(read_dataset(tmp_path), None)
    assert count_scenes(tmp_path) == 5
    assert task.scope is Scope.OTHER_RECORDINGS
    assert len({(sample.boxes[0].top, index) for index, fold in enumerate(task.folds) for sample in fold}) == 5


@pytest.mark.parametrize("stem_format", ["IMG_{index:04d}", "{label}_{index}", "class{label}/{index}"])
def test_numbered_photos_are_not_a_recording(tmp_path, stem_format):
    for index in range(16):
        write_frame(tmp_path, stem_format.format(label="ab"[index % 2], index=index), index, 30, label=index % 2)
    task = sample_task(read_dataset(tmp_path), None)
    assert len(task.query) == 16
    assert task.scope is Scope.SIMILAR_IMAGES


def test_recordings_of_different_classes_are_split_by_time(tmp_path):
    for label, video in enumerate("ab"):
        write_moving_object(tmp_path, "{video}_mp4-{index:04d}", 10, video, label, label)
    task = sample_task(read_dataset(tmp_path), None)
    assert task.scope is Scope.SAME_RECORDING
    assert not task.find_single_fold_labels()
