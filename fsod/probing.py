"""Calibrating and comparing energy probes. This is outside `energy` because one of the workloads is training."""

import json
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path

from energy import calibration, comparison, diagnostics, powercap
from energy.calibration import Calibration, CalibrationError, PowerSample
from energy.comparison import IDLE_WORKLOAD, ProbeAccuracy, Recording, Workload, WorkloadResult, make_busy_workload
from energy.host import count_usable_cores
from energy.probes import RAPL_PROBES
from energy.wall_log import WallLogError, read_wall_log
from fsod.config.validation import PositiveFloat, parse_option
from fsod.errors import InputError, RunError
from fsod.utils.atomic import find_free_path, write_atomically
from fsod.utils.meters import create_meter

_SYSTEM_PROBES = ("wall", "battery", "hwmon")
_FITTED_DUTY_CYCLES, _HELD_OUT_DUTY_CYCLES = (0.5, 0.1, 1.0, 0.3, 0.85, 0.2, 0.7), (0.4, 0.15, 0.9, 0.6)

logger = logging.getLogger("fsod")


class WallSource(NamedTuple):
    """The arguments of `read_wall_log`."""

    path: Path
    column: str | None = None
    day_first: bool | None = None


class CalibrationResult(NamedTuple):
    """A stored power model, and its held-out error for each kind of workload."""

    model: Calibration
    path: Path
    error_percent_by_load: dict[str, float]


class ComparisonResult(NamedTuple):
    """Each probe's accuracy, a sentence on how to interpret it, and the output directory."""

    rows: list[ProbeAccuracy]
    meaning: str
    directory: Path


def calibrate(
    reference: str | None = None,
    wall: WallSource | None = None,
    seconds: float = 200,
    reuse_loads: bool = False,
    out: Path | None = None,
) -> CalibrationResult:
    """Fit this machine's power model to a hardware probe or a wall log, store it, and return it."""
    working_probes = (name for name in RAPL_PROBES if diagnostics.diagnose_probe(name).measured)
    reference = "wall" if wall else reference or next(working_probes, "rapl")
    if not wall:
        try:
            is_measured = _is_measured(reference)
        except InputError as error:
            raise InputError(f"calibration needs a hardware --reference or a --wall-log, but {error}") from error
        if not is_measured:
            raise InputError(f"--reference {reference} is an estimate; use a hardware probe or --wall-log")
    if out and out.exists():
        raise InputError(f"{out} already exists and is never overwritten; use another output path")

    recording, fitted_count = None, 3 + len(_FITTED_DUTY_CYCLES)
    if not reuse_loads:
        core_count = count_usable_cores()
        training = [_make_training_workload(threads) for threads in (core_count, max(core_count // 2, 1))]
        workloads = [IDLE_WORKLOAD, *training, *(make_busy_workload("steps", duty) for duty in _FITTED_DUTY_CYCLES)]
        workloads += [training[0], *(make_busy_workload("steps", duty) for duty in _HELD_OUT_DUTY_CYCLES), training[1]]
        logger.info("Running %d workloads for %.0f s. Keep the machine otherwise idle.", len(workloads), seconds)
        recording = comparison.record_workloads([] if wall else [reference], workloads, seconds / len(workloads))
    steps, probe = _complete_recording("calibrate", recording, wall).steps, reference.partition(":")[0]
    samples = [PowerSample(step.utilization, step.watts.get(probe) or 0) for step in steps]
    limit_files = [f"constraint_{index}_{name}_uw" for index in (0, 1) for name in ("max_power", "power_limit")]
    limits = [powercap.read_rated_watts(name) or 0 for name in limit_files]
    description = f"{probe} ({'the entire system' if probe in _SYSTEM_PROBES else 'the CPU package'})"
    try:
        limit_watts = max(limits) if probe in RAPL_PROBES else None
        model = calibration.calibrate(samples[:fitted_count], samples[fitted_count:], description, limit_watts)
    except CalibrationError as error:
        raise RunError(f"calibration failed: {error}") from error
    with write_atomically(path := out or calibration.get_default_path(), overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps(model.to_dict(), indent=2) + "\n")

    held_out: dict[str, list[PowerSample]] = {}
    for step, sample in zip(steps[fitted_count:], samples[fitted_count:], strict=True):
        held_out.setdefault(step.kind, []).append(sample)
    errors_percent = {kind: model.compute_error_percent(group) for kind, group in held_out.items()}
    return CalibrationResult(model, path, errors_percent)


def compare(
    reference: str | None = None,
    wall: WallSource | None = None,
    seconds: float = 60,
    reuse_loads: bool = False,
    tdp_watts: float | None = None,
    out: Path | None = None,
) -> ComparisonResult:
    """Run all working probes on the same workloads, write `comparison.json` and `power.png`, and return the errors."""
    tdp_watts = parse_option("tdp", tdp_watts, PositiveFloat | None)
    if reference and not (wall and reference == "wall") and not reuse_loads:
        _is_measured(reference)  # raises if the probe is unknown or unavailable
    directory = out or find_free_path(Path("probe-comparison"))
    with write_atomically(directory, is_directory=True) as staging_directory:
        recording = None
        if not reuse_loads:
            probes = {name: name for name in diagnostics.list_working_probes(tdp_watts)}
            probes |= {reference.partition(":")[0]: reference} if reference and reference != "wall" else {}
            workloads = [IDLE_WORKLOAD, *(make_busy_workload("stepped", duty) for duty in (0.25, 0.5, 0.75, 1.0))]
            workloads.append(make_busy_workload("bursty", 0.3, period_seconds=3))
            workloads.append(_make_training_workload(count_usable_cores()))
            logger.info("Running %s for %.0f s. Keep the machine otherwise idle.", ", ".join(probes), seconds)
            recording = comparison.record_workloads(
                list(probes.values()), workloads, seconds / len(workloads), tdp_watts, measure_overhead=True
            )
        recording = _complete_recording("compare", recording, wall)
        by_accuracy = ("wall", *RAPL_PROBES, *_SYSTEM_PROBES, "curve", "estimate")
        default = next(name for name in by_accuracy if name in recording.measured)
        reference = (reference or default).partition(":")[0]
        if reference not in recording.measured:
            raise InputError(f"--reference {reference} was not recorded; expected {', '.join(recording.measured)}")

        rows, meaning = recording.compare_with(reference), _describe_reference(reference, recording.measured[reference])
        document = {
            "reference": reference,
            "agreement_only": not recording.measured[reference],
            "meaning": meaning,
            "probes": [row._asdict() for row in rows],
            "loads": [
                dict(zip(("kind", "start_unix", "end_unix", "utilisation", "watts"), step, strict=True))
                for step in recording.steps
            ],
            "traces": recording.traces,
        }
        (staging_directory / "comparison.json").write_text(json.dumps(document, indent=1))
        _plot_traces(recording, staging_directory / "power.png")
    return ComparisonResult(rows, meaning, directory)


def _is_measured(probe: str) -> bool:
    with create_meter(probe) as meter:
        return meter.probe.measured


def _describe_reference(reference: str, is_measured: bool) -> str:
    if not is_measured:
        return f"The reference, {reference}, is an estimate, so this shows agreement only, not accuracy."
    if reference in _SYSTEM_PROBES:
        return f"The reference, {reference}, covers the entire system, so CPU probes read lower."
    return f"The reference is {reference}. Other RAPL probes read the same counter, so they test only its software."


def _complete_recording(command: str, recording: Recording | None, wall: WallSource | None) -> Recording:
    """Store a new recording or load the stored one, and add the wall log. Many meters export theirs only afterwards."""
    path = user_state_path("fsod-energy") / f"{command}-loads.json"
    if recording:
        with write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(recording)))
    elif path.exists():
        recording = Recording(**json.loads(path.read_text()))
        recording.steps = [WorkloadResult(*step) for step in recording.steps]
    else:
        raise InputError(f"--reuse-loads found no recording; run `fsod energy {command}` without it first")
    try:
        if wall:
            recording.add_wall_log(read_wall_log(*wall))
    except WallLogError as error:
        raise InputError(f"{error}. The recording is stored: correct the log, and add --reuse-loads.") from error
    return recording


def _make_training_workload(threads: int) -> Workload:
    """Return forward and backward passes of a random detector on noise."""
    import numpy as np
    import torch

    from fsod.utils.device import DeviceConfig
    from yolov8_lite import Detector, Targets, compute_loss

    config = DeviceConfig.from_options(threads=threads)
    detector = Detector(["object"]).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = config.to_input_tensor(np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8))
    targets = Targets(torch.arange(2), torch.zeros(2).long(), torch.tensor([[40.0, 40, 200, 160]] * 2))

    def run(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with config.use_threads():
            while time.monotonic() < deadline:
                with torch.autocast("cpu", enabled=config.dtype == torch.bfloat16):
                    outputs = detector(images)
                compute_loss(outputs, targets).sum_weighted().backward()
                detector.zero_grad()

    return Workload("training", run)


def _plot_traces(recording: Recording, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    axes, start_unix = figure.subplots(), recording.steps[0].start_unix
    for probe, trace in recording.traces.items():
        is_measured = recording.measured[probe]
        edges = [0, *(seconds - start_unix for seconds, _ in trace)]
        values = [float("nan") if watts is None else watts for _, watts in trace]
        label = f"{probe} ({'measured' if is_measured else 'estimated'})"
        axes.stairs(values, edges, baseline=None, ls="-" if is_measured else "--", lw=1.5, label=label)
    for step in recording.steps:
        axes.axvline(step.start_unix - start_unix, color="0.85", zorder=0)
        axes.text(step.start_unix - start_unix, 1.01, step.kind, transform=axes.get_xaxis_transform(), size=9)
    axes.set(xlabel="time (s)", ylabel="power (W)", xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=120)
