"""The `study` and `report` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import fsod
from fsod.cli import options
from fsod.cli.console import print_diagnostic, print_field, print_json
from fsod.cli.options import create_app, format_examples, get_api_arguments, parse_int, parse_list
from fsod.enums import Precision

app = create_app()


@app.command(epilog=format_examples("fsod study my-dataset --shots 1,5,10 --select last --out my-study"))
def study(
    context: Context,
    data: Annotated[list[Path], Argument(metavar="DATA...", help="One or more datasets.")],
    out: Annotated[Path, Option(metavar="DIR", help="The study directory. Repeat the command to resume.")],
    shots: Annotated[str, Option(metavar="K,K", help="The values of K.")] = "1,2,3,5,10,30",
    strategies: Annotated[str, Option(metavar="LIST", help="Any of det, head and full.")] = "det,head,full",
    select: Annotated[str, Option(metavar="LIST", help="Any of last and best.")] = "last,best",
    recipes: Annotated[str, Option(metavar="LIST", help="Any of lean and paper.")] = "lean",
    tasks: Annotated[int, Option(help="The number of support sets per setting.")] = 3,
    seed: Annotated[int, Option(help="The first task's seed, which also shuffles the trials.")] = 0,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate and show the plan, but run nothing.")] = False,
    classes: options.Classes = None,
    unlabelled: options.Unlabelled = None,
    weights: options.Weights = None,
    epochs: options.Epochs = None,
    imgsz: options.ImageSize = None,
    batch: options.Batch = None,
    lr: options.LearningRate = None,
    flips: options.Flips = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    precision: options.Precision = Precision.AUTO,
    budget_wh: options.BudgetWh = None,
    budget_seconds: options.BudgetSeconds = None,
    probe: options.ProbeName = None,
    tdp: options.Tdp = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a grid of datasets, shots, strategies and selections."""
    lists = {name: parse_list(context.params[name]) for name in ("strategies", "select", "recipes", "classes")}
    shot_counts = [parse_int("--shots", text) for text in parse_list(shots) or []]
    result = fsod.study(**get_api_arguments(context, shots=shot_counts, **lists))
    if as_json:
        print_json(vars(result))
    if dry_run:
        return
    for name, message in sorted(result.failures.items()):
        print_diagnostic(f"Failed     {name}: {message}")
    if not as_json:
        print_field("Result", f"{len(result.finished)} finished, {len(result.failures)} failed")
        print_field("Output", f"{out}; see the results with `fsod report {out}`")
    raise Exit(1 if result.failures else 0)


@app.command(epilog=format_examples("fsod report runs/frames", "fsod report runs/first runs/second --data new-labels"))
def report(
    directories: Annotated[
        list[Path], Argument(metavar="RUN... | STUDY", help="Runs, or one study, which may be unfinished.")
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="A new directory. Default: report/ in the run or study, or comparison/ in the last run."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option("--data", metavar="DATA", help="New labelled images to evaluate on, or the runs' moved dataset."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write an offline HTML report of a run, several runs or a study."""
    path = fsod.report(directories, out, data=data)
    if as_json:
        print_json({"path": path})
    else:
        print_field("Output", path)
