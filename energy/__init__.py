"""Energy measurement for named spans of time, with the source of every value. It imports neither PyTorch nor NumPy."""

from energy.meter import Meter, describe_source, metered
from energy.probe import EnergyReading, Probe, ProbeUnavailableError
from energy.probes import open_probe
from energy.span import Gap, Span

__all__ = [
    "EnergyReading",
    "Gap",
    "Meter",
    "Probe",
    "ProbeUnavailableError",
    "Span",
    "describe_source",
    "metered",
    "open_probe",
]
