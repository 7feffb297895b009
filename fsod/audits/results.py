"""The result types of an audit, and the comparisons that produce its mismatch messages."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, computed_field
from pydantic_core import to_jsonable_python

_MAX_MISMATCHES_SHOWN = 5
_RELATIVE_TOLERANCE = 1e-6


class CheckStatus(StrEnum):
    """The outcome of one check."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "not checked"


class CheckResult(BaseModel):
    """One check. `detail` is what was verified, what differs, or why the check was skipped."""

    name: str
    status: CheckStatus
    detail: str

    @classmethod
    def from_mismatches(cls, name: str, mismatches: list[str], claim: str = "") -> CheckResult:
        """Return a passed check that states `claim`, or a failed check that lists `mismatches`."""
        if not mismatches:
            return cls(name=name, status=CheckStatus.PASSED, detail=claim)
        hidden_count = len(mismatches) - _MAX_MISMATCHES_SHOWN
        shown = mismatches[:_MAX_MISMATCHES_SHOWN] + [f"and {hidden_count} more"] * (hidden_count > 0)
        return cls(name=name, status=CheckStatus.FAILED, detail="; ".join(shown))

    @classmethod
    def from_skip_reason(cls, name: str, reason: str) -> CheckResult:
        """Return a skipped check."""
        return cls(name=name, status=CheckStatus.SKIPPED, detail=reason)


class Audit(BaseModel):
    """The checks of a run, or those of a study with the audits of its `runs`."""

    folder: str
    checks: list[CheckResult] = []
    runs: list[Audit] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no check failed. A skipped check does not fail an audit."""
        return not self.count_checks(CheckStatus.FAILED)

    def count_checks(self, status: CheckStatus) -> int:
        """Return the number of checks with `status`, including those of `runs`."""
        return sum(check.status is status for check in self.checks) + sum(run.count_checks(status) for run in self.runs)


def compare_values(name: str, recorded: Any, actual: Any) -> list[str]:
    """Return a message for each difference between two nested values. Floats may differ by rounding."""
    recorded, actual = to_jsonable_python(recorded), to_jsonable_python(actual)
    if recorded == actual:
        return []
    match recorded, actual:
        case dict(), dict() if different_keys := sorted(recorded.keys() ^ actual.keys()):
            return [f"{name} should {'not ' if key in recorded else ''}have {key!r}" for key in different_keys]
        case dict(), dict():
            return [text for key in recorded for text in compare_values(f"{name}.{key}", recorded[key], actual[key])]
        case list(), list() if len(recorded) != len(actual):
            return [f"{name} has {len(recorded)} entries, but should have {len(actual)}"]
        case list(), list():
            pairs = enumerate(zip(recorded, actual, strict=True))
            return [message for index, pair in pairs for message in compare_values(f"{name}[{index}]", *pair)]
        case (float(), float() | int()) | (int(), float()):
            is_close = abs(recorded - actual) <= _RELATIVE_TOLERANCE * max(abs(actual), 1e-6)
            return [] if is_close else [f"{name} is recorded as {recorded:.7g}, but should be {actual:.7g}"]
    return [f"{name} is recorded as {recorded!r}, but should be {actual!r}"]
