"""The kernel's powercap tree, and its wrapping RAPL energy counters."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from energy.probe import (
    MAX_PLAUSIBLE_WATTS,
    CounterValidator,
    EnergyReading,
    ProbeStatus,
    ProbeUnavailableError,
    wait_for_increment,
)

DEFAULT_ROOT = "/sys/class/powercap"
_DENIED_FIX = (
    "Run `sudo tools/install-rapl-access.sh $USER` in the source directory and log in again, or, until the next boot, "
    "`sudo chown $USER /sys/class/powercap/intel-rapl:*/energy_uj`."
)
_MASKED_FIX = (
    "Start the container with `-v /sys/devices/virtual/powercap/intel-rapl:/powercap:ro "
    "-e FSOD_POWERCAP_ROOT=/powercap`."
)
_ZONE_DIRECTORY = re.compile(r"intel-rapl(-mmio)?(:[0-9a-f]+)(:[0-9a-f]+)?")


@dataclass(frozen=True)
class Zone:
    """One power domain."""

    directory: Path
    name: str  # "package-0", "psys", or a subzone such as "package-0/core"

    @property
    def is_package(self) -> bool:
        """Whether this is a CPU package or one of its dies."""
        return self.name.startswith("package") and "/" not in self.name

    @property
    def socket(self) -> str:
        """The name of the package, without a die suffix."""
        return self.name.partition("-die-")[0]

    def read_uj(self) -> int | None:
        """Return the counter in microjoules, or None if it cannot be read."""
        return read_sysfs_int(f"{self.directory}/energy_uj")


class RaplCounter:
    """Converts one zone's wrapping readings to joules per interval."""

    def __init__(self, zone: Zone, reading_uj: int | None) -> None:
        self.zone = zone
        self.range_uj = read_sysfs_int(zone.directory / "max_energy_range_uj")
        self._previous_uj = reading_uj
        self._validator = CounterValidator()
        self._recent_watts: float | None = None

    def update(self, reading_uj: int | None, seconds: float) -> EnergyReading:
        """Return the energy since the previous reading, or a gap."""
        previous_uj, self._previous_uj = self._previous_uj, reading_uj
        if reading_uj is None or previous_uj is None:
            return EnergyReading(gap_reason="could not be read")
        has_wrapped = reading_uj < previous_uj
        if has_wrapped and not self.range_uj:
            return EnergyReading(gap_reason="decreased, and has no max_energy_range_uj")
        joules = (reading_uj - previous_uj + has_wrapped * (self.range_uj or 0)) / 1e6
        # A reset looks like a wraparound that implies far more power than the zone has recently used.
        max_watts = 20 * max(self._recent_watts, 10) if has_wrapped and self._recent_watts else MAX_PLAUSIBLE_WATTS
        covered_seconds = seconds + self._validator.unchanged_seconds
        if error := self._validator.find_error(joules, seconds, min(max_watts, MAX_PLAUSIBLE_WATTS)):
            return EnergyReading(gap_reason="was reset" if has_wrapped else error)
        if self.range_uj and covered_seconds > 2 and max_watts * covered_seconds > self.range_uj / 1e6:
            return EnergyReading(gap_reason="may have wrapped more than once between reads")
        if joules and covered_seconds > 0.01:
            self._recent_watts = joules / covered_seconds
        return EnergyReading(joules)


def read_sysfs_text(path: Path) -> str:
    """Return a sysfs attribute without whitespace, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_sysfs_int(path: Path | str) -> int | None:
    """Return an integer sysfs attribute, or None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return int(file.read(32))
    except OSError, ValueError:
        return None


def list_zones() -> list[Zone]:
    """Return every RAPL zone, with the MMIO duplicates last."""
    # The search depth is fixed, because the tree has symlink loops.
    patterns = ("intel-rapl*/intel-rapl*:*/intel-rapl*:*", "intel-rapl*/intel-rapl*:*", "intel-rapl*:*")
    directories = {path.name: path for pattern in patterns for path in _get_root().glob(pattern)}
    names: dict[str, str] = {}
    for key in sorted(directories, key=lambda key: ("mmio" in key, key)):
        match = _ZONE_DIRECTORY.fullmatch(key)
        if match and os.access(directories[key] / "name", os.R_OK):
            name = (directories[key] / "name").read_text().strip()
            names[key] = f"{names.get(key.rpartition(':')[0], 'package')}/{name}" if match[3] else name
    return [Zone(directories[key], name) for key, name in names.items()]


def find_working_zones() -> list[Zone]:
    """Return the readable zones without duplicates, or raise `ProbeUnavailableError`."""
    zones = _find_readable_zones()
    zones = [
        zone
        for index, zone in enumerate(zones)
        if not any(_is_same_counter(earlier, zone) for earlier in zones[:index])
    ]
    wait_for_increment(lambda: [zone.read_uj() for zone in zones if zone.is_package], "the package counter")
    return zones


def read_rated_watts(attribute: str = "constraint_0_max_power_uw") -> float | None:
    """Return a power limit, by default the TDP, summed over packages. Reading it needs no privileges."""
    watts_by_socket = {
        zone.socket: microwatts / 1e6
        for zone in list_zones()
        if zone.is_package and (microwatts := read_sysfs_int(zone.directory / attribute))
    }
    return sum(watts_by_socket.values()) or None


def compute_poll_seconds(counters: list[RaplCounter]) -> float:
    """Return a polling interval within which no counter can wrap twice."""
    wrap_seconds = [counter.range_uj / 1e6 / MAX_PLAUSIBLE_WATTS for counter in counters if counter.range_uj]
    return max(min([1.0, *wrap_seconds]), 0.01)


def update_counters(counters: list[RaplCounter], readings_uj: list[int | None], seconds: float) -> EnergyReading:
    """Return the sum over packages. Subzones, DRAM and psys appear only in `domain_joules`."""
    joules, domain_joules, gap_reason = 0.0, {}, None
    for counter, reading_uj in zip(counters, readings_uj, strict=True):
        reading = counter.update(reading_uj, seconds)
        if not reading.gap_reason:
            domain_joules[counter.zone.name] = reading.joules
            joules += reading.joules if counter.zone.is_package else 0
        elif counter.zone.is_package:
            gap_reason = f"{counter.zone.name} {reading.gap_reason}"
    return EnergyReading(gap_reason=gap_reason) if gap_reason else EnergyReading(joules, domain_joules)


def _get_root() -> Path:
    return Path(os.environ.get("FSOD_POWERCAP_ROOT") or DEFAULT_ROOT)


def _is_same_counter(zone_a: Zone, zone_b: Zone) -> bool:
    """Two dies of one socket may expose the same counter."""
    if not (zone_a.is_package and zone_b.is_package and zone_a.socket == zone_b.socket):
        return False
    for _ in range(20):  # the counter may update between two reads
        before, between, after = (zone.read_uj() or 0 for zone in (zone_a, zone_b, zone_a))
        if before <= between <= after:
            return True
    return False


def _find_readable_zones() -> list[Zone]:
    """Return one zone per name. Every package must be readable, because a partial sum would be too low."""
    zones, root = list_zones(), _get_root()
    readable: dict[str, Zone] = {}
    errors: dict[str, Exception] = {}
    for zone in zones:
        try:
            int((zone.directory / "energy_uj").read_text())
            readable.setdefault(zone.name, zone)
        except (OSError, ValueError) as error:
            errors.setdefault(zone.name, error)
    for zone in zones:
        if zone.is_package and zone.name not in readable:
            if isinstance(errors[zone.name], PermissionError):
                detail = f"only root can read {zone.directory / 'energy_uj'}"
                raise ProbeUnavailableError(ProbeStatus.DENIED, detail, _DENIED_FIX)
            detail = f"{zone.name} cannot be read ({errors[zone.name]})"
            raise ProbeUnavailableError(ProbeStatus.DEAD, detail, "Check `dmesg` for RAPL errors.")
    if any(zone.is_package for zone in zones):
        return list(readable.values())
    if os.path.isdir(root) and any(not os.path.exists(entry) for entry in root.iterdir()):
        raise ProbeUnavailableError(ProbeStatus.MASKED, f"{root} has dangling symlinks, as in a container", _MASKED_FIX)
    fix = "On bare metal, run `sudo modprobe intel_rapl_msr`. Virtual machines and WSL2 have no counters."
    raise ProbeUnavailableError(ProbeStatus.ABSENT, f"{root} has no package zone", fix)
