"""The `hwmon` probe."""

import os
from collections import defaultdict
from pathlib import Path

from energy.powercap import read_sysfs_int, read_sysfs_text
from energy.probe import MAX_PLAUSIBLE_WATTS, CounterValidator, EnergyReading, Probe, ProbeStatus, ProbeUnavailableError

ROOT = Path("/sys/class/hwmon")
SYSTEM_SENSOR = "power_meter"  # ACPI's meter; most other sensors cover one component, and must be named
MAX_AVERAGING_SECONDS = 2
_MAX_WATTS = 10 * MAX_PLAUSIBLE_WATTS  # the sensor may cover an entire server


class HwmonProbe(Probe):
    """Reads an hwmon power or energy sensor. `sensor` is NAME or NAME:CHANNEL, such as `ina3221:hwmon2/power1`."""

    name = "hwmon"
    measured = True

    def __init__(self, sensor: str | None = None) -> None:
        name, _, channel = (sensor or SYSTEM_SENSOR).partition(":")
        self._paths = _select_channel_paths(name, channel)
        for path in self._paths:
            if not os.access(path, os.R_OK):
                fix = f"Run `sudo chown $USER {path}`."
                raise ProbeUnavailableError(ProbeStatus.DENIED, f"only root can read {path}", fix)
            if not read_sysfs_int(path):
                raise ProbeUnavailableError(ProbeStatus.DEAD, f"{path} has no reading", "Check the sensor's driver.")
            interval_path = path.with_name(f"{path.name}_interval")
            if (seconds := (read_sysfs_int(interval_path) or 0) / 1000) > MAX_AVERAGING_SECONDS:
                detail = f"{path} averages over {seconds:g} s, above the limit of {MAX_AVERAGING_SECONDS} s"
                fix = f"Try `echo 1000 | sudo tee {interval_path}`."
                raise ProbeUnavailableError(ProbeStatus.MISMATCH, detail, fix)
        self._readings = [read_sysfs_int(path) for path in self._paths]
        self._validators = [CounterValidator(_MAX_WATTS, stall_timeout_seconds=5) for _ in self._paths]
        self.covers = f"the circuit that {sensor} is wired to"
        if name == SYSTEM_SENSOR and not channel:
            self.covers = "the entire system"
        elif _is_socket_channel(self._paths[0]) and not channel:
            self.covers = "the CPU package, for all processes"
        self.assumptions = {"sensor": name, "file": ", ".join(path.name for path in self._paths)}

    def poll(self, seconds: float) -> EnergyReading:
        previous_readings, self._readings = self._readings, [read_sysfs_int(path) for path in self._paths]
        total_joules, gap_reason = 0.0, None
        for path, previous, current, validator in zip(
            self._paths, previous_readings, self._readings, self._validators, strict=True
        ):
            if not (previous and current):
                return EnergyReading(gap_reason=f"{path.name} had no reading")
            is_power = path.name.startswith("power")
            joules = (previous + current) / 2e6 * seconds if is_power else (current - previous) / 1e6
            if error := validator.find_error(joules, seconds):
                gap_reason = f"{path.name} {error}"
            total_joules += joules
        return EnergyReading(gap_reason=gap_reason) if gap_reason else EnergyReading(total_joules)


def _select_channel_paths(name: str, channel: str) -> list[Path]:
    sensors = _list_sensors()
    if name not in sensors:
        fix = f"Select one as hwmon:NAME ({', '.join(sensors)})." if sensors else "Use a wall meter's log instead."
        raise ProbeUnavailableError(ProbeStatus.ABSENT, f"{ROOT} has no sensor named {name}", fix)
    channels = sensors[name]
    if channel in channels:
        return [channels[channel]]
    if not channel and len(channels) == 1:
        return list(channels.values())
    if not channel and (socket_paths := list(filter(_is_socket_channel, channels.values()))):
        return socket_paths
    fix = f"Select one as hwmon:{name}:CHANNEL ({', '.join(channels)})."
    raise ProbeUnavailableError(ProbeStatus.MISMATCH, f"{name} has {len(channels)} channels, which may overlap", fix)


def _list_sensors() -> dict[str, dict[str, Path]]:
    """Return sensor name -> channel -> path. A channel's energy counter takes precedence over its power readings."""
    sensors: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for device in sorted(ROOT.glob("hwmon*")):
        name, channel_numbers = read_sysfs_text(device / "name") or read_sysfs_text(device / "device/name"), set()
        for pattern in ("energy*_input", "power*_input", "power*_average"):
            for path in sorted([*device.glob(pattern), *device.glob(f"device/{pattern}")]):
                channel = path.name.partition("_")[0]
                if (number := channel.removeprefix("energy").removeprefix("power")) not in channel_numbers:
                    channel_numbers.add(number)
                    sensors[name][f"{device.name}/{channel}"] = path
    return sensors


def _is_socket_channel(path: Path) -> bool:
    """amd_energy and zenergy have a channel for each core, and one labelled `Esocket` for each package."""
    return read_sysfs_text(path.with_name(f"{path.name.partition('_')[0]}_label")).startswith("Esocket")
