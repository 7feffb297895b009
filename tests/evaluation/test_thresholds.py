import numpy as np
from helpers import simulate_predictions

from fsod.evaluation.thresholds import count_detections, match_top1, optimize_thresholds, shift_scores


def test_thresholds_from_few_images_are_nearly_optimal():
    population = match_top1(*simulate_predictions(0, 1500))
    selections = [optimize_thresholds(match_top1(*simulate_predictions(seed, 15)), 2) for seed in range(1, 11)]
    best_f1 = max(count_detections(population, [threshold] * 2).f1 for threshold in np.arange(0.05, 1, 0.02))
    assert np.mean([count_detections(population, thresholds).f1 for thresholds in selections]) > 0.97 * best_f1


def test_shift_scores_adds_offset_to_logits():
    logits = np.linspace(-8, 8, 17)
    np.testing.assert_allclose(shift_scores(1 / (1 + np.exp(-logits)), 1.1), 1 / (1 + np.exp(-logits - 1.1)))
