"""Thermal design power (TDP) lookup for the power models."""

import csv
import math
import re
from enum import Enum, auto
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from energy import host, powercap

DEFAULT_WATTS_PER_LOGICAL_CPU = 4  # CodeCarbon's rule for an unknown CPU
_IGNORED_IN_CPU_NAME = re.compile(r"\((r|tm)\)|\b(\d+th gen|cpu|processor|\w+-core)\b|(@|\bwith\b|\bw/).*")

# Source -> base TDP in watts -> a pattern for the model name.
_TDP_TABLE: dict[str, dict[float, str]] = {
    "Intel's figures for its low-power parts": {
        4.5: r"x6200FE",
        6: r"N[12]50",
        6.5: r"E3930|N621[01]|N6415",
        7: r"N3[05]0",
        9.5: r"E3940",
        15: r"N95|N355",
    },
    "CodeCarbon 3.3.3's cpu_power.csv": {
        6: r"N(50|100|200)|N(3350|3450|40[02]0|41[02]0|4200|4500|50[03]0|5100|6000)"
        r"|x621[124]R?E|x7211R?E",
        9: r"x641[346]R?E|x7203C|x7213RE|x7433RE",
        10: r"J(1[89]00|3[34]55|4[012][02]5|50(05|40)|641[23]|6426)|N(4505|5105|6005)|x7213E",
        12: r"N97|E3950|x642[57][RF]?E|x7405C|x7425E|x7835RE",
        15: r"i[357]-(7600U|8550U|8[36]65UE|11[148]5G([47]E|RE)|12[13456]5UL|13[146][56]UR?E)",
        28: r"i[357]-(11[1-9]5G[47]|1360P|13[257][05]PR?E)",
        35: r"i[3579]-(11[4-9]00T|13[1579]00TE)",
        45: r"i[357]-(11[458][05]0HE?|13[368]00HR?E)",
        65: r"i[579]-(11[4-9]00F?|13[4579]00E)",
    },
    "Intel's 12th-generation power classes, by model suffix": {
        9: r"i[357]-12[1356]0U",
        15: r"i[357]-12[13456]5UE?|N305",
        28: r"i[357]-12[245678]0PE?",
        35: r"i[3579]-12\d00TE?",
        45: r"i[3579]-12\d[05]0H[KE]?",
        55: r"i[579]-12\d[05]0HX",
        58: r"i3-12100F",
        60: r"i3-12[13]00E?",
        65: r"i[579]-12[4-9]00[FE]?",
        125: r"i[579]-12[679]00KF?",
    },
}


class TdpSource(Enum):
    """Where a TDP came from, in order of precedence."""

    USER = auto()
    POWERCAP = auto()
    TABLE = auto()
    DEFAULT = auto()


class Tdp(NamedTuple):
    """A TDP and its source."""

    watts: float
    source: TdpSource
    description: str


def resolve_tdp(tdp_watts: float | None = None) -> Tdp:
    """Return the TDP of all sockets together, from the first `TdpSource` that has one."""
    if tdp_watts is not None:
        if not 0 < tdp_watts < math.inf:
            raise ValueError(f"invalid value {tdp_watts} for tdp: expected a positive number of watts")
        return Tdp(tdp_watts, TdpSource.USER, "set by the user")
    if watts := powercap.read_rated_watts():
        return Tdp(watts, TdpSource.POWERCAP, "read from powercap")
    if tdp := look_up_tdp(host.get_cpu_model()):
        return tdp._replace(watts=tdp.watts * host.count_sockets())
    return get_default_tdp()


def get_default_tdp() -> Tdp:
    """Return the TDP that is assumed for an unknown CPU."""
    description = f"a default of {DEFAULT_WATTS_PER_LOGICAL_CPU} W per logical CPU"
    return Tdp(DEFAULT_WATTS_PER_LOGICAL_CPU * host.count_logical_cpus(), TdpSource.DEFAULT, description)


@cache
def look_up_tdp(cpu_model: str) -> Tdp | None:
    """Return the TDP of one socket from the built-in table, or from CodeCarbon's if that is installed."""
    for source, patterns in _TDP_TABLE.items():
        for watts, pattern in patterns.items():
            if "Intel" in cpu_model and re.search(rf"\b({pattern})\b", cpu_model):
                return Tdp(watts, TdpSource.TABLE, f"from {source}")
    spec = find_spec("codecarbon")  # importing it would take a second
    path = Path(spec.origin).parent / "data/hardware/cpu_power.csv" if spec and spec.origin else None
    if path and path.exists():
        normalized_model = _normalize_cpu_name(cpu_model)
        with path.open(newline="", encoding="utf-8") as file:
            for name, listed_watts, *_ in csv.reader(file):
                if _normalize_cpu_name(name) == normalized_model:
                    return Tdp(float(listed_watts), TdpSource.TABLE, "from the installed CodeCarbon's table")
    return None


def _normalize_cpu_name(cpu_model: str) -> list[str]:
    return _IGNORED_IN_CPU_NAME.sub(" ", cpu_model.lower()).split()
