"""The `demo`, `inspect`, `train` and `audit` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

import fsod
from fsod.cli import options
from fsod.cli.console import print_field, print_json, print_line, print_run, print_table
from fsod.cli.options import create_app, format_examples, get_api_arguments, parse_int, parse_list
from fsod.enums import Precision, RecipeName, Selection, Strategy
from fsod.errors import MAX_ERRORS_SHOWN, raise_if_errors

if TYPE_CHECKING:
    from fsod.audits.results import Audit
    from fsod.commands.inspect import Inspection

app = create_app()


@app.command(epilog=format_examples("fsod demo --out my-demo"))
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory. Default: fsod-demo.")] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="Pretrained weights, which replace stage 1.")] = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Train on synthetic shapes, without network access."""
    run, image_path = fsod.demo(out, weights)
    if as_json:
        print_json(run.model_dump(mode="json") | {"preview": image_path})
    else:
        print_run(run, verbose)
        print_field("Preview", image_path)


@app.command(epilog=format_examples("fsod inspect my-dataset", "fsod inspect my-dataset --shots 5 --sheet support.jpg"))
def inspect(
    context: Context,
    data: options.MergedData,
    check_images: Annotated[bool | None, Option(help="Decode every image. Default: only up to 5,000 images.")] = None,
    sheet: Annotated[Path | None, Option(metavar="FILE", help="Write a contact sheet with boxes.")] = None,
    shots: Annotated[int | None, Option(metavar="K", help="Show this task's support set on the sheet.")] = None,
    seed: options.Seed = 0,
    classes: options.Classes = None,
    unlabelled: options.Unlabelled = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Show a dataset's statistics and errors."""
    result = fsod.inspect(**get_api_arguments(context, classes=parse_list(classes)))
    if as_json:
        print_json(result.model_dump())
    else:
        _print_inspection(result, verbose)
        if sheet:
            print_field("Output", sheet)
    raise_if_errors(result.problems)


@app.command(epilog=format_examples("fsod train my-dataset", "fsod train my-dataset --shots 5 --budget-wh 0.05"))
def train(
    context: Context,
    data: options.MergedData,
    shots: Annotated[
        str | None, Option(metavar="K|all", help="Images per class. Default: all labelled images.")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="N", help="Cross-validation folds. Default: 3 for a small dataset with no splits.")
    ] = None,
    strategy: Annotated[
        Strategy | None, Option(help="The trained modules. Default: full for lean, head for paper.")
    ] = None,
    select: Annotated[Selection, Option(help="Keep the final or the best validated checkpoint.")] = Selection.LAST,
    recipe: Annotated[RecipeName, Option(help="The hyperparameter preset.")] = RecipeName.LEAN,
    seed: options.Seed = 0,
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
    grams_co2_per_kwh: Annotated[float, Option(help="The carbon intensity of electricity, for emissions.csv.")] = 475,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new run directory. Default: under runs/.")] = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune a model, and record its accuracy and energy."""
    shot_count = shots if shots is None or shots == "all" else parse_int("--shots", shots)
    run = fsod.train(**get_api_arguments(context, shots=shot_count, classes=parse_list(classes)))
    if as_json:
        print_json(run.model_dump(mode="json"))
    else:
        print_run(run, verbose)


@app.command(epilog=format_examples("fsod audit runs/my-dataset", "fsod audit old-run --data moved-dataset --rerun"))
def audit(
    run: Annotated[Path, Argument(metavar="RUN", help="A run or study directory.")],
    data: Annotated[
        list[Path] | None, Option(help="The dataset, if it has moved; for a study, its parent directory.")
    ] = None,
    weights: Annotated[Path | None, Option(help="The base weights, if they have moved.")] = None,
    rerun: Annotated[bool, Option("--rerun", help="Also train again, and compare the weights.")] = False,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Verify a run's record against its model, data and predictions."""
    result = fsod.audit(run, data=data, weights=weights, rerun=rerun)
    if as_json:
        print_json(result.model_dump())
    else:
        _print_audit(result, verbose)
    raise Exit(0 if result.passed else 1)


def _print_audit(result: Audit, verbose: bool) -> None:
    from fsod.audits.results import CheckStatus

    labels = {CheckStatus.PASSED: "passed", CheckStatus.SKIPPED: "skipped", CheckStatus.FAILED: "FAILED"}
    for section in (*result.runs, result):
        hidden = [CheckStatus.PASSED, *[CheckStatus.SKIPPED] * (section is not result)]  # a study's table counts them
        checks = [check for check in section.checks if verbose or check.name == "rerun" or check.status not in hidden]
        if checks and result.runs:
            print_line(section.folder)
        for check in checks:
            print_field(labels[check.status], f"{check.name}: {check.detail}")
    if result.runs:
        rows = ([Path(run.folder).name, *map(run.count_checks, labels)] for run in result.runs)
        print_table(["run", *map(str.lower, labels.values())], rows)
    counts = {label.lower(): result.count_checks(status) for status, label in labels.items()}
    print_line(", ".join(f"{count} {label}" for label, count in counts.items() if count))


def _print_inspection(result: Inspection, verbose: bool) -> None:
    print_table(
        ["class", *(f"{name} images/boxes" for name in result.splits), "box size (10%, median, 90%)"],
        (
            [name, *(f"{split.images_per_class[name]}/{split.boxes[name]}" for split in result.splits.values())]
            + [", ".join(f"{size:.0%}" for size in result.box_sizes.get(name, ()))]
            for name in result.classes
        ),
    )
    print_line()
    print_field("Format", result.format)
    print_field("Images", ", ".join(f"{split.images} {name}" for name, split in result.splits.items()))
    print_field("Scenes", ", ".join(f"{split.scenes} {name}" for name, split in result.splits.items()))
    for name, split in result.splits.items():
        if split.sharing_a_scene_with_train:
            print_field("", f"{split.sharing_a_scene_with_train} of the {name} images share a scene with train")
    print_field("Max shots", result.max_shots or "0 with all classes; select some with --classes")
    print_field("Duplicates", f"{len(result.duplicates)} across splits")
    for duplicate in result.duplicates[:MAX_ERRORS_SHOWN] if verbose else ():
        original = f"{duplicate.of} ({duplicate.of_split})"
        print_field("", f"{duplicate.image} ({duplicate.split}) is {duplicate.reason} {original}")
    for message, count in result.notes.items():
        print_field("Note", f"{message}: {count}")
    for hint in result.hints:
        print_field("Warning", hint)
    suffix = "" if result.images_checked else "; pass --check-images to decode the images"
    print_field("Errors", f"{len(result.problems)}{suffix}")
