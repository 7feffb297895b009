"""Child processes and signal forwarding."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def build_module_command(module: str) -> list[str]:
    """Return the command that runs `module`. `-P` prevents a user's `energy.py` from shadowing the package."""
    return [sys.executable, "-P", "-m", module]


def run_with_signal_forwarding(command: Sequence[str]) -> int:
    """Run `command`, and return its exit status as a shell reports it."""
    child: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(number: int, _: object) -> None:
        if child is None:
            pending_signals.append(number)
        elif not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):  # the terminal signals both
            child.send_signal(number)

    forwarded = [number for number in _FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, forward_signal) for number in forwarded}
    try:
        child = subprocess.Popen(command, close_fds=False)
        for number in pending_signals:
            child.send_signal(number)
        status = child.wait()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
