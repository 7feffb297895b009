import random
import shutil
from collections import Counter

import pytest
from helpers import get_names, make_dataset, sample_task

from fsod import read_dataset
from fsod.data.similarity import ThumbnailCache
from fsod.data.splits import assign_folds, split_holdout
from fsod.enums import QueryRule
from fsod.structures.boxes import Box
from fsod.structures.dataset import Sample, collect_labels


def read_without_splits(directory, splits):
    for split in splits:
        shutil.rmtree(directory / split)
    return read_dataset(directory)


@pytest.mark.parametrize("missing_splits", [["val"], ["test"], ["val", "test"]])
@pytest.mark.parametrize("shots", [2, None])
def test_support_validation_and_query_sets_are_disjoint(shapes_copy, missing_splits, shots):
    task = sample_task(read_without_splits(shapes_copy, missing_splits), shots, select="best")
    names = get_names(task.support + task.validation + task.query)
    assert task.validation
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("missing_splits", "is_halved"), [(["val"], False), (["test"], True), (["val", "test"], True)])
def test_best_halves_query_set_only_without_test_split(shapes_copy, missing_splits, is_halved):
    dataset = read_without_splits(shapes_copy, missing_splits)
    best, last = sample_task(dataset, 2, select="best"), sample_task(dataset, 2, seed=1)
    assert set(last.query) == set(best.query + best.validation if is_halved else best.query)


def test_small_dataset_without_splits_is_cross_validated(shapes_copy):
    dataset = read_without_splits(shapes_copy, ["val", "test"])
    task = sample_task(dataset, None)
    assert task.query_rule is QueryRule.CROSS_VALIDATION
    assert task.query == dataset.splits["train"]


def test_val_split_equal_to_train_split_is_ignored(shapes_copy):
    (shapes_copy / "d.yaml").write_text("names: [a, b, c]\ntrain: train\nval: train")
    task = sample_task(read_dataset(shapes_copy), 3)
    assert task.query_rule is QueryRule.HOLDOUT
    assert set(get_names(task.support)).isdisjoint(get_names(task.query))


def test_training_images_are_removed_from_val_split(shapes_copy):
    (shapes_copy / "d.yaml").write_text("names: [a, b, c]\ntrain: train\nval: [train, val]")
    task = sample_task(read_dataset(shapes_copy), None)
    assert len(task.support) == 30
    assert {name.split("/")[0] for name in get_names(task.query)} == {"val"}


@pytest.mark.parametrize("seed", range(20))
def test_holdout_has_every_class_on_both_sides(seed):
    rng = random.Random(seed)
    label_sets = [[0, 1], [1], [0, 2], [2, 0]] + [rng.choice([[0], [], [0, 3], [3]]) for _ in range(30)]
    for side in split_holdout(make_dataset(rng.sample(label_sets, 34), 4).splits["train"], 0.2, ThumbnailCache()):
        assert collect_labels(side) == {0, 1, 2, 3}


@pytest.fixture(params=range(8))
def grouped_samples(request):
    """30 samples of three classes, and their random scene ids."""
    rng, names = random.Random(request.param), [f"{request.param}-{index}.jpg" for index in range(30)]
    samples = [Sample(name, name, (Box(index % 3, 0, 0, 1, 1),)) for index, name in enumerate(names)]
    return samples, {name: rng.randrange(60) for name in names}


def get_fold_indices(samples, scene_ids):
    return {sample: index for index, fold in enumerate(assign_folds(samples, scene_ids, 3)) for sample in fold}


def test_folds_do_not_split_scenes(grouped_samples):
    samples, scene_ids = grouped_samples
    pairs = {(scene_ids[sample.path], index) for sample, index in get_fold_indices(samples, scene_ids).items()}
    assert len(pairs) == len(set(scene_ids.values()))


def test_folds_are_balanced_and_stratified(grouped_samples):
    fold_indices = get_fold_indices(*grouped_samples)
    assert len(fold_indices) == 30
    assert min(Counter(fold_indices.values()).values()) >= 4
    assert all(
        len({index for sample, index in fold_indices.items() if label in sample.labels}) > 1 for label in range(3)
    )


def test_folds_are_mostly_stable_when_samples_are_added(grouped_samples):
    samples, scene_ids = grouped_samples
    assert len(get_fold_indices(samples[:20], scene_ids).items() & get_fold_indices(samples, scene_ids).items()) >= 11
