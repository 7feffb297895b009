"""The `fsod` command. Commands import their implementation lazily, so that `--help` is instant."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer

from fsod.cli import energy, models, runs, studies
from fsod.cli.console import print_diagnostic
from fsod.cli.options import create_app, format_examples
from fsod.errors import InputError, RunError, Terminated, translate_memory_errors

app = create_app("Fine-tune YOLOv8 on a few images on a CPU, and record its accuracy and energy.")
for module in (runs, models, studies):
    app.add_typer(module.app)
app.add_typer(energy.app, name="energy")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fsod-energy {version('fsod-energy')}")
        raise typer.Exit


@app.callback(epilog=format_examples("fsod demo", "fsod train my-dataset --shots 5"))
def _declare_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_diagnostic(record.getMessage())


def _raise_terminated(signal_number: int, _: object) -> None:
    raise Terminated(signal_number)  # unwinding removes staged output and finalizes open files


def main() -> None:
    """Run the command line. The exit status is 2 for invalid input, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack the characters of a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    for logger in map(logging.getLogger, ("fsod", "energy")):
        logger.handlers, logger.propagate = [_ConsoleHandler()], False
        logger.setLevel(logging.INFO)
    handled = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, _raise_terminated) for number in handled}
    try:
        with translate_memory_errors("lower --threads, or use smaller images"):
            app(prog_name="fsod")
    except (InputError, RunError, OSError) as error:
        print_diagnostic(f"fsod: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
