from unittest import mock

import pytest

from benchmarks import power_curve
from energy import host, open_probe, tdp
from energy.probes import power_models
from energy.tdp import TdpSource


def estimate_joules(seconds, thread_times):
    """Return the curve's energy for a TDP of 10 W on four cores, given each thread's running and waiting seconds."""
    threads = {}
    with mock.patch.multiple(
        host,
        read_thread_times=lambda: dict(threads),
        read_process_cpu_seconds=lambda: sum(times.running_seconds for times in threads.values()),
        count_physical_cores=lambda: 4,
        count_usable_cpus=lambda: 8,
    ):
        probe = open_probe("curve", 10)
        threads |= {str(index): host.ThreadCpuTime(*times) for index, times in enumerate(thread_times)}
        return probe.poll(seconds).joules


@pytest.mark.parametrize("thread_count", [1, 2])
def test_curve_excludes_run_queue_time(thread_count):
    assert estimate_joules(3, [(1, 2)] * thread_count) == pytest.approx(estimate_joules(1, [(1, 0)] * thread_count))


def test_curve_is_increasing_and_concave():
    idle, one_core, all_cores, all_siblings = (estimate_joules(1, [(1, 0)] * count) for count in (0, 1, 4, 8))
    assert 0 < idle < one_core < all_cores < all_siblings < 10
    assert all_siblings - all_cores < all_cores - idle


def test_curve_gives_parallel_work_less_energy():
    assert estimate_joules(0.5, [(0.5, 0)] * 2) < estimate_joules(1, [(1, 0)])


def test_curve_constants_match_fit(shared):
    coefficients, exponent = power_curve.fit_curve(list(power_curve.read_sweeps(shared / "energy/traces").values()))
    expected = [power_models.IDLE_FRACTION, power_models.CORE_FRACTION, power_models.SIBLING_FRACTION]
    assert coefficients == pytest.approx(expected, abs=0.01)
    assert exponent == pytest.approx(power_models.CORE_EXPONENT, abs=0.01)


def test_curve_is_more_accurate_than_cubic(shared):
    errors, _ = power_curve.cross_validate(power_curve.read_sweeps(shared / "energy/traces"))
    cubic_errors, curve_errors = zip(*errors.values(), strict=True)
    assert len(errors) == 10
    assert sum(curve_errors) < 0.6 * sum(cubic_errors)


@pytest.mark.parametrize(("utilization", "watts"), [(0, 4.5), (0.5, 9.5625), (1, 45)])
def test_estimate_follows_codecarbon_formula(monkeypatch, utilization, watts):
    monkeypatch.setattr(host.UtilizationMonitor, "read", lambda _: utilization)
    assert open_probe("estimate", 45).poll(2).joules == pytest.approx(2 * watts)


@pytest.mark.parametrize(
    ("cpu_model", "watts"),
    [
        ("12th Gen Intel(R) Core(TM) i7-1260P", 28),
        ("12th Gen Intel(R) Core(TM) i7-1255U", 15),
        ("12th Gen Intel(R) Core(TM) i7-12650H", 45),
        ("12th Gen Intel(R) Core(TM) i7-12700", 65),
        ("12th Gen Intel(R) Core(TM) i7-12700T", 35),
        ("12th Gen Intel(R) Core(TM) i7-12700K", 125),
        ("12th Gen Intel(R) Core(TM) i3-12100F", 58),
        ("Intel(R) N100", 6),
        ("Intel(R) N95", 15),
        ("Intel(R) N150", 6),
        ("Intel(R) Core(TM) i3-N300", 7),
        ("Intel(R) Celeron(R) N5105 @ 2.00GHz", 10),
        ("Intel Atom(R) x6425E Processor @ 2.00GHz", 12),
    ],
)
def test_tdp_lookup(cpu_model, watts):
    assert tdp.look_up_tdp(cpu_model).watts == watts


def test_tdp_source_precedence(make_powercap_tree, monkeypatch):
    monkeypatch.setattr(host, "get_cpu_model", lambda: "AMD EPYC")
    assert tdp.resolve_tdp().source is TdpSource.DEFAULT
    monkeypatch.setattr(host, "get_cpu_model", lambda: "Intel(R) N100")
    assert tdp.resolve_tdp().source is TdpSource.TABLE
    (make_powercap_tree().root / "intel-rapl:0/constraint_0_max_power_uw").write_text("28000000\n")
    assert tdp.resolve_tdp().watts == 28
    assert tdp.resolve_tdp(9).watts == 9
