from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_recipe

from fsod.enums import Flips
from fsod.training.augmentation import BatchLoader


def load_batch(sample, recipe_name, seed, threads=1):
    recipe = make_recipe(
        [sample], recipe=recipe_name, imgsz=160, recipe_values={"mosaic": 0.5, "hsv": (0, 0, 0), "min_visible": 0}
    )
    with ThreadPoolExecutor(threads) as pool:
        return BatchLoader([sample], recipe, seed, pool).load_batch(12, 0, Flips.ALL)


@pytest.mark.parametrize("recipe_name", ["lean", "paper"])
@pytest.mark.parametrize("seed", range(5))
def test_boxes_match_augmented_pixels(white_box_sample, recipe_name, seed):
    batch = load_batch(white_box_sample, recipe_name, seed)
    is_white, is_covered = batch.pixels[..., 0] > 180, np.zeros(batch.pixels.shape[:3], bool)
    for index, _, left, top, right, bottom in batch.objects.round().astype(int):
        assert is_white[index, top + 1 : max(bottom - 1, 0), left + 1 : max(right - 1, 0)].all()
        is_covered[index, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
    assert (is_white & ~is_covered).sum() < 0.02 * is_white.sum()  # a fragment under 2 px has no box


@pytest.mark.parametrize("recipe_name", ["lean", "paper"])
def test_batch_does_not_depend_on_thread_count(white_box_sample, recipe_name):
    np.testing.assert_array_equal(*(load_batch(white_box_sample, recipe_name, 0, threads).pixels for threads in (1, 3)))
