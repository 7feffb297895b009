"""The `rapl` probe."""

from energy import powercap
from energy.probe import EnergyReading, Probe


class RaplProbe(Probe):
    """Reads the RAPL counters through powercap."""

    name = "rapl"
    measured = True
    covers = "the CPU package, for all processes"

    def __init__(self) -> None:
        self._zones = powercap.find_working_zones()
        self._counters = [powercap.RaplCounter(zone, zone.read_uj()) for zone in self._zones]
        self.poll_seconds = powercap.compute_poll_seconds(self._counters)
        self.assumptions = {"summed_zones": [zone.name for zone in self._zones if zone.is_package]}

    def poll(self, seconds: float) -> EnergyReading:
        return powercap.update_counters(self._counters, [zone.read_uj() for zone in self._zones], seconds)
