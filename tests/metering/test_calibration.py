import json
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.probes import compute_model_errors, fit_invalid_sweeps
from energy import calibration, open_probe
from energy.calibration import CalibrationError, PowerSample
from energy.diagnostics import diagnose_probe

LINEAR_SAMPLES = [PowerSample(step / 10, 5 + 3 * step) for step in range(11)]


@pytest.fixture
def model():
    return calibration.calibrate(LINEAR_SAMPLES[::2], LINEAR_SAMPLES[1::2], "rapl")


@pytest.fixture
def install_model(tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_CALIBRATION", str(path := tmp_path / "model.json"))
    return lambda model: path.write_text(json.dumps(model.to_dict()))


def test_calibration_interpolates_linearly(model):
    assert model.predict_watts(0.25) == pytest.approx(12.5)
    assert model.held_out_error_percent == pytest.approx(0)


def test_calibration_is_more_accurate_than_cubic_on_recorded_traces(shared):
    _, cubic_errors, calibrated_errors, _ = zip(*compute_model_errors(shared / "energy/traces").values(), strict=True)
    assert max(calibrated_errors) < 10
    assert fmean(cubic_errors) > 3 * fmean(calibrated_errors)


def test_double_counted_traces_are_rejected(shared):
    assert ["counts a domain twice" in line for line in fit_invalid_sweeps(shared / "energy/traces")] == [True] * 2


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([sample._replace(watts=20) for sample in LINEAR_SAMPLES], "does not rise"),
        ([*LINEAR_SAMPLES, PowerSample(0.5, 0)], "expected watts > 0"),
        (LINEAR_SAMPLES[:4], "expected at least 50%"),
        ([sample._replace(watts=2 * sample.watts) for sample in LINEAR_SAMPLES], "held-out error"),
    ],
)
def test_invalid_samples_are_rejected(samples, message):
    with pytest.raises(CalibrationError, match=message):
        calibration.calibrate(samples, LINEAR_SAMPLES[1::3], "rapl")


def test_stored_calibration_is_default_estimate(model, install_model):
    install_model(model)
    assert open_probe().name == "calibrated"
    assert not open_probe().measured


def test_explicit_tdp_takes_precedence_over_calibration(model, install_model):
    install_model(model)
    assert open_probe(tdp_watts=9).name == "curve"


@pytest.mark.parametrize("change", [{"cpu_model": "Another CPU"}, {"format_version": 2}, {"watts": []}])
def test_mismatched_calibration_is_not_used(model, install_model, change):
    install_model(replace(model, **change))
    assert open_probe().name == "curve"
    assert diagnose_probe("calibrated").status == "mismatch"
