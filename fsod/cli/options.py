"""The option types that commands share."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from fsod import enums
from fsod.errors import InputError


def _set_log_level(is_verbose: bool) -> bool:
    logging.getLogger("fsod").setLevel(logging.DEBUG if is_verbose else logging.INFO)
    return is_verbose


Data = Annotated[Path, Argument(metavar="DATA", help="A dataset's directory, YAML file or annotation file.")]
MergedData = Annotated[list[Path], Argument(metavar="DATA...", help="Datasets, which are merged by class name.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run directory, a checkpoint or an export.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", callback=_set_log_level, help="Print details.")]
Seed = Annotated[int, Option(help="The random seed, which also selects the support set.")]
Classes = Annotated[str | None, Option(metavar="A,B", help="Use only these classes.")]
Unlabelled = Annotated[enums.Unlabelled | None, Option(help="What an image with no label file is. Default: by layout.")]
Weights = Annotated[str | None, Option(metavar="FILE|none", help="The base model. Default: FSOD_WEIGHTS, or COCO's.")]
Epochs = Annotated[int | None, Option(help="Passes over the training images. Default: from the recipe.")]
ImageSize = Annotated[int | None, Option(help="The long side in pixels, a multiple of 32. Default: from the recipe.")]
Batch = Annotated[int | None, Option(help="Images per step. Default: from the recipe.")]
LearningRate = Annotated[float | None, Option(help="The peak learning rate. Default: from the recipe.")]
Flips = Annotated[enums.Flips | None, Option(help="Flip augmentation. Default: auto for lean, horizontal for paper.")]
Threads = Annotated[int | None, Option(help="The thread count. Default: all usable physical cores.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Precision = Annotated[enums.Precision, Option(help="auto is bf16 on a CPU with native support, and otherwise fp32.")]
BudgetWh = Annotated[float | None, Option(help="Fit the training schedule to this much energy.")]
BudgetSeconds = Annotated[float | None, Option(help="Fit the training schedule to this much time.")]
ProbeName = Annotated[
    str | None, Option(metavar="NAME", help="The energy probe; see `fsod energy doctor`. Default: the best available.")
]
Tdp = Annotated[float | None, Option(metavar="W", help="The CPU's thermal design power, for estimates.")]


def create_app(description: str = "") -> Typer:
    """Return a command group with plain-text help."""
    return Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def format_examples(*commands: str) -> str:
    """Return the epilog of a command's help."""
    return "\b\nExample:\n" + "\n".join(f"  {command}" for command in commands)


def get_api_arguments(context: Context, **overrides: Any) -> dict[str, Any]:
    """Return a command's parameters as keyword arguments of its API function."""
    return {name: value for name, value in context.params.items() if name not in ("verbose", "as_json")} | overrides


def parse_list(text: str | None) -> list[str] | None:
    """Return the items of a comma-separated option, or None if it was not set."""
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def parse_confidence(text: str | None) -> str | dict[str, str] | None:
    """Return `--conf`, which is one value or `NAME=VALUE,...`. The values are validated later."""
    if text is None or "=" not in text:
        return text
    return {name.strip(): value for name, _, value in (item.rpartition("=") for item in parse_list(text) or [])}


def parse_int(option: str, text: str) -> int:
    """Return `text` as an integer, or raise `InputError`."""
    try:
        return int(text)
    except ValueError:
        raise InputError(f"invalid value {text!r} for {option}: it should be an integer") from None
