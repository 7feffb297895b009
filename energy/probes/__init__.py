"""The probe registry, and automatic probe selection."""

import logging
from collections.abc import Callable
from functools import cache

from energy.probe import Probe, ProbeStatus, ProbeUnavailableError
from energy.probes.battery import BatteryProbe
from energy.probes.codecarbon import CodeCarbonProbe
from energy.probes.hwmon import HwmonProbe
from energy.probes.perf import PerfProbe
from energy.probes.power_models import CalibratedProbe, CurveProbe, EstimateProbe
from energy.probes.pyrapl import PyRaplProbe
from energy.probes.rapl import RaplProbe
from energy.tdp import resolve_tdp

RAPL_PROBES = ("rapl", "perf", "pyrapl")  # they read the same counters, and are listed in order of preference
# Name -> a factory that takes the text after the colon (`hwmon:ina226`, `calibrated:FILE`) and the TDP in watts.
PROBES: dict[str, Callable[[str, float | None], Probe]] = {
    "rapl": lambda _, tdp_watts: RaplProbe(),
    "perf": lambda _, tdp_watts: PerfProbe(),
    "pyrapl": lambda _, tdp_watts: PyRaplProbe(),
    "calibrated": lambda file, tdp_watts: CalibratedProbe(file),
    "curve": lambda _, tdp_watts: CurveProbe(tdp_watts),
    "estimate": lambda _, tdp_watts: EstimateProbe(tdp_watts),
    "codecarbon": lambda _, tdp_watts: CodeCarbonProbe(tdp_watts),
    "battery": lambda _, tdp_watts: BatteryProbe(),
    "hwmon": lambda sensor, tdp_watts: HwmonProbe(sensor),
}


def open_probe(name: str | None = None, tdp_watts: float | None = None) -> Probe:
    """Return the named probe or raise `ProbeUnavailableError`. With no name, return the best available probe."""
    if tdp_watts is not None:
        resolve_tdp(tdp_watts)  # an invalid value must raise ValueError, and not make a probe unavailable
    if name and name != "auto":
        return _create_probe(name, tdp_watts)

    warnings = []
    for name in ("rapl", "perf") if tdp_watts else ("rapl", "perf", "calibrated"):  # only the curve uses a TDP
        try:
            probe = _create_probe(name, tdp_watts)
            break
        except ProbeUnavailableError as error:
            if error.status is not ProbeStatus.ABSENT and name != "perf":
                warnings.append(f"Energy is estimated. The {name} probe is {error}")
    else:
        probe = CurveProbe(tdp_watts)
    for message in [] if probe.measured else warnings:
        _warn_once(message)
    return probe


def _create_probe(name: str, tdp_watts: float | None) -> Probe:
    kind, _, argument = name.partition(":")
    if kind not in PROBES:
        raise ValueError(f"unknown probe {name!r}; expected one of {', '.join(PROBES)}")
    try:
        return PROBES[kind](argument, tdp_watts)
    except ProbeUnavailableError:
        raise
    except Exception as error:  # a driver or library can raise anything, and the other probes remain usable
        fix = "Use another probe, and report this error."
        raise ProbeUnavailableError(ProbeStatus.DEAD, f"it raised {error!r}", fix) from error


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("energy").warning(message)
