import numpy as np
import pytest
from helpers import make_detections, make_ground_truth
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsod.evaluation.coco_eval import compute_map
from fsod.records.run import read_evaluation_files, write_evaluation_files
from fsod.structures.boxes import Box
from fsod.structures.coco import round_for_storage

LEFT_BOX, RIGHT_BOX = Box(0, 0.1, 0.1, 0.3, 0.3), Box(0, 0.6, 0.6, 0.9, 0.9)
LEFT_ROW, RIGHT_ROW = [10, 10, 20, 20, 0.9, 0], [60, 60, 30, 30, 0.95, 0]


@pytest.mark.parametrize(
    ("boxes", "rows", "expected"),
    [
        pytest.param([LEFT_BOX], [], 0, id="no detections"),
        pytest.param([LEFT_BOX], [LEFT_ROW], 100, id="first annotation"),
        pytest.param([LEFT_BOX, RIGHT_BOX], [LEFT_ROW], 100 * 51 / 101, id="half recall"),
        pytest.param([LEFT_BOX, RIGHT_BOX._replace(is_crowd=True)], [LEFT_ROW, RIGHT_ROW], 100, id="crowd is ignored"),
        pytest.param([LEFT_BOX], [LEFT_ROW, RIGHT_ROW], 50, id="false positive ranks first"),
    ],
)
def test_map_of_known_cases(boxes, rows, expected):
    metrics = compute_map(make_ground_truth([boxes]), [make_detections(rows)])
    assert metrics.map50_95 == pytest.approx(expected)
    assert metrics.per_class == {"a": pytest.approx(expected), "b": None}


@pytest.fixture(params=range(4))
def random_evaluation(request):
    rng = np.random.default_rng(request.param)
    corners = [rng.uniform(0, 0.6, (rng.integers(0, 4), 2)) for _ in range(11)]
    ground_truth = make_ground_truth(
        [[Box(int(rng.integers(2)), *xy, *(xy + 0.3), rng.random() < 0.2) for xy in image] for image in corners]
    )
    predictions = []
    for sample in ground_truth.samples:
        objects = [
            (box, label)
            for box, label, _ in zip(*sample.to_arrays(), strict=True)
            for _ in range(rng.choice([0, 2, 120]))
        ]
        predictions.append(
            round_for_storage(
                make_detections([[*box + rng.normal(0, 6, 4), round(rng.random(), 2), label] for box, label in objects])
            )
        )
    return ground_truth, predictions


def test_map_equals_pycocotools_public_api(random_evaluation, tmp_path):
    write_evaluation_files(tmp_path, *random_evaluation)
    coco = COCO(tmp_path / "ground_truth.json")
    reference = COCOeval(coco, coco.loadRes(str(tmp_path / "predictions.json")), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    for metrics in (compute_map(*random_evaluation), compute_map(*read_evaluation_files(tmp_path))):
        assert [metrics.map50_95, metrics.map50] == pytest.approx(100 * reference.stats[:2], abs=1e-9)


def test_thresholding_never_increases_map(random_evaluation):
    ground_truth, predictions = random_evaluation
    thresholded = [detections.filter(min_score=0.7) for detections in predictions]
    assert compute_map(ground_truth, thresholded).map50_95 <= compute_map(ground_truth, predictions).map50_95
