"""Progress on standard error: a bar on a terminal, and an occasional line anywhere else."""

import sys
import threading

from tqdm import tqdm

LINE_INTERVAL_SECONDS = 10.0


class Progress(tqdm):
    """A tqdm bar that is safe in a log file. With no `total` it shows a count, and with no `title` nothing."""

    def __init__(self, title: str | None, total: float | None, unit: str = "") -> None:
        self._is_terminal = sys.stderr.isatty()
        amount = f"{{n}}{'/{total}' if total else ''} {unit}" if unit else "{percentage:.0f}%"
        remaining = ", {remaining} remaining" if total else ""
        bar = " |{bar}|" if total and self._is_terminal else ","
        interval_seconds = 0.5 if self._is_terminal else LINE_INTERVAL_SECONDS
        super().__init__(
            desc=title,
            total=total,
            bar_format=f"{{desc:<10}} {amount}{bar} {{elapsed}} elapsed{remaining}{{postfix}}",
            disable=title is None,
            leave=False,
            delay=0 if self._is_terminal else interval_seconds,
            mininterval=interval_seconds,
            miniters=0,
            smoothing=0,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:  # type: ignore[override]
        """Override tqdm's output, which uses carriage returns, outside a terminal."""
        if self._is_terminal:
            return bool(super().display(msg, pos))
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False


Progress.set_lock(threading.RLock())  # tqdm's default lock starts a multiprocessing resource tracker
