"""The `battery` probe."""

from pathlib import Path

from energy.powercap import read_sysfs_int, read_sysfs_text
from energy.probe import EnergyReading, Probe, ProbeStatus, ProbeUnavailableError

ROOT = Path("/sys/class/power_supply")


class BatteryProbe(Probe):
    """Reads the system's power from a discharging battery."""

    name = "battery"
    measured = True
    covers = "the entire system, including the screen; battery gauges are slow, so compare over minutes"

    def __init__(self) -> None:
        self._batteries = [supply for supply in _list_system_supplies() if _is_battery(supply)]
        if not self._batteries:
            fix = "Use a wall meter's log as the reference."
            raise ProbeUnavailableError(ProbeStatus.ABSENT, f"{ROOT} has no system battery", fix)
        self._watts = self._read_watts()
        if not self._watts:
            raise ProbeUnavailableError(ProbeStatus.DEAD, "the system is not running on battery", "Unplug the charger.")
        self.assumptions = {"batteries": [battery.name for battery in self._batteries]}

    def poll(self, seconds: float) -> EnergyReading:
        previous_watts, self._watts = self._watts, self._read_watts()
        if not (previous_watts and self._watts):
            return EnergyReading(gap_reason="the battery was not discharging")
        return EnergyReading((previous_watts + self._watts) / 2 * seconds)

    def _read_watts(self) -> float:
        """Return 0 while a charger is connected, because a weak charger lets the battery supply part of the power."""
        if any(not _is_battery(supply) and read_sysfs_int(supply / "online") for supply in _list_system_supplies()):
            return 0.0
        watts = 0.0
        for battery in self._batteries:
            if read_sysfs_text(battery / "status") == "Discharging":
                microamps, microvolts = (
                    read_sysfs_int(battery / f"{name}_now") or 0 for name in ("current", "voltage")
                )
                watts += abs(read_sysfs_int(battery / "power_now") or microamps * microvolts / 1e6) / 1e6
        return watts


def _list_system_supplies() -> list[Path]:
    return [supply for supply in sorted(ROOT.glob("*")) if read_sysfs_text(supply / "scope") != "Device"]


def _is_battery(supply: Path) -> bool:
    return read_sysfs_text(supply / "type") == "Battery"
