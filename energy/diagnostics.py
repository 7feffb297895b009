"""Probe availability, and a self-test of this machine's hardware probes."""

import platform
from collections.abc import Iterator
from typing import Literal, NamedTuple

from energy import host, powercap
from energy.comparison import IDLE_WORKLOAD, WorkloadResult, make_busy_workload, record_workloads
from energy.probe import ProbeStatus, ProbeUnavailableError
from energy.probes import PROBES, open_probe

_PACKAGE_COUNTERS = ("rapl", "perf", "pyrapl", "codecarbon")
_MIN_BUSY_TO_IDLE_RATIO = 1.1
_MAX_RELATIVE_DIFFERENCE = 0.03
_MAX_TDP_MULTIPLE = 5  # a laptop's turbo limit can be four times its TDP
_MAX_IDLE_UTILIZATION = 0.25


class Diagnosis(NamedTuple):
    """A probe's status. `detail` is what it covers if it works, and otherwise the cause."""

    probe: str
    status: ProbeStatus
    measured: bool
    detail: str
    fix: str = ""


class SelfTestResult(NamedTuple):
    """The outcome of the self-test, and its log."""

    outcome: Literal["passed", "failed", "not checked"]
    lines: list[str]


def diagnose_probe(name: str, tdp_watts: float | None = None) -> Diagnosis:
    """Open and close a probe, and return its status."""
    try:
        probe = open_probe(name, tdp_watts)
    except ProbeUnavailableError as error:
        return Diagnosis(name, error.status, False, error.detail, error.fix)
    probe.close()
    return Diagnosis(name, ProbeStatus.WORKS, probe.measured, probe.covers)


def list_working_probes(tdp_watts: float | None = None) -> list[str]:
    """Return the names of the probes that can be opened on this machine."""
    return [name for name in PROBES if diagnose_probe(name, tdp_watts).status is ProbeStatus.WORKS]


def run_self_test(seconds_per_workload: float = 3) -> SelfTestResult:
    """Check that the hardware probes follow an idle, half and full load, and agree with each other."""
    diagnoses = [diagnose_probe(name) for name in PROBES]
    topology = f"{host.count_physical_cores()} cores, {host.count_logical_cpus()} threads"
    lines = [f"{host.get_cpu_model()}, {topology}; {platform.platform()}"]
    lines += [f"{entry.probe}: {entry.status}" + (f" ({entry.detail})" if entry.fix else "") for entry in diagnoses]
    if not any(entry.measured for entry in diagnoses):
        return SelfTestResult("not checked", [*lines, "No hardware counter or sensor is readable."])

    probes = [entry.probe for entry in diagnoses if entry.status is ProbeStatus.WORKS]
    workloads = [IDLE_WORKLOAD, make_busy_workload("half", 0.5), make_busy_workload("full", 1)]
    recording = record_workloads(probes, workloads, seconds_per_workload)
    for name, measured in recording.measured.items():
        readings = ", ".join(f"{step.kind} {_format_watts(step.watts[name])}" for step in recording.steps)
        lines.append(f"{name} ({'measured' if measured else 'estimated'}): {readings}")
    if (utilization := recording.steps[0].utilization) > _MAX_IDLE_UTILIZATION:
        return SelfTestResult("not checked", [*lines, f"Other programs used {utilization:.0%} of the CPU; stop them."])
    errors = list(_find_errors([name for name, measured in recording.measured.items() if measured], recording.steps))
    return SelfTestResult("failed" if errors else "passed", lines + errors)


def _find_errors(probes: list[str], steps: list[WorkloadResult]) -> Iterator[str]:
    idle, *_, full = steps
    counters, rated_watts = [name for name in probes if name in _PACKAGE_COUNTERS], powercap.read_rated_watts()
    package_watts = full.watts[counters[0]] if counters else None
    for name in probes:
        if not all(step.watts[name] for step in steps):
            yield f"{name} has missing readings"
            continue
        idle_watts, busy_watts = idle.watts[name] or 0, full.watts[name] or 0
        if name != "battery" and busy_watts < _MIN_BUSY_TO_IDLE_RATIO * idle_watts:  # a battery gauge lags by minutes
            yield f"{name} does not rise with load"
        if name in counters and rated_watts and busy_watts > _MAX_TDP_MULTIPLE * rated_watts:
            yield f"{name} reads {busy_watts:.0f} W on a CPU rated for {rated_watts:.0f} W"
        difference = abs(busy_watts / package_watts - 1) if package_watts else 0
        if name in counters and difference > _MAX_RELATIVE_DIFFERENCE:
            yield f"{name} and {counters[0]} read the same counter, but differ by {difference:.0%}"
        if package_watts and name == "hwmon" and busy_watts < package_watts:
            yield f"{name} reads less for the entire system than {counters[0]} reads for the CPU"


def _format_watts(watts: float | None) -> str:
    return "missing" if watts is None else f"{watts:.1f} W"
