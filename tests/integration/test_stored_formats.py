"""The runs, studies and exports in tests/fixtures, which earlier releases wrote."""

import json
import shutil

import numpy as np
import pytest
from helpers import edit_json, get_check_names, require_package

import fsod

STUDY_OPTIONS = {
    "strategies": ["det"],
    "select": ["last"],
    "recipes": ["lean", "paper"],
    "tasks": 1,
    "epochs": 8,
    "threads": 1,
    "precision": "fp32",
    "imgsz": 96,
    "recipe_values": {"whiten": False, "crop_size": 96, "final_lr_factor": 0.1},
}
ALL_FORMAT_CHECKS = {"model", "energy sums", "energy source", "score", "modules", "separation", "data", "steps"}


def audit_stored(directory, path, data="shapes", **options):
    return fsod.audit(path, data=directory / data, weights=directory / "base.safetensors", **options)


@pytest.mark.parametrize(
    ("version", "name", "data", "expected"),
    [
        (1, "run", "shapes", {"predictions"}),
        (2, "run", "shapes", {"origin", "task", "recipe", "predictions", "thresholds"}),
        (2, "cross_validated_run", "frames", {"origin", "task", "recipe", "thresholds"}),
    ],
)
def test_stored_run_passes_audit(stored_formats, version, name, data, expected):
    result = audit_stored(stored_formats[version], stored_formats[version] / name, data)
    assert result.passed, result.checks
    assert get_check_names(result, "passed") == ALL_FORMAT_CHECKS | expected


def test_edited_stored_run_fails_audit(stored_formats, tmp_path):
    run = shutil.copytree(stored_formats[2] / "run", tmp_path / "run")
    edit_json(run / "run.json", lambda record: record["settings"].update(cooling=0.1))
    assert "origin" in get_check_names(audit_stored(stored_formats[2], run), "failed")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_study_passes_audit_with_rerun(stored_formats, version):
    result = audit_stored(stored_formats[version], stored_formats[version] / "study", rerun=True)
    assert result.passed
    for run in result.runs:  # the weights are bit-identical only on the CPU that wrote the fixture
        detail = next(check.detail for check in run.checks if check.name == "rerun")
        assert float(detail.split()[-3].rstrip(",")) == pytest.approx(float(detail.split()[-1]), abs=2)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_study_resumes(stored_formats, version, tmp_path):
    directory = stored_formats[version]
    study = shutil.copytree(directory / "study", tmp_path / "study")
    result = fsod.study(
        directory / "shapes", study, weights=directory / "base.safetensors", shots=[2, 99], **STUDY_OPTIONS
    )
    assert len(result.finished) == len(result.failures) == 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("name", "run_name"), [("run", "run"), ("study", "study/runs/shapes-k2-det-last-lean-seed0")])
def test_stored_results_can_be_reported(stored_formats, version, name, run_name, tmp_path):
    map50_95 = fsod.read_record(stored_formats[version] / run_name).metrics.map50_95
    assert f"{map50_95:.1f}" in fsod.report(stored_formats[version] / name, tmp_path / "report").read_text()


@require_package("openvino")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_models_give_same_detections(stored_formats, version):
    directory = stored_formats[version]
    for name, expected in json.loads((directory / "expected_detections.json").read_text()).items():
        (actual,) = fsod.load(directory / name, precision="fp32").predict(directory / "shapes/test/test-000.jpg")
        if "int8" in name:  # int8 kernels differ between instruction sets
            assert actual.scores.max() == pytest.approx(max(expected["scores"]), abs=0.1)
            continue
        assert actual.names == expected["names"] != []
        np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-4)
        np.testing.assert_allclose(actual.boxes_xyxy, expected["boxes_xyxy"], atol=0.01)


@require_package("onnxruntime")
def test_export_of_stored_run_keeps_its_logit_offset(stored_formats, tmp_path):
    run, image_path = stored_formats[2] / "run", stored_formats[2] / "shapes/test/test-000.jpg"
    (expected,), (actual,) = (
        fsod.load(model, precision="fp32").predict(image_path)
        for model in (run, fsod.export(run, "onnx", tmp_path / "a.onnx"))
    )
    assert len(expected)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
