"""The `fsod energy` commands."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from fsod.cli import options
from fsod.cli.console import print_diagnostic, print_field, print_json, print_line, print_table
from fsod.cli.options import create_app, format_examples
from fsod.errors import InputError

if TYPE_CHECKING:
    from fsod.probing import WallSource

app = create_app("Meter any program, and check, calibrate and compare energy probes.")

WallLog = Annotated[Path | None, Option(metavar="CSV", help="A wall meter's log, as the reference.")]
WallColumn = Annotated[str | None, Option(metavar="NAME", help="The log's power column, if it has several.")]
DayFirst = Annotated[bool | None, Option("--day-first/--month-first", help="How to read a date like 01/02/2027.")]
Reference = Annotated[str | None, Option(metavar="NAME", help="The reference probe. Default: the best counter.")]
ReuseLoads = Annotated[bool, Option("--reuse-loads", help="Use the previous recording, with a log exported since.")]
Seconds = Annotated[float, Option(min=0.5, help="The total duration of the workloads.")]


@app.command("doctor", epilog=format_examples("fsod energy doctor", "fsod energy doctor --check"))
def diagnose_probes(
    check: Annotated[bool, Option("--check", help="Verify the counters under ten seconds of load.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show which probes work on this machine, and how to enable the others."""
    from energy import open_probe
    from energy.diagnostics import diagnose_probe
    from energy.probe import ProbeStatus
    from energy.probes import PROBES

    if check:
        _run_self_test(as_json)
    diagnoses = [diagnose_probe(name) for name in PROBES]
    if as_json:
        print_json([diagnosis._asdict() for diagnosis in diagnoses])
        return
    for name, status, measured, detail, fix in diagnoses:
        verb = f"{'measures' if measured else 'estimates'} " if status is ProbeStatus.WORKS else ""
        print_field(name, f"{status:<9} {verb}{detail}" + (f"\n{'':<20} {fix}" if fix else ""))
    probe = open_probe()
    probe.close()
    print_line(f"\nDefault    {probe.name} ({'measured' if probe.measured else 'estimated'})")


@app.command(
    "run",
    epilog=format_examples("fsod energy run --json cost.json -- python my_script.py"),
    context_settings={"allow_interspersed_args": False},
)
def meter_command(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write the result to this file.")
    ] = None,
    probe: options.ProbeName = None,
    tdp: options.Tdp = None,
) -> None:
    """Meter any program. Signals and the exit status are passed through."""
    from fsod.utils.meters import create_meter
    from fsod.utils.process import run_with_signal_forwarding

    if json_file and (
        json_file.is_dir() or not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK)
    ):
        raise InputError(f"cannot write --json {json_file}; use a file in a writable directory")
    with create_meter(probe, tdp) as meter:
        try:
            exit_status = run_with_signal_forwarding(command)
        except OSError as error:
            print_diagnostic(f"fsod: cannot run {command[0]}: {error.strerror}")
            raise Exit(127 if isinstance(error, FileNotFoundError) else 126) from error
    print_diagnostic(meter)
    if json_file:
        totals = {name: getattr(meter.total, name) for name in ("joules", "wh", "seconds", "cpu_seconds")}
        document = meter.get_provenance() | totals | {"exit_status": exit_status}
        json_file.write_text(json.dumps(document, indent=1) + "\n")
    raise Exit(exit_status)


@app.command(epilog=format_examples("fsod energy calibrate", "fsod energy calibrate --wall-log plug.csv"))
def calibrate(
    reference: Reference = None,
    wall_log: WallLog = None,
    wall_column: WallColumn = None,
    day_first: DayFirst = None,
    reuse_loads: ReuseLoads = False,
    seconds: Seconds = 200,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: the file that the calibrated probe reads.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Fit this machine's power model to RAPL or a wall meter."""
    from fsod import probing

    wall = _get_wall_source(wall_log, wall_column, day_first)
    model, path, errors = probing.calibrate(reference, wall, seconds, reuse_loads, out)
    if as_json:
        print_json({"path": path, "calibration": json.loads(path.read_bytes()), "error_percent_by_workload": errors})
        return
    points = zip(model.utilizations, model.watts, strict=True)
    print_table(["utilization", "watts"], ((f"{utilization:.0%}", f"{watts:.1f}") for utilization, watts in points))
    by_kind = ", ".join(f"{kind} {percent:.1f}%" for kind, percent in errors.items())
    print_field("Reference", model.reference)
    print_field("Error", f"{model.held_out_error_percent:.1f}% on held-out workloads ({by_kind})")
    print_field("Output", f"{path}; copy it to identical machines that have no counters")


@app.command(epilog=format_examples("fsod energy compare --out probes", "fsod energy compare --wall-log plug.csv"))
def compare(
    reference: Reference = None,
    wall_log: WallLog = None,
    wall_column: WallColumn = None,
    day_first: DayFirst = None,
    reuse_loads: ReuseLoads = False,
    seconds: Seconds = 60,
    tdp: options.Tdp = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory. Default: probe-comparison.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run all working probes at once, and compare them with a reference."""
    from fsod import probing

    wall = _get_wall_source(wall_log, wall_column, day_first)
    result = probing.compare(reference, wall, seconds, reuse_loads, tdp, out)
    if as_json:
        print((result.directory / "comparison.json").read_text())
        return
    print_table(
        ["probe", "kind", "bias", "error per workload", "overhead (of a core)"],
        (
            [
                probe,
                "measured" if measured else "estimated",
                *("-" if percent is None else f"{percent:.2f}%" for percent in percents),
            ]
            for probe, measured, *percents in result.rows
        ),
    )
    print_line(f"\n{result.meaning}")
    print_field("Output", result.directory)


def _run_self_test(as_json: bool) -> None:
    import fsod
    from energy.diagnostics import run_self_test

    result = run_self_test()
    if as_json:
        print_json(result._asdict())
    else:
        print_line("\n".join([f"fsod-energy {fsod.__version__}", *result.lines, f"Result: {result.outcome}"]))
    raise Exit(1 if result.outcome == "failed" else 0)


def _get_wall_source(path: Path | None, column: str | None, day_first: bool | None) -> WallSource | None:
    from fsod.probing import WallSource

    return WallSource(path, column, day_first) if path else None
