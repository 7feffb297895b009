"""The `Probe` protocol, and the validation that every hardware counter passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

STALL_TIMEOUT_SECONDS = 0.3  # RAPL counters update every millisecond
MAX_PLAUSIBLE_WATTS = 1000.0  # twice the highest TDP of a current CPU package
_CLOCK_SKEW_SECONDS = 1.0  # a counter and the clock are not read at the same instant


class ProbeStatus(StrEnum):
    """Whether a probe can be used on this machine, or why not."""

    WORKS = "works"
    ABSENT = "absent"
    DENIED = "denied"
    MASKED = "masked"
    DEAD = "dead"
    MISMATCH = "mismatch"


@dataclass(frozen=True)
class EnergyReading:
    """The energy since the previous poll. If the reading is missing, `gap_reason` is set and `joules` is undefined."""

    joules: float = 0.0
    domain_joules: dict[str, float] = field(default_factory=dict)
    gap_reason: str | None = None


class Probe(Protocol):
    """A source of energy readings. The constructor starts it, or raises `ProbeUnavailableError`."""

    name: str
    measured: bool  # True for a hardware counter or sensor, and False for a power model
    covers: str  # a description of what the readings include
    assumptions: dict[str, object]
    poll_seconds: float = 1.0  # the longest safe polling interval
    counts_others: bool = True  # whether the readings include other processes
    likely_range: tuple[float, float] | None = None  # of an estimate, as multiples of its value

    def poll(self, seconds: float) -> EnergyReading:
        """Return the energy of the `seconds` that have elapsed since the previous poll."""

    def close(self) -> None:
        """Release the probe's resources."""
        return


class ProbeUnavailableError(RuntimeError):
    """A probe cannot be used. `detail` gives the cause, and `fix` the remedy."""

    def __init__(self, status: ProbeStatus, detail: str, fix: str) -> None:
        super().__init__(status, detail, fix)
        self.status, self.detail, self.fix = status, detail, fix

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}. {self.fix}"


class CounterValidator:
    """Detects stalls, resets and jumps in a counter. A span is "measured" only if all its increments pass."""

    def __init__(self, max_watts: float = MAX_PLAUSIBLE_WATTS, stall_timeout_seconds: float | None = None) -> None:
        self._max_watts, self._stall_timeout_seconds = max_watts, stall_timeout_seconds
        self.unchanged_seconds = 0.0

    def find_error(self, joules: float, seconds: float, max_watts: float | None = None) -> str | None:
        """Return why the increment is invalid, or None. It may also cover the time since the counter last changed."""
        timeout_seconds = self._stall_timeout_seconds or STALL_TIMEOUT_SECONDS
        was_stalled, seconds = self.unchanged_seconds > timeout_seconds, seconds + self.unchanged_seconds
        self.unchanged_seconds = 0.0 if joules else seconds
        if was_stalled or self.unchanged_seconds > timeout_seconds:
            return "stalled"
        if joules < 0:
            return "was reset"
        return None if joules <= (max_watts or self._max_watts) * (seconds + _CLOCK_SKEW_SECONDS) else "jumped"


def wait_for_increment(read_counter: Callable[[], object], counter_name: str) -> None:
    """Raise `ProbeUnavailableError` unless the counter changes in time. A stalled one would be reported as 0 J."""
    first, deadline = read_counter(), time.monotonic() + STALL_TIMEOUT_SECONDS
    while read_counter() == first:
        if time.monotonic() > deadline:
            detail = f"{counter_name} did not change in {STALL_TIMEOUT_SECONDS} s"
            raise ProbeUnavailableError(ProbeStatus.DEAD, detail, "Virtual machines often freeze it; use bare metal.")
        time.sleep(0.001)
