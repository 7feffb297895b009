"""Exception types, and helpers for error messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MAX_ERRORS_SHOWN = 200
# On a CPU, PyTorch, oneDNN and OpenCV have no exception type for a failed allocation.
_OUT_OF_MEMORY_MESSAGES = (
    "allocate memory",
    "out of memory",
    "bad_alloc",
    "Insufficient memory",
    "could not create a primitive",
    "can't start new thread",
)


class InputError(ValueError):
    """The user's files or options are invalid. The command line exits with status 2."""


class BudgetTooSmallError(InputError):
    """A time or energy budget allows too few steps. `required_budget` would be enough, in the same unit."""

    required_budget: float


class RunError(RuntimeError):
    """A command with valid input could not finish. The command line exits with status 1."""


class SourceLostError(RunError):
    """A camera or a network stream stalled, failed or ended."""


class CpuContentionError(RunError):
    """Other processes used so much CPU time that a run's energy reading is not comparable."""


class Terminated(SystemExit):
    """The command line received SIGTERM or SIGHUP."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 box" or "2 boxes"."""
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "x")) else "s")


def raise_if_errors(errors: Sequence[str]) -> None:
    """Raise one `InputError` that lists `errors`, unless there are none."""
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        lines = [f"{len(errors)} errors:", *errors[:MAX_ERRORS_SHOWN]]
        if len(errors) > MAX_ERRORS_SHOWN:
            lines.append(f"and {len(errors) - MAX_ERRORS_SHOWN} more; `fsod inspect --json` lists them all")
        raise InputError("\n  ".join(lines))


@contextmanager
def translate_memory_errors(fix: str) -> Iterator[None]:
    """Convert any library's out-of-memory error to a `RunError` that suggests `fix`."""
    try:
        yield
    except InputError, RunError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
            raise RunError(f"out of memory; {fix}") from None
        raise
