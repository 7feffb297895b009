"""The `suggest`, `eval`, `predict` and `export` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

import fsod
from fsod.cli import options
from fsod.cli.console import print_diagnostic, print_field, print_json, print_line, print_metrics, print_table
from fsod.cli.options import create_app, format_examples, get_api_arguments, parse_confidence, parse_int, parse_list
from fsod.enums import ExportFormat, Precision, PredictionFormat
from fsod.errors import RunError, format_count, raise_if_errors

if TYPE_CHECKING:
    from fsod.commands.predict import PredictionSummary

app = create_app()


@app.command(
    epilog=format_examples(
        "fsod suggest shift.mp4 --count 15 --out frames",
        "fsod suggest photos --count 10 --model runs/frames --out next",
    )
)
def suggest(
    context: Context,
    images: Annotated[list[str], Argument(metavar="SOURCES...", help="Images, videos, directories or globs.")],
    count: Annotated[int, Option(metavar="N", help="The number of images to select.")],
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="Prefer this model's uncertain detections.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory for the images and pre-labels.")] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    weights: Annotated[
        Path | None, Option(help="The backbone, without --model. Default: FSOD_WEIGHTS, or else COCO weights.")
    ] = None,
    threads: options.Threads = None,
    probe: options.ProbeName = None,
    tdp: options.Tdp = None,
    as_json: options.AsJson = False,
) -> None:
    """Select the images to label next."""
    from energy import describe_source

    result = fsod.suggest(**get_api_arguments(context))
    if as_json:
        print_json(vars(result))
    else:
        print_line("\n".join(result.images))
    selection = f"{len(result.images)} of {result.candidates} unlabelled"
    print_diagnostic(f"Selected   {selection}; {result.already_labelled} have labels")
    print_diagnostic(f"Energy     {result.wh:.3g} Wh in {result.seconds:.1f} s, {describe_source(result.energy)}")
    if result.folder:
        action = "correct each image and tick its `reviewed` flag in LabelMe" if model else "label each image"
        print_diagnostic(f"Output     {result.folder}; {action}, then pass it to `fsod train`")
    raise_if_errors(result.unreadable)


@app.command("eval", epilog=format_examples("fsod eval runs/my-dataset my-dataset --split val"))
def evaluate(
    context: Context,
    model: options.ModelPath,
    data: options.Data,
    split: Annotated[str | None, Option(metavar="test|val", help="Default: test, val, or else all images.")] = None,
    unlabelled: options.Unlabelled = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    precision: options.Precision = Precision.FP32,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Evaluate a model on a dataset with pycocotools."""
    metrics = fsod.evaluate(**get_api_arguments(context))
    if as_json:
        print_json(metrics.model_dump())
    else:
        print_metrics(metrics, verbose)


@app.command(epilog=format_examples("fsod predict runs/my-dataset photos/ 'more/**/*.jpg' --out results"))
def predict(
    context: Context,
    model: options.ModelPath,
    images: Annotated[
        list[str], Argument(metavar="SOURCES...", help="Images, directories, globs, videos, cameras or streams.")
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory. Default: predictions.")] = None,
    conf: Annotated[
        str | None, Option(metavar="SCORE|NAME=SCORE,...", help="The confidence threshold. Default: the model's.")
    ] = None,
    iou: Annotated[float, Option(help="The IoU above which NMS suppresses a box.")] = 0.7,
    max_det: Annotated[
        int | None, Option(metavar="N", help="The most detections per image. Default: no limit.")
    ] = None,
    classes: options.Classes = None,
    keep_coco: Annotated[bool, Option("--keep-coco", help="Also detect the base model's classes.")] = False,
    format: Annotated[
        PredictionFormat, Option(help="yolo also writes one label file per image or frame.")
    ] = PredictionFormat.JSON,
    pictures: Annotated[bool, Option(help="Write annotated images and videos.")] = True,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="A live source fails after this long with no frame.")
    ] = 10,
    weights: Annotated[Path | None, Option(help="The base model for --keep-coco, if it has moved.")] = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    precision: options.Precision = Precision.AUTO,
    probe: options.ProbeName = None,
    tdp: options.Tdp = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Detect objects in images and videos, and write the results."""
    result = fsod.predict(**get_api_arguments(context, conf=parse_confidence(conf), classes=parse_list(classes)))
    if as_json:
        print_json(vars(result))
    else:
        _print_prediction_summary(result, verbose)
    if result.failure:
        raise RunError("\n".join([*result.unreadable, result.failure]))
    raise_if_errors(result.unreadable)
    raise Exit(128 + result.signal_number if result.signal_number else 0)


def _print_prediction_summary(result: PredictionSummary, verbose: bool) -> None:
    from energy import describe_source

    print_field("Detected", f"{format_count(result.detections, 'object')} in {format_count(result.images, 'image')}")
    if result.dropped_frames:
        print_field("Dropped", format_count(result.dropped_frames, "stale frame"))
    if result.steady_ms:
        steady_cost = f"{result.steady_ms:.1f} ms and {result.steady_joules:.3g} J per image"
        print_field("Inference", f"{steady_cost} after warm-up ({result.precision})")
    total_cost = f"{result.ms_per_image:.1f} ms and {result.joules_per_image:.3g} J per image"
    print_field("Total", f"{total_cost}, with drawing and writing")
    print_field("Energy", describe_source(result.energy))
    if verbose:
        print_field("", f"covers {result.energy['covers']}")
        if result.break_even_images:
            print_field("", f"inference on {result.break_even_images:,} images uses as much as the fine-tuning")
    print_field("Output", result.folder)


@app.command(epilog=format_examples("fsod export runs/frames --format openvino --int8 --out frames_openvino_model"))
def export(
    context: Context,
    model: options.ModelPath,
    format: Annotated[ExportFormat, Option(help="The target runtime.")],
    out: Annotated[Path, Option(metavar="PATH", help="A new .onnx or .pt file, or a directory NAME_openvino_model.")],
    int8: Annotated[bool, Option("--int8", help="Quantize, calibrating on the run's training images.")] = False,
    input_size: Annotated[str | None, Option(metavar="WxH", help="Multiples of 32. Default: a square.")] = None,
    min_threshold: Annotated[
        float | None, Option(metavar="SCORE", help="Raise all scores until the lowest class threshold has this value.")
    ] = None,
    data: Annotated[list[Path] | None, Option(help="The run's dataset, if it has moved.")] = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Export a model for ONNX Runtime, OpenVINO or Ultralytics, and benchmark it."""
    from energy import describe_source

    width, _, height = (input_size or "").lower().partition("x")
    input_wh = (
        (parse_int("the width of --input-size", width), parse_int("the height of --input-size", height))
        if input_size
        else None
    )
    result = fsod.export(**get_api_arguments(context, input_size=input_wh))
    if as_json:
        proof = result.proof and {
            name: value._asdict() if hasattr(value, "_asdict") else value
            for name, value in result.proof._asdict().items()
        }
        print_json({"path": result, "float_layers": result.float_layers, "proof": proof})
        return
    if benchmark := result.proof:
        rows = (
            [
                name,
                row.precision,
                f"{row.map50_95:.1f}",
                f"{row.megabytes:.1f}",
                f"{row.ms_per_frame:.1f}",
                f"{row.joules_per_frame:.3g}",
            ]
            for name, row in (("original", benchmark.original), ("export", benchmark.exported))
        )
        print_table(["model    ", "precision", "mAP50-95", "MB", "ms per image", "J per image"], rows)
        print_field("Images", benchmark.pictures)
        print_field("Energy", describe_source(benchmark.energy))
    if result.float_layers:
        print_field("Not int8", result.float_layers)
    print_field("Output", result)
