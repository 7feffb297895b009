from unittest import mock

import pytest

from energy import diagnostics
from energy.comparison import Recording, WorkloadResult
from energy.probes import pyrapl


def test_unexpected_probe_error_becomes_diagnosis(make_powercap_tree, monkeypatch):
    monkeypatch.setattr(pyrapl, "import_pyrapl", mock.Mock(side_effect=FileNotFoundError("cpu7/topology")))
    with make_powercap_tree().run_in_real_time():
        assert "cpu7" in diagnostics.diagnose_probe("pyrapl").detail


@pytest.mark.parametrize(("busy_watts", "outcome"), [(40, "passed"), (20, "failed")])
def test_self_test_requires_power_to_rise_with_load(make_powercap_tree, monkeypatch, busy_watts, outcome):
    tree, make_busy_workload = make_powercap_tree({"intel-rapl:0": ("package-0", 20)}), diagnostics.make_busy_workload

    def make_simulated_workload(*arguments):
        workload = make_busy_workload(*arguments)

        def run(seconds):
            tree.watts["intel-rapl:0"] = busy_watts
            workload.run(seconds)

        return workload._replace(run=run)

    monkeypatch.setattr(diagnostics, "make_busy_workload", make_simulated_workload)
    monkeypatch.setattr(diagnostics, "_MAX_IDLE_UTILIZATION", 2)
    monkeypatch.setattr(diagnostics, "_MIN_BUSY_TO_IDLE_RATIO", 1.4)  # the simulated counter lags on a busy machine
    monkeypatch.setattr(diagnostics, "PROBES", ["rapl", "curve"])
    with tree.run_in_real_time():
        result = diagnostics.run_self_test(0.7)
    assert result.outcome == outcome, result.lines


def test_self_test_is_skipped_without_counters(monkeypatch):
    monkeypatch.setattr(diagnostics, "PROBES", ["rapl", "curve"])
    assert diagnostics.run_self_test().outcome == "not checked"


def test_bias_and_error_against_reference():
    steps = [
        WorkloadResult("a", 0, 1, 0, {"rapl": 10, "estimate": 5}),
        WorkloadResult("b", 1, 4, 1, {"rapl": 20, "estimate": 25}),
    ]
    accuracy = Recording(steps, {"rapl": True, "estimate": False}, {}, {}).compare_with("rapl")[1]
    assert accuracy.bias_percent == pytest.approx(100 * 10 / 70)
    assert accuracy.error_percent == pytest.approx(37.5)
