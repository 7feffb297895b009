import pytest
from helpers import simulate_predictions

from fsod.evaluation.bootstrap import compute_map_interval, compute_paired_margin
from fsod.evaluation.coco_eval import compute_map, match_predictions


@pytest.fixture
def matches():
    return match_predictions(*simulate_predictions(0, 20))


def test_interval_covers_population_map():
    population_map, covered_count = compute_map(*simulate_predictions(0, 3000)).map50_95, 0
    for seed in range(1, 41):
        sample = simulate_predictions(seed, 20)
        low, high = compute_map_interval(compute_map(*sample).map50_95, match_predictions(*sample), range(20), False)
        assert high - low < 30
        covered_count += low <= population_map <= high
    assert covered_count >= 34


def test_cross_validated_interval_is_wider_and_higher(matches):
    (low, high), (fold_low, fold_high) = (compute_map_interval(50, matches, range(20), flag) for flag in (False, True))
    assert fold_high - fold_low > high - low
    assert (fold_low + fold_high) / 2 > (low + high) / 2


def test_single_scene_gives_uninformative_interval(matches):
    assert compute_map_interval(50, matches, [0] * 20, False) == (0, 100)


def test_paired_margin_is_zero_only_for_identical_predictions(matches):
    assert compute_paired_margin(matches, matches, range(20)) == 0
    assert compute_paired_margin(matches, match_predictions(*simulate_predictions(1, 20)), range(20)) > 1
