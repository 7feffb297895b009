import pytest
from helpers import make_detections, make_ground_truth, simulate_predictions

from fsod.evaluation.error_analysis import LabelIssue, compute_confusion_matrix, find_label_issues, list_matches
from fsod.evaluation.thresholds import DetectionCounts, count_detections, match_top1
from fsod.structures.boxes import Box


@pytest.mark.parametrize("seed", range(3))
def test_confusion_matrix_agrees_with_detection_counts(seed):
    sample, thresholds = simulate_predictions(seed, 30), [0.3, 0.4]
    matrix = compute_confusion_matrix(list_matches(*sample, thresholds), 2)
    assert DetectionCounts(matrix.trace(), matrix[:, :2].sum(), matrix[:2].sum()) == count_detections(
        match_top1(*sample), thresholds
    )


def test_each_kind_of_label_issue_is_detected():
    box = Box(0, 0.1, 0.1, 0.3, 0.3)
    ground_truth = make_ground_truth(
        [[box]] * 20 + [[], [box._replace(label=1)], [box, Box(0, 0.6, 0.6, 0.8, 0.8)], [box, box]]
    )
    matches = list_matches(ground_truth, [make_detections([[10, 10, 20, 20, 0.9, 0]])] * 24, [0.5, 0.5])
    issues = sorted((match.image_index, issue) for match, issue in find_label_issues(ground_truth, matches))
    assert issues == [
        (20, LabelIssue.MISSING),
        (21, LabelIssue.WRONG_CLASS),
        (22, LabelIssue.SPURIOUS),
        (23, LabelIssue.DUPLICATE),
    ]
