"""A machine's piecewise-linear model of power against CPU utilization: fitting, validation and storage."""

import json
import math
import os
from bisect import bisect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from energy import host
from energy.probe import ProbeStatus, ProbeUnavailableError

FORMAT_VERSION = 1
MAX_HELD_OUT_ERROR_PERCENT = 35.0
_KNOT_SPACING = 0.05  # in utilization
_POWER_LIMIT_TOLERANCE = 1.15
_STORED_UTILIZATIONS_KEY = "utilisations"


class CalibrationError(ValueError):
    """The readings are invalid, or do not support a model."""


class PowerSample(NamedTuple):
    """The mean power at one CPU utilization, which is from 0 to 1."""

    utilization: float
    watts: float


@dataclass(frozen=True)
class Calibration:
    """A power model, the reference that it was fitted to, and the machine that it applies to."""

    utilizations: list[float]  # the knots, in increasing order
    watts: list[float]
    reference: str = ""
    held_out_error_percent: float = math.nan
    cpu_model: str = ""
    logical_cpus: int = 0
    format_version: int = FORMAT_VERSION

    def predict_watts(self, utilization: float) -> float:
        """Return the power by linear interpolation. It is constant beyond the outer knots."""
        index = bisect(self.utilizations, utilization)
        if index in (0, len(self.watts)):
            return self.watts[max(index - 1, 0)]
        low, high = self.utilizations[index - 1 : index + 1]
        low_watts, high_watts = self.watts[index - 1 : index + 1]
        return low_watts + (high_watts - low_watts) * (utilization - low) / (high - low)

    def compute_error_percent(self, samples: Sequence[PowerSample]) -> float:
        """Return the mean absolute percentage error on `samples`."""
        return 100 * fmean(abs(self.predict_watts(sample.utilization) / sample.watts - 1) for sample in samples)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `calibration.json`."""
        content = asdict(self)
        return {_STORED_UTILIZATIONS_KEY: content.pop("utilizations")} | content


def fit_power_model(samples: Sequence[PowerSample], limit_watts: float | None = None) -> Calibration:
    """Return a model whose knots are the means of nearby samples. `limit_watts` is the source's power limit."""
    if len(samples) < 3:
        raise CalibrationError(f"expected at least 3 samples, got {len(samples)}")
    for index, (utilization, watts) in enumerate(samples):
        if not (0 < watts < math.inf and 0 <= utilization <= 1):
            raise CalibrationError(
                f"sample {index}: expected watts > 0 and utilization in [0, 1], got {watts} and {utilization}; "
                "check the reference for missing readings"
            )
    groups: list[list[PowerSample]] = []
    for sample in sorted(samples):
        if not groups or sample.utilization - groups[-1][0].utilization > _KNOT_SPACING:
            groups.append([])
        groups[-1].append(sample)
    knots, knot_watts = ([fmean(sample[axis] for sample in group) for group in groups] for axis in (0, 1))
    if limit_watts and max(knot_watts) > _POWER_LIMIT_TOLERANCE * limit_watts:
        raise CalibrationError(
            f"the reference reads {max(knot_watts):.0f} W on a CPU limited to {limit_watts:.0f} W, so it counts a "
            "domain twice; use another --reference"
        )
    if knots[-1] - knots[0] > 0.5 and knot_watts[-1] < 1.02 * knot_watts[0]:
        raise CalibrationError(
            f"power does not rise with utilization ({knot_watts[0]:.1f} W to {knot_watts[-1]:.1f} W); "
            "check that the reference updates and that its clock is correct"
        )
    return Calibration(knots, knot_watts)


def calibrate(
    samples: Sequence[PowerSample], held_out: Sequence[PowerSample], reference: str, limit_watts: float | None = None
) -> Calibration:
    """Return a model of this machine fitted to `samples`, with its error on `held_out`."""
    model = fit_power_model(samples, limit_watts)
    if (utilization_range := model.utilizations[-1] - model.utilizations[0]) < 0.5:
        raise CalibrationError(
            f"the workloads span a utilization range of {utilization_range:.0%}, expected at least 50%; "
            "stop other programs and remove CPU quotas"
        )
    fit_power_model([*samples, *held_out], limit_watts)  # validates the held-out samples
    error_percent = model.compute_error_percent(held_out)
    if error_percent > MAX_HELD_OUT_ERROR_PERCENT:
        raise CalibrationError(
            f"the held-out error is {error_percent:.0f}%, above the limit of {MAX_HELD_OUT_ERROR_PERCENT:.0f}%; "
            "check the reference's clock"
        )
    model = replace(model, cpu_model=host.get_cpu_model(), logical_cpus=host.count_logical_cpus())
    return replace(model, reference=reference, held_out_error_percent=error_percent)


def get_default_path() -> Path:
    """Return `FSOD_CALIBRATION`, or `calibration.json` in the user's data directory."""
    from platformdirs import user_data_path

    return Path(os.environ.get("FSOD_CALIBRATION") or user_data_path("fsod-energy") / "calibration.json")


def load_calibration(path: Path) -> Calibration:
    """Return the stored model, or raise `ProbeUnavailableError`."""
    fix = "Run `fsod energy calibrate` here, or copy the file from an identical machine."
    if not os.path.exists(path):
        raise ProbeUnavailableError(ProbeStatus.ABSENT, f"there is no calibration at {path}", fix)
    try:
        content = dict(json.loads(path.read_bytes()))
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"format_version {content['format_version']} needs a newer fsod-energy")
        model = Calibration(content.pop(_STORED_UTILIZATIONS_KEY), **content)
        is_increasing = model.utilizations == sorted(set(model.utilizations))
        has_valid_knots = is_increasing and len(model.utilizations) == len(model.watts)
        if not (has_valid_knots and model.watts and all(0 < watts < math.inf for watts in model.watts)):
            raise ValueError("expected increasing utilizations, each with positive watts")
    except (OSError, ValueError, KeyError, TypeError) as error:
        detail = f"{path} is not a valid calibration ({error})"
        raise ProbeUnavailableError(ProbeStatus.MISMATCH, detail, fix) from error
    return model
