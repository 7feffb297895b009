import shutil

import numpy as np
import pytest
from helpers import DOG_ROW, get_names, sample_task, write_tree
from PIL import Image, ImageOps

from fsod import InputError, read_dataset
from fsod.enums import ExclusionReason


@pytest.fixture
def leaky_dataset(tmp_path):
    """`train/leak` duplicates `test/p`, and `train/repeat` duplicates `train/a`."""
    stems = ("train/a", "train/b", "train/repeat", "train/leak", "test/p", "test/q")
    write_tree(
        tmp_path,
        {f"{stem}.jpg": None for stem in stems}
        | {f"{stem}.txt": DOG_ROW for stem in stems}
        | {"classes.txt": "cat\ndog"},
    )
    shutil.copy(tmp_path / "test/p.jpg", tmp_path / "train/leak.jpg")
    shutil.copy(tmp_path / "train/a.jpg", tmp_path / "train/repeat.jpg")
    return read_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_sampler_skips_duplicates(leaky_dataset, seed):
    task = sample_task(leaky_dataset, 2, seed)
    assert set(get_names(task.support)) in ({"train/a.jpg", "train/b.jpg"}, {"train/repeat.jpg", "train/b.jpg"})
    assert get_names(task.query) == ["test/p.jpg", "test/q.jpg"]


def test_query_image_is_excluded_if_support_set_needs_its_duplicate(leaky_dataset):
    task = sample_task(leaky_dataset, 3)
    assert get_names(task.query) == ["test/q.jpg"]
    assert task.exclusions["test/p.jpg"].reason is ExclusionReason.DUPLICATE


def test_duplicate_is_not_counted_as_shot(leaky_dataset):
    with pytest.raises(InputError, match="only 3 are neither duplicates"):
        sample_task(leaky_dataset, 4)


def test_training_on_all_images_excludes_duplicates_of_query_set(leaky_dataset):
    assert "train/leak.jpg" not in get_names(sample_task(leaky_dataset, None).support)


@pytest.mark.parametrize("seed", range(4))
def test_resized_mirrored_copy_of_query_image_is_not_trained_on(shapes_copy, seed):
    for index, path in enumerate(sorted(shapes_copy.glob("test/*.jpg"))):
        ImageOps.mirror(Image.open(path)).resize((100, 100)).save(shapes_copy / f"train/copy{index}.jpg", quality=70)
        np.savetxt(
            shapes_copy / f"train/copy{index}.txt", np.abs(np.loadtxt(path.with_suffix(".txt")) - (0, 1, 0, 0, 0))
        )
    task = sample_task(read_dataset(shapes_copy), 5 if seed else None, seed)
    assert len(task.query) == 10
    assert not [name for name in get_names(task.support) if "copy" in name]
