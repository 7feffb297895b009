import sys
from unittest import mock

import pytest
from helpers import write_tree

from energy import EnergyReading, open_probe
from energy.diagnostics import diagnose_probe
from energy.probes import battery, hwmon
from energy.probes.nvml import NvmlProbe

POWER_METER = {"hwmon0/name": "power_meter", "hwmon0/power1_average": "90000000"}


@pytest.fixture
def power_supplies(tmp_path, monkeypatch):
    """An 18 W battery, the battery of a mouse, and an unplugged charger."""
    attributes = {"type": "Battery", "status": "Discharging", "current_now": "-1500000", "voltage_now": "12000000"}
    files = {f"{supply}/{name}": value for supply in ("BAT0", "mouse") for name, value in attributes.items()}
    monkeypatch.setattr(battery, "ROOT", tmp_path)
    return write_tree(tmp_path, files | {"mouse/scope": "Device", "AC/type": "Mains", "AC/online": "0"})


@pytest.fixture
def write_hwmon(tmp_path, monkeypatch):
    monkeypatch.setattr(hwmon, "ROOT", tmp_path)
    return lambda files: write_tree(tmp_path, files)


def mock_gpu_counter(monkeypatch, read_millijoules):
    monkeypatch.setitem(
        sys.modules, "pynvml", mock.Mock(NVMLError=OSError, nvmlDeviceGetTotalEnergyConsumption=read_millijoules)
    )


def test_battery_reads_only_system_supply(power_supplies):
    assert open_probe("battery").poll(2).joules == 36


@pytest.mark.parametrize("files", [{"BAT0/status": "Charging"}, {"AC/online": "1"}])
def test_battery_is_invalid_with_charger(power_supplies, files):
    probe = open_probe("battery")
    write_tree(power_supplies, files)
    assert probe.poll(2).gap_reason == "the battery was not discharging"
    assert diagnose_probe("battery").fix == "Unplug the charger."


def test_hwmon_defaults_to_system_power_meter(write_hwmon):
    write_hwmon(POWER_METER | {"hwmon3/name": "gpu", "hwmon3/energy1_input": "5000000"})
    assert open_probe("hwmon").poll(2).joules == 180


def test_hwmon_reads_component_only_by_name(write_hwmon):
    write_hwmon({"hwmon3/name": "gpu", "hwmon3/energy1_input": "5000000"})
    assert "hwmon:NAME (gpu)" in diagnose_probe("hwmon").fix
    probe = open_probe("hwmon:gpu")
    write_hwmon({"hwmon3/energy1_input": "12000000"})
    assert probe.poll(1).joules == 7


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"hwmon0/power1_average_interval": "300000"}, "over 300 s"),
        ({"hwmon1/name": "power_meter", "hwmon1/power1_average": "80000000"}, "2 channels"),
    ],
)
def test_misleading_power_meter_is_rejected(write_hwmon, files, cause):
    write_hwmon(POWER_METER | files)
    assert cause in diagnose_probe("hwmon").detail


def test_zenergy_sums_sockets_and_not_cores(write_hwmon):
    write_hwmon({"hwmon0/name": "zenergy", "hwmon0/energy1_label": "Ecore000", "hwmon0/energy2_label": "Esocket0"})
    write_hwmon({"hwmon0/energy1_input": "1", "hwmon0/energy2_input": "1"})
    probe = open_probe("hwmon:zenergy")
    write_hwmon({"hwmon0/energy1_input": "2000001", "hwmon0/energy2_input": "50000001"})
    assert probe.poll(1).joules == 50


def test_gpu_energy_is_added_to_total(make_powercap_tree, monkeypatch):
    tree = make_powercap_tree()
    mock_gpu_counter(monkeypatch, lambda _: 100_000 * tree.seconds)
    with tree.create_meter(open_probe) as meter:
        meter.add_gpu(NvmlProbe("GPU-1"))
        tree.advance_clock(2)
    assert meter.joules == pytest.approx(242.7)
    assert meter.get_provenance()["domains"]["gpu"] == pytest.approx(200)
    assert meter.get_provenance()["codecarbon_wh"] * 3600 == pytest.approx(meter.total.codecarbon_joules + 200)


def test_stalled_gpu_counter_is_gap(monkeypatch):
    mock_gpu_counter(monkeypatch, lambda _: 5)
    assert "stalled" in NvmlProbe().poll(10).gap_reason


def test_slow_gpu_counter_updates_are_not_gaps(monkeypatch):
    mock_gpu_counter(monkeypatch, mock.Mock(side_effect=[0, 0, 0, 60_000]))
    probe = NvmlProbe()
    assert [probe.poll(seconds) for seconds in (0.04, 0.3, 0.25)] == [
        EnergyReading(0),
        EnergyReading(0),
        EnergyReading(60),
    ]
