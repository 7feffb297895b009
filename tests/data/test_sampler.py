import itertools
import random

import pytest
from helpers import get_names, make_dataset, sample_task

from fsod import InputError, read_dataset
from fsod.commands.inspect import find_max_shots
from fsod.data.similarity import ThumbnailCache


def compute_hall_bound(label_sets, class_count):
    """By Hall's theorem, every subset of classes needs K images per class."""
    subsets = (
        set(subset) for size in range(1, class_count + 1) for subset in itertools.combinations(range(class_count), size)
    )
    return min(sum(not subset.isdisjoint(labels) for labels in label_sets) // len(subset) for subset in subsets)


@pytest.mark.parametrize("seed", range(40))
def test_support_sets_are_nested_and_reach_hall_bound(seed):
    rng = random.Random(seed)
    label_sets = [rng.sample(range(4), rng.choice([0, 1, 1, 2, 3])) for _ in range(rng.randrange(12, 30))]
    dataset, max_shots, previous_names = make_dataset(label_sets, 4), compute_hall_bound(label_sets, 4), set()
    assert find_max_shots(dataset, ThumbnailCache()) == max_shots
    for shots in range(1, max_shots + 1):
        support = sample_task(dataset, shots, seed).support
        names = set(get_names(support))
        assert len(names) == 4 * shots
        assert compute_hall_bound([sample.labels for sample in support], 4) == shots
        assert previous_names <= names
        previous_names = names
    with pytest.raises(
        InputError, match=rf"too few images for --shots {max_shots + 1}: class '\w' has \d+ training image"
    ):
        sample_task(dataset, max_shots + 1, seed)


def test_support_set_depends_only_on_seed(shapes):
    dataset = read_dataset(shapes)
    expected = get_names(sample_task(dataset, 3, seed=7).support)
    dataset.splits["train"].reverse()
    assert get_names(sample_task(dataset, 3, seed=7, select="best").support) == expected
    assert get_names(sample_task(dataset, 3, seed=8).support) != expected


def test_selected_classes_are_relabelled(shapes):
    dataset = read_dataset(shapes)
    expected = [
        tuple(box._replace(label=0) for box in sample.boxes if box.label == 2) for sample in dataset.splits["test"]
    ]
    assert [sample.boxes for sample in sample_task(dataset, 2, classes=["triangle"]).query] == expected
