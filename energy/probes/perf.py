"""The `perf` probe."""

import ctypes
import errno
import os
import platform
import struct
from collections import defaultdict
from pathlib import Path

from energy import host
from energy.powercap import read_sysfs_text
from energy.probe import (
    MAX_PLAUSIBLE_WATTS,
    CounterValidator,
    EnergyReading,
    Probe,
    ProbeStatus,
    ProbeUnavailableError,
    wait_for_increment,
)

PMU_DIRECTORY = Path("/sys/bus/event_source/devices/power")
CPU_DIRECTORY = Path("/sys/devices/system/cpu")

_DOMAINS = {"pkg": "package", "cores": "core", "gpu": "uncore", "ram": "dram", "psys": "psys"}
_SYS_PERF_EVENT_OPEN = 298  # on x86-64, the only architecture with this PMU
_PERF_FLAG_FD_CLOEXEC = 8


class PerfProbe(Probe):
    """Reads the RAPL counters through the kernel's `power` events, which do not wrap."""

    name = "perf"
    measured = True
    covers = "the CPU package, for all processes"

    def __init__(self) -> None:
        if platform.machine() != "x86_64" or not (PMU_DIRECTORY / "events/energy-pkg").exists():
            detail = f"{PMU_DIRECTORY} has no energy-pkg event"
            raise ProbeUnavailableError(ProbeStatus.ABSENT, detail, "On bare metal, run `sudo modprobe rapl`.")
        cpus = _select_one_cpu_per_counter()
        self.assumptions = {"cpus": cpus}
        self._events: list[tuple[str, int, float]] = []  # domain, file descriptor and joules per count
        self._validator = CounterValidator(MAX_PLAUSIBLE_WATTS * len(cpus))
        try:
            for event, domain in _DOMAINS.items():
                event_path = PMU_DIRECTORY / "events" / f"energy-{event}"
                self._open_domain(event_path, domain, cpus[:1] if domain == "psys" else cpus)
            wait_for_increment(lambda: self._read_total_joules()["package"], "the energy-pkg event")
        except ProbeUnavailableError:
            self.close()
            raise
        self._total_joules = self._read_total_joules()

    def poll(self, seconds: float) -> EnergyReading:
        previous, self._total_joules = self._total_joules, self._read_total_joules()
        joules = {domain: total - previous[domain] for domain, total in self._total_joules.items()}
        if error := self._validator.find_error(joules["package"], seconds):
            return EnergyReading(gap_reason=f"energy-pkg {error}")
        return EnergyReading(joules["package"], joules)

    def close(self) -> None:
        while self._events:
            os.close(self._events.pop()[1])

    def _open_domain(self, event_path: Path, domain: str, cpus: list[int]) -> None:
        try:
            pmu_type = int((PMU_DIRECTORY / "type").read_text())
            config = int(event_path.read_text().partition("=")[2], 0)
            joules_per_count = float(event_path.with_suffix(".scale").read_text())
            for cpu in cpus:
                self._events.append((domain, open_event(pmu_type, config, cpu), joules_per_count))
        except OSError as error:
            if domain == "package":  # the other domains are optional
                status = ProbeStatus.DENIED if error.errno in (errno.EACCES, errno.EPERM) else ProbeStatus.ABSENT
                fix = "Run `sudo sysctl kernel.perf_event_paranoid=0`, or give the container `--cap-add PERFMON`."
                raise ProbeUnavailableError(status, f"perf_event_open: {error.strerror}", fix) from error

    def _read_total_joules(self) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for domain, descriptor, joules_per_count in self._events:
            totals[domain] += read_event(descriptor) * joules_per_count
        return totals


def open_event(pmu_type: int, config: int, cpu: int) -> int:
    """Return a file descriptor that counts one event on one CPU, for all processes."""
    attributes = ctypes.create_string_buffer(struct.pack("IIQ", pmu_type, 64, config), 64)  # perf_event_attr, v0
    arguments = map(ctypes.c_long, (-1, cpu, -1, _PERF_FLAG_FD_CLOEXEC))
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(_SYS_PERF_EVENT_OPEN), attributes, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def read_event(descriptor: int) -> int:
    """Return the event's raw count."""
    return struct.unpack("Q", os.read(descriptor, 8))[0]


def _select_one_cpu_per_counter() -> list[int]:
    """Some kernels list one CPU per die. Intel has a counter per die, but AMD's dies all read the package counter."""
    ranges = [text.split("-") for text in (PMU_DIRECTORY / "cpumask").read_text().split(",")]
    cpus = [cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)]
    if "Intel" in host.get_cpu_model():
        return cpus
    cpu_by_package: dict[str, int] = {}
    for cpu in cpus:
        cpu_by_package.setdefault(read_sysfs_text(CPU_DIRECTORY / f"cpu{cpu}/topology/physical_package_id"), cpu)
    if "" in cpu_by_package and len(cpus) > 1:
        detail = f"the packages of CPUs {cpus} are unknown, so one could be counted twice"
        raise ProbeUnavailableError(ProbeStatus.MISMATCH, detail, "Use the rapl probe.")
    return list(cpu_by_package.values())
