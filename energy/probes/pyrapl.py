"""The `pyrapl` probe."""

import logging
import warnings
from typing import Any

from energy import powercap
from energy.probe import EnergyReading, Probe


def import_pyrapl() -> Any:
    """Return the pyRAPL module. Its import logs to the root logger, which would otherwise gain a handler."""
    root_logger, null_handler = logging.getLogger(), logging.NullHandler()

    def is_from_other_module(record: logging.LogRecord) -> bool:
        return "pyRAPL" not in record.pathname

    root_logger.addHandler(null_handler)
    root_logger.addFilter(is_from_other_module)
    try:
        with warnings.catch_warnings(action="ignore"):
            import pyRAPL
    finally:
        root_logger.removeHandler(null_handler)
        root_logger.removeFilter(is_from_other_module)
    return pyRAPL


class PyRaplProbe(Probe):
    """Reads the RAPL counters through pyRAPL, with the zone discovery and wraparound handling of `powercap`."""

    name = "pyrapl"
    measured = True
    covers = "the CPU package, for all processes"

    def __init__(self) -> None:
        zones = [zone for zone in powercap.find_working_zones() if zone.is_package or zone.name.endswith("/dram")]
        pyrapl = import_pyrapl()

        # pyRAPL's discovery has a fixed root and decimal zone numbers, and fails on per-die zones and offline CPUs.
        class ZoneReader(pyrapl.PkgAPI):  # type: ignore[name-defined]
            def __init__(self) -> None:
                self._socket_ids = list(range(len(zones)))
                self._sys_files = self._open_rapl_files()

            def _get_socket_directory_names(self) -> list[tuple[str, int]]:
                return [(str(zone.directory), index) for index, zone in enumerate(zones)]

        self._reader, self._zone_count = ZoneReader(), len(zones)
        self._counters = list(map(powercap.RaplCounter, zones, self._read_uj(), strict=True))
        self.poll_seconds = powercap.compute_poll_seconds(self._counters)
        package_names = [zone.name for zone in zones if zone.is_package]
        self.assumptions = {"summed_zones": package_names, "pyrapl": pyrapl.__version__}

    def poll(self, seconds: float) -> EnergyReading:
        return powercap.update_counters(self._counters, self._read_uj(), seconds)

    def close(self) -> None:
        for file in self._reader._sys_files:
            file.close()

    def _read_uj(self) -> list[int | None]:
        try:
            return [int(reading) for reading in self._reader.energy()]
        except OSError, ValueError:
            return [None] * self._zone_count
