import json
import os
import random
from pathlib import Path
from unittest import mock

import pytest
from helpers import require_package, run_python, wait_until, write_tree

from benchmarks.probes import SCENARIOS, simulate_scenario
from energy import EnergyReading, ProbeUnavailableError, open_probe, powercap
from energy.diagnostics import diagnose_probe
from energy.probes import perf
from tools.simulated_rapl import PSYS_AND_MMIO, RANGE_UJ, TWO_SOCKETS


def measure_seconds(tree, seconds):
    with tree.create_meter(open_probe) as meter:
        for _ in range(seconds):
            tree.advance_clock(1)
            meter.poll()
    return meter.total


def deny_counters(monkeypatch, directory_substring):
    """The error is injected, because root can read any file."""
    read_text = Path.read_text

    def read_or_deny(path, *arguments):
        if path.name == "energy_uj" and directory_substring in path.parent.name:
            raise PermissionError
        return read_text(path, *arguments)

    monkeypatch.setattr(Path, "read_text", read_or_deny)


@require_package("codecarbon")
@pytest.mark.parametrize("name", SCENARIOS)
def test_rapl_and_pyrapl_probes_match_simulated_power(name):
    for error in simulate_scenario(SCENARIOS[name])[:2]:
        assert abs(float(error.partition("%")[0])) < 0.1
        assert ("gap" in error) == (name == "reset")


@pytest.mark.parametrize("seed", range(6))
def test_energy_is_exact_for_random_power_and_polling(make_powercap_tree, seed):
    rng, expected_joules = random.Random(seed), 0
    tree = make_powercap_tree(TWO_SOCKETS, start_uj=rng.randrange(10**9), range_uj=10**9)
    with tree.create_meter(open_probe) as meter:
        for _ in range(200):
            tree.watts |= {"intel-rapl:0": rng.uniform(2, 150), "intel-rapl:1": rng.uniform(2, 150)}
            tree.advance_clock(seconds := rng.uniform(0.001, 1.5))
            expected_joules += seconds * (tree.watts["intel-rapl:0"] + tree.watts["intel-rapl:1"])
            meter.poll()
    assert meter.measured
    assert meter.joules == pytest.approx(expected_joules)
    assert meter.total.domain_joules["package-1/dram"] == pytest.approx(11 * meter.seconds)


def test_wraparound_without_range_is_gap(make_powercap_tree):
    tree = make_powercap_tree(start_uj=RANGE_UJ - 10**8)
    (tree.root / "intel-rapl:0/max_energy_range_uj").unlink()
    span = measure_seconds(tree, 9)
    assert len(span.gaps) == 1
    assert span.watts == pytest.approx(21.35)


@pytest.fixture
def load_recorded_tree(shared, tmp_path, monkeypatch):
    def load_tree(tree_id):
        trees = json.loads((shared / "energy/traces/powercap-trees/trees.json").read_text())["trees"]
        (tree,) = (tree for tree in trees if tree["id"] == tree_id)
        monkeypatch.setenv("FSOD_POWERCAP_ROOT", str(tmp_path))
        write_tree(
            tmp_path,
            {f"{zone}/{name}": f"{value}\n" for zone, files in tree["zones"].items() for name, value in files.items()},
        )
        for link in tree.get("dangling_links", []):
            (tmp_path / link).symlink_to("hidden")

    return load_tree


@pytest.mark.parametrize(
    ("tree_id", "status"), [("procfs-fixture", "dead"), ("container-masked", "masked"), ("ec2-vm", "absent")]
)
def test_status_of_recorded_tree(load_recorded_tree, tree_id, status):
    load_recorded_tree(tree_id)
    assert diagnose_probe("rapl").status == status


@pytest.mark.parametrize(
    ("tree_id", "names"),
    [
        ("asus-ux3402za", ["package-0"] * 2),
        ("procfs-fixture", ["package-0", "package-10"]),
        ("i7-8550u", ["package-0"]),
    ],
)
def test_packages_of_recorded_tree(load_recorded_tree, tree_id, names):
    load_recorded_tree(tree_id)
    assert [zone.name for zone in powercap.list_zones() if zone.is_package] == names


@pytest.mark.parametrize(("tree_id", "watts"), [("asus-ux3402za", 28), ("procfs-fixture", 95)])
def test_rated_power_of_recorded_tree(load_recorded_tree, tree_id, watts):
    load_recorded_tree(tree_id)
    assert powercap.read_rated_watts() == watts


def test_bind_mounted_device_directory_is_read(make_powercap_tree, tmp_path, monkeypatch):
    tree = make_powercap_tree(TWO_SOCKETS)
    monkeypatch.setenv("FSOD_POWERCAP_ROOT", str(tmp_path / "sys/devices/intel-rapl"))
    span = measure_seconds(tree, 2)
    assert span.joules == pytest.approx(320)
    assert len(span.domain_joules) == 4


def test_denied_counter_falls_back_with_one_warning(make_powercap_tree, monkeypatch):
    make_powercap_tree()
    deny_counters(monkeypatch, "intel-rapl")
    monkeypatch.setattr(perf, "PMU_DIRECTORY", Path("/absent"))
    with mock.patch("logging.Logger.warning") as warning:
        assert [open_probe().name for _ in range(2)] == ["curve"] * 2
    (call,) = warning.call_args_list
    assert "install-rapl-access.sh" in call.args[0]


def test_denied_counter_is_error_if_requested(make_powercap_tree, monkeypatch):
    make_powercap_tree()
    deny_counters(monkeypatch, "intel-rapl")
    with pytest.raises(ProbeUnavailableError, match="denied"):
        open_probe("rapl")


@pytest.mark.parametrize("denied", ["mmio", "intel-rapl:"])
def test_msr_or_mmio_zone_is_sufficient(make_powercap_tree, monkeypatch, denied):
    tree = make_powercap_tree(PSYS_AND_MMIO)
    deny_counters(monkeypatch, denied)
    assert measure_seconds(tree, 2).watts == pytest.approx(21.35)


def test_importing_pyrapl_does_not_configure_logging():
    code = "import logging, energy; energy.probes.pyrapl.import_pyrapl(); root = logging.root"
    process = run_python(f"{code}; print(root.handlers, root.filters)")
    assert process.stdout == "[] []\n"
    assert not process.stderr


@pytest.mark.parametrize(("cpu_model", "counter_count"), [("AMD EPYC", 2), ("Intel(R) Xeon(R)", 3)])
def test_perf_reads_each_counter_once(tmp_path, monkeypatch, cpu_model, counter_count):
    counts, increments = {}, {}

    def open_event(pmu_type, config, cpu):
        descriptor = os.open(os.devnull, os.O_RDONLY)
        counts[descriptor], increments[descriptor] = 0, {2: 10, 3: 1}[config] * 2**32
        return descriptor

    def read_event(descriptor):
        counts[descriptor] += increments[descriptor]
        return counts[descriptor]

    files = {"type": "9", "cpumask": "0,2,4", "events/energy-pkg": "event=0x02", "events/energy-ram": "event=0x03"}
    files |= {f"events/energy-{event}.scale": str(2.0**-32) for event in ("pkg", "ram")}
    write_tree(tmp_path, files | {f"cpu{cpu}/topology/physical_package_id": str(cpu // 4) for cpu in (0, 2, 4)})
    monkeypatch.setattr("energy.host.get_cpu_model", lambda: cpu_model)
    with mock.patch.multiple(
        perf, PMU_DIRECTORY=tmp_path, CPU_DIRECTORY=tmp_path, open_event=open_event, read_event=read_event
    ):
        probe = open_probe("perf")
        assert probe.poll(1) == EnergyReading(
            10 * counter_count, {"package": 10 * counter_count, "dram": counter_count}
        )
        probe.close()


def test_perf_system_call_counts_software_event():
    try:
        descriptor = perf.open_event(1, 0, min(os.sched_getaffinity(0)))  # the kernel's CPU clock
    except OSError as error:
        pytest.skip(f"this kernel does not allow perf events: {error}")
    first_count = perf.read_event(descriptor)
    wait_until(lambda: perf.read_event(descriptor) > first_count, timeout_seconds=5)
    os.close(descriptor)
