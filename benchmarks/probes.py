"""Probe accuracy on simulated counters and recorded traces, and probe overhead, against pyRAPL and CodeCarbon."""

import argparse
import importlib
import logging
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import correlation, fmean, linear_regression, median
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.jobs import format_table, read_csv_rows
from energy import open_probe
from energy.calibration import CalibrationError, PowerSample, fit_power_model
from energy.comparison import IDLE_WORKLOAD, make_busy_workload, record_workloads
from energy.probes.codecarbon import OFFLINE_OPTIONS
from energy.probes.power_models import compute_cubic_fraction
from energy.probes.pyrapl import import_pyrapl
from energy.span import JOULES_PER_KWH
from energy.wall_log import read_wall_log
from tools import simulated_rapl
from tools.simulated_rapl import RANGE_UJ, PowercapTree, Zones

CODECARBON_POLL_SECONDS = 15  # its default


class Scenario(NamedTuple):
    """Simulated counters, and the true power of their packages."""

    zones: Zones
    true_watts: float
    seconds: int = 300
    start_uj: int = 10**10
    reset_at_seconds: int | None = None
    socket_count: int = 1


SCENARIOS = {
    "steady": Scenario(simulated_rapl.LAPTOP, 21.35),
    "one wrap": Scenario(simulated_rapl.LAPTOP, 21.35, start_uj=RANGE_UJ - 10**9),
    "many wraps": Scenario({"intel-rapl:0": ("package-0", 190)}, 190, seconds=5400),
    "psys with mmio": Scenario(simulated_rapl.PSYS_AND_MMIO, 21.35),
    "mirrored dies": Scenario(simulated_rapl.MIRRORED_DIES, 68),
    "two sockets": Scenario(simulated_rapl.TWO_SOCKETS, 160, socket_count=2),
    "reset": Scenario(simulated_rapl.LAPTOP, 21.35, reset_at_seconds=100),
}
SWEEP_TDP_WATTS = {"xeon-e3-1240v2": 69, "2x-xeon-e5-2620v3": 170, "epyc-8024p": 90, "threadripper-1950x": 180}
# The models of these CPUs are unknown, so their TDP is CodeCarbon's default.
WORKLOAD_TDP_WATTS = {"tudelft-intel-8thread": 32, "tudelft-amd-16thread": 64}

# Tool -> the statements that import it and start it.
_START_STATEMENTS = {
    "fsod, rapl": ("import energy", "meter = energy.Meter('rapl').__enter__()"),
    "fsod, estimate": ("import energy", "meter = energy.Meter('estimate').__enter__()"),
    "pyRAPL (does not poll)": ("import pyRAPL", "pyRAPL.setup(); pyRAPL.Measurement('x').begin()"),
    "CodeCarbon, cpu_load": ("import codecarbon", f"codecarbon.OfflineEmissionsTracker(**{OFFLINE_OPTIONS!r}).start()"),
}
_OVERHEAD_PROGRAM = """
import os, time, types
start = time.perf_counter()
{0}
imported = time.perf_counter()
if "pyRAPL" in dir():
    api = pyRAPL.device_api
    redirect = lambda path: path.replace("/sys/class/powercap", os.environ["FSOD_POWERCAP_ROOT"])
    api.open = lambda path, mode="r": open(redirect(path), mode)
    api.os = types.SimpleNamespace(path=types.SimpleNamespace(exists=lambda path: os.path.exists(redirect(path))))
{1}
started, cpu_start = time.perf_counter(), time.process_time()
time.sleep({2})
core_fraction = (time.process_time() - cpu_start) / ({2} or 1)
print(1000 * (imported - start), 1000 * (started - imported), 100 * core_fraction, flush=True)
os._exit(0)
"""


@contextmanager
def redirect_pyrapl(tree: PowercapTree, socket_count: int) -> Iterator[Any]:
    """Yield the pyRAPL module, with its hard-coded path redirected to `tree`."""
    pyrapl = import_pyrapl()

    def redirect_path(path: str) -> str:
        return path.replace("/sys/class/powercap", str(tree.root))

    replacements = {
        "open": lambda path, mode: open(redirect_path(path), mode),  # noqa: SIM115
        "os": mock.Mock(**{"path.exists": lambda path: os.path.exists(redirect_path(path))}),
        "get_socket_ids": lambda: list(range(socket_count)),
    }
    with mock.patch.dict(vars(importlib.import_module("pyRAPL.device_api")), replacements):
        yield pyrapl


def simulate_scenario(scenario: Scenario) -> list[str]:
    """Return the errors of the `rapl` and `pyrapl` probes, of pyRAPL, and of CodeCarbon's RAPL reader."""
    from codecarbon.core.cpu import IntelRAPL
    from codecarbon.core.units import Time

    logging.getLogger("codecarbon").setLevel(logging.ERROR)

    def format_error(joules: float) -> str:
        return f"{100 * (joules / (scenario.true_watts * scenario.seconds) - 1):+z.3f}%"

    with ExitStack() as stack:
        tree = PowercapTree(Path(stack.enter_context(tempfile.TemporaryDirectory())), scenario.zones, scenario.start_uj)
        stack.enter_context(mock.patch.dict(os.environ, FSOD_POWERCAP_ROOT=str(tree.root)))
        meters = [tree.create_meter(partial(open_probe, name)) for name in ("rapl", "pyrapl")]
        for meter in meters:
            stack.enter_context(meter)
        pyrapl = stack.enter_context(redirect_pyrapl(tree, scenario.socket_count))
        try:
            pyrapl.setup()
            measurement = pyrapl.Measurement("benchmark")
            measurement.begin()
        except pyrapl.PyRAPLException:
            measurement = None
        codecarbon, codecarbon_kwh = IntelRAPL(rapl_dir=str(tree.root)), 0.0
        codecarbon.start()
        for second in range(1, scenario.seconds + 1):
            if second == scenario.reset_at_seconds:
                tree.reset_counters()
            tree.advance_clock(1)
            for meter in meters:
                meter.poll()
            if second % CODECARBON_POLL_SECONDS == 0:
                details = codecarbon.get_cpu_details(Time(CODECARBON_POLL_SECONDS))
                codecarbon_kwh += sum(kwh for key, kwh in details.items() if key.startswith("Processor Energy Delta"))
        if measurement:
            measurement.end()
    errors = [
        format_error(meter.joules) + "".join(f", {gap.seconds:.0f} s gap reported" for gap in meter.total.gaps)
        for meter in meters
    ]
    package_uj = measurement and measurement.result.pkg
    pyrapl_error = format_error(sum(package_uj) / 1e6) if package_uj else "no result" if measurement else "setup fails"
    return [*errors, pyrapl_error, format_error(codecarbon_kwh * JOULES_PER_KWH)]


def read_sweep(path: Path) -> list[PowerSample]:
    """Return the steps of one of CodeCarbon's load sweeps."""
    return [
        PowerSample(float(row["cpu_load"]) / 100, float(row["rapl_energy"]) * JOULES_PER_KWH / float(row["duration"]))
        for row in read_csv_rows(path)
    ]


def read_workload_trace(path: Path) -> PowerSample:
    """Return the mean utilization and power of one EnergiBridge trace."""
    rows = read_csv_rows(path)[1:]  # the first interval is 1 ms long, and its utilization is wrong
    counter = next(name for name in ("PACKAGE_ENERGY (J)", "CPU_ENERGY (J)") if name in rows[0])
    seconds = (int(rows[-1]["Time"]) - int(rows[0]["Time"])) / 1000
    busy_percent = fmean(
        float(value) for row in rows[1:] for name, value in row.items() if name.startswith("CPU_USAGE")
    )
    return PowerSample(busy_percent / 100, (float(rows[-1][counter]) - float(rows[0][counter])) / seconds)


def compute_model_errors(traces: Path) -> dict[str, list[float]]:
    """Return machine -> percent error of TDP / 2, the cubic, and a calibration on the same and on other workloads."""
    errors = {}
    for machine, tdp_watts in (SWEEP_TDP_WATTS | WORKLOAD_TDP_WATTS).items():
        if machine in SWEEP_TDP_WATTS:
            workloads = list(map(read_sweep, sorted((traces / "codecarbon-load-sweeps").glob(f"{machine}_*.csv"))))
            same_folds = [
                (steps[:index] + steps[index + 1 :], [steps[index]])
                for steps in workloads
                for index in range(1, len(steps) - 1)
            ]
        else:
            by_name = defaultdict(list)
            for path in sorted((traces / machine).rglob("*.csv")):
                by_name[path.stem.removeprefix("energy_").split("_")[0]].append(read_workload_trace(path))
            workloads = list(by_name.values())
            same_folds = [(samples[half::2], samples[1 - half :: 2]) for samples in workloads for half in (0, 1)]
        cross_folds = [
            ([sample for samples in workloads if samples is not held_out for sample in samples], held_out)
            for held_out in workloads
        ]
        samples = [sample for _, held_out in same_folds for sample in held_out]
        errors[machine] = [
            100 * fmean(abs(tdp_watts / 2 / watts - 1) for _, watts in samples),
            100
            * fmean(abs(tdp_watts * compute_cubic_fraction(utilization) / watts - 1) for utilization, watts in samples),
            *(
                fmean(fit_power_model(fitted, tdp_watts).compute_error_percent(held_out) for fitted, held_out in folds)
                for folds in (same_folds, cross_folds)
            ),
        ]
    return errors


def fit_invalid_sweeps(traces: Path) -> Iterator[str]:
    """Yield whether calibration rejects each sweep that is known to be corrupt."""
    for path in sorted((traces / "codecarbon-load-sweeps/known-bad").glob("*.csv")):
        try:
            fit_power_model(read_sweep(path), SWEEP_TDP_WATTS["xeon-e3-1240v2"])
            yield f"{path.name}: ACCEPTED"
        except CalibrationError as error:
            yield f"{path.name}: rejected: {error}"


def regress_wall_on_rapl(traces: Path) -> str:
    """Return the linear relation between a server's wall power and its RAPL power."""
    directory = traces / "jay2023-rapl-vs-wall"
    wall_log, by_second = read_wall_log(directory / "wall_and_bmc.csv", "wattmetre_power_watt"), defaultdict(list)
    for row in read_csv_rows(directory / "perf_rapl.csv"):
        by_second[int(datetime.fromisoformat(row["timestamp"]).timestamp())].append(float(row["value"]))
    # Each instant has four rows: the package and DRAM of two sockets. The wall meter lags by about a second.
    pairs = [
        (4 * fmean(watts), wall_log.compute_mean_watts(second + 0.5, second + 1.5))
        for second, watts in by_second.items()
        if len(watts) >= 36
    ]
    rapl_watts, wall_watts = zip(*pairs, strict=True)
    slope, offset_watts = linear_regression(rapl_watts, wall_watts)
    return (
        f"Over {len(pairs)} seconds, wall = {slope:.2f} x (package + dram) + {offset_watts:.0f} W, with r = "
        f"{correlation(rapl_watts, wall_watts):.2f}. RAPL covers {sum(rapl_watts) / sum(wall_watts):.0%} of the energy."
    )


def measure_overhead(seconds: float) -> list[list[str]]:
    """Return each tool's import and start time in ms, and its CPU use while it runs."""
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        (tree := PowercapTree(Path(directory), simulated_rapl.PSYS_AND_MMIO)).run_in_real_time(),
    ):
        environment = os.environ | {"FSOD_POWERCAP_ROOT": str(tree.root)}
        for tool, statements in _START_STATEMENTS.items():
            commands = (
                [sys.executable, "-c", _OVERHEAD_PROGRAM.format(*statements, duration)] for duration in (0, 0, seconds)
            )
            runs = [
                list(map(float, subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL).split()))
                for command in commands
            ]
            rows.append(
                [tool, *(f"{median(run[column] for run in runs):.0f}" for column in (0, 1)), f"{runs[-1][2]:.3f}%"]
            )
    return rows


def compare_with_tracker(seconds: float) -> list[list[str]]:
    """Return the power of the `estimate` probe and of CodeCarbon's tracker under three workloads."""
    rows = []
    for workload in (IDLE_WORKLOAD, make_busy_workload("half", 0.5), make_busy_workload("full", 1)):
        watts: dict[str, Any] = (
            record_workloads(["estimate", "codecarbon"], [workload], seconds, tdp_watts=45).steps[0].watts
        )
        estimate, tracker = watts["estimate"], watts["codecarbon"]
        rows.append([workload.kind, f"{estimate:.2f}", f"{tracker:.2f}", f"{100 * (estimate / tracker - 1):+.2f}%"])
    return rows


def main(traces: Path, seconds: float) -> None:
    """Print all tables."""
    header = ["Counters", "fsod, rapl", "fsod, pyrapl", "pyRAPL", "CodeCarbon"]
    print(format_table(header, [[name, *simulate_scenario(scenario)] for name, scenario in SCENARIOS.items()]))
    errors = compute_model_errors(traces)
    errors["mean"] = [fmean(column) for column in zip(*errors.values(), strict=True)]
    header = ["Machine", "Constant", "CodeCarbon's cubic", "Calibrated, same workload", "Calibrated, other workloads"]
    print(format_table(header, [[machine, *(f"{error:.1f}%" for error in row)] for machine, row in errors.items()]))
    print(*fit_invalid_sweeps(traces), regress_wall_on_rapl(traces), "", sep="\n")
    print(format_table(["Tool", "Import, ms", "Start, ms", "CPU use, of a core"], measure_overhead(seconds)))
    print(format_table(["Workload", "estimate, W", "CodeCarbon, W", "Difference"], compare_with_tracker(seconds / 2)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--seconds", type=float, default=16, help="the duration of each overhead measurement")
    main(**vars(parser.parse_args()))
