"""Running synthetic workloads under several probes at once, and comparing the probes with a reference."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from energy import host
from energy.meter import Meter
from energy.wall_log import WallLog


class Workload(NamedTuple):
    """A named function that loads the machine for a given number of seconds."""

    kind: str
    run: Callable[[float], object]


class WorkloadResult(NamedTuple):
    """The mean utilization and power during one workload."""

    kind: str
    start_unix: float
    end_unix: float
    utilization: float
    watts: dict[str, float | None]  # by probe; None if the probe had a gap


class ProbeAccuracy(NamedTuple):
    """One probe's deviation from the reference."""

    probe: str
    measured: bool
    bias_percent: float | None  # of the total energy
    error_percent: float | None  # the mean absolute error over workloads
    overhead_percent_of_core: float | None


@dataclass
class Recording:
    """The results of a series of workloads. It is JSON-compatible, so that a wall log can be added later."""

    steps: list[WorkloadResult]
    measured: dict[str, bool]  # by probe
    overhead_percent_of_core: dict[str, float]
    traces: dict[str, list[tuple[float, float | None]]]  # by probe: Unix seconds and watts

    def add_wall_log(self, log: WallLog) -> None:
        """Add the log's readings as the probe "wall"."""
        for step in self.steps:
            step.watts["wall"] = log.compute_mean_watts(step.start_unix, step.end_unix)
        start_unix, end_unix = self.steps[0].start_unix, self.steps[-1].end_unix
        points = zip(log.unix_seconds[1:], log.watts, strict=True)
        self.measured["wall"] = True
        self.traces["wall"] = [(seconds, watts) for seconds, watts in points if start_unix <= seconds <= end_unix]

    def compare_with(self, reference: str) -> list[ProbeAccuracy]:
        """Return each probe's bias and error against the probe `reference`."""
        rows = []
        for probe, measured in self.measured.items():
            readings = (
                (step.watts[probe], step.watts[reference], step.end_unix - step.start_unix) for step in self.steps
            )
            joules = [
                (actual * seconds, expected * seconds)
                for actual, expected, seconds in readings
                if actual is not None and expected
            ]
            bias = error = None
            if joules:
                bias = 100 * (sum(actual for actual, _ in joules) / sum(expected for _, expected in joules) - 1)
                error = 100 * fmean(abs(actual / expected - 1) for actual, expected in joules)
            rows.append(ProbeAccuracy(probe, measured, bias, error, self.overhead_percent_of_core.get(probe)))
        return rows


IDLE_WORKLOAD = Workload("idle", time.sleep)


def make_busy_workload(kind: str, duty_cycle: float, period_seconds: float = 0.05) -> Workload:
    """Return a workload that keeps every CPU busy for `duty_cycle` of each period."""
    block = bytes(2**18)

    def hash_until(start: float, seconds: float) -> None:
        while (elapsed := time.monotonic() - start) < seconds:
            if elapsed % period_seconds < duty_cycle * period_seconds:
                hashlib.sha512(block)  # releases the GIL
            else:
                time.sleep(min(period_seconds - elapsed % period_seconds, seconds - elapsed))

    def run(seconds: float) -> None:
        arguments = time.monotonic(), seconds
        thread_count = host.count_usable_cpus()
        threads = [threading.Thread(target=hash_until, args=arguments, daemon=True) for _ in range(thread_count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return Workload(kind, run)


def record_workloads(
    probes: Sequence[str],
    workloads: Iterable[Workload],
    seconds_per_workload: float,
    tdp_watts: float | None = None,
    measure_overhead: bool = False,
) -> Recording:
    """Run the workloads in sequence with one meter per probe, and return all readings."""
    overhead_seconds = max(seconds_per_workload, 1.05)  # at least one poll
    overheads = {
        name.partition(":")[0]: _measure_overhead_percent(name, overhead_seconds, tdp_watts)
        for name in probes
        if measure_overhead
    }
    with ExitStack() as stack:
        meters = [stack.enter_context(Meter(name, tdp_watts=tdp_watts, trace=True)) for name in probes]
        starts_unix = [time.time() - meter.seconds for meter in meters]
        steps = [
            _run_workload(workload, seconds_per_workload, meters, f"workload {index}")
            for index, workload in enumerate(workloads)
        ]
    traces = {
        meter.probe.name: [(start_unix + point.seconds, point.watts) for point in meter.trace]
        for meter, start_unix in zip(meters, starts_unix, strict=True)
    }
    return Recording(steps, {meter.probe.name: meter.probe.measured for meter in meters}, overheads, traces)


def _run_workload(workload: Workload, seconds: float, meters: Sequence[Meter], span_name: str) -> WorkloadResult:
    with ExitStack() as stack:
        spans = {meter.probe.name: stack.enter_context(meter.span(span_name)) for meter in meters}
        start_unix, monitor = time.time(), host.UtilizationMonitor()
        workload.run(seconds)
        end_unix, utilization = time.time(), monitor.read()
    watts = {name: None if span.gaps else span.watts for name, span in spans.items()}
    return WorkloadResult(workload.kind, start_unix, end_unix, utilization, watts)


def _measure_overhead_percent(probe: str, seconds: float, tdp_watts: float | None) -> float:
    """Return the CPU usage, in percent of one core, of a process that only sleeps while the probe is polled."""
    with Meter(probe, tdp_watts=tdp_watts):
        start_cpu_seconds = time.process_time()
        time.sleep(seconds)
        return 100 * (time.process_time() - start_cpu_seconds) / seconds
