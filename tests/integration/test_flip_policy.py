import cv2
import numpy as np
import pytest
from helpers import get_check_names

import fsod
from fsod.enums import FlipRule
from fsod.training.schedule import ScheduleStep

LETTER_B = np.array([(0, 0), (0, 40), (26, 40), (26, 18), (8, 18), (8, 0)]) - (13, 20)
IDENTITY, RANDOM_ROTATION = np.eye(2), None


@pytest.fixture
def train_on_letters(train_run, coco_weights, tmp_path):
    """Train on one class per transformation matrix of an asymmetric shape."""

    def train(matrices, **options):
        rng = np.random.default_rng(0)
        for index in range(10):
            pixels, rows = rng.integers(90, 110, (192, 192, 3), np.uint8), []
            for label, (matrix, center) in enumerate(
                zip(matrices, rng.permutation([(50, 50), (140, 140), (50, 140)]), strict=False)
            ):
                outline = LETTER_B * rng.uniform(1, 1.4)
                matrix = (
                    cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
                    if matrix is RANDOM_ROTATION
                    else matrix
                )
                points = (outline @ matrix + center).astype(np.int32)
                cv2.fillPoly(pixels, [points], (240, 240, 240))
                rows.append([label, *(points.min(0) + points.max(0)) / 384, *np.ptp(points, axis=0) / 192])
            cv2.imwrite(tmp_path / f"{index}.png", pixels)
            np.savetxt(tmp_path / f"{index}.txt", rows)
        (tmp_path / "classes.txt").write_text("\n".join("ab"[: len(matrices)]))
        return train_run(tmp_path, None, weights=coco_weights, folds=0, imgsz=192, **options)

    return train


@pytest.mark.parametrize(
    ("matrices", "flips", "rule"),
    [
        ([IDENTITY, np.diag([-1, 1])], "none", FlipRule.MIRRORED_CLASSES),
        ([IDENTITY, -IDENTITY], "horizontal", FlipRule.ROTATED_CLASSES),
        ([IDENTITY], "horizontal", FlipRule.CONSISTENT_ORIENTATION),
        ([RANDOM_ROTATION], "all", FlipRule.VARIED_ORIENTATION),
    ],
)
def test_automatic_flips_follow_object_symmetry(train_on_letters, matrices, flips, rule):
    training = train_on_letters(matrices, epochs=1).training
    assert training.flips == flips
    assert training.flips_rule is rule


@pytest.mark.parametrize(("flips", "expected"), [("auto", "horizontal"), ("all", "all")])
def test_short_budget_disables_automatic_rotations(train_on_letters, monkeypatch, flips, expected):
    monkeypatch.setattr(
        "fsod.pipeline.create_schedule", lambda *_: [ScheduleStep(step / 4, False) for step in range(4)]
    )
    run = train_on_letters([RANDOM_ROTATION], budget_seconds=1, flips=flips, strategy="full")
    assert run.training.flips == expected
    assert "rerun" in get_check_names(fsod.audit(run, rerun=True), "passed")
