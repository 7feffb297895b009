"""Probes that estimate power from CPU usage, for machines with no readable counter."""

from pathlib import Path

from energy import calibration, host
from energy.probe import EnergyReading, Probe, ProbeStatus, ProbeUnavailableError
from energy.tdp import TdpSource, get_default_tdp, resolve_tdp

# Fitted to load sweeps of ten CPU models by `python -m benchmarks.power_curve`. The fractions are of the TDP.
IDLE_FRACTION, CORE_FRACTION, CORE_EXPONENT, SIBLING_FRACTION = 0.228, 0.361, 0.96, 0.155
_LIKELY_RANGE = (0.65, 1.5)  # contains 80% of the readings in leave-one-model-out validation
_LIKELY_RANGE_WITH_DEFAULT_TDP = (0.35, 2.8)  # real CPUs have a TDP of 1.5 to 10 W per logical CPU
_MAX_WATTS_PER_VIRTUAL_CPU = 15  # above this, a virtual machine has only a part of the CPU that it reports


def compute_curve_fraction(busy_cpus: float, physical_cores: int) -> float:
    """Return the power as a fraction of the TDP. Linux fills physical cores first, and SMT siblings add little."""
    load = busy_cpus / physical_cores
    return IDLE_FRACTION + CORE_FRACTION * min(load, 1) ** CORE_EXPONENT + SIBLING_FRACTION * min(max(load - 1, 0), 1)


def compute_cubic_fraction(utilization: float) -> float:
    """Return the power as a fraction of the TDP, by CodeCarbon's formula."""
    return 0.1 + 0.9 * utilization**3


class CurveProbe(Probe):
    """Estimates the energy that this process tree would use on an otherwise idle machine."""

    name = "curve"
    measured = False
    counts_others = False
    poll_seconds = 0.25  # a thread's scheduler statistics are lost when it exits

    def __init__(self, tdp_watts: float | None = None) -> None:
        tdp = resolve_tdp(tdp_watts)
        is_too_high = tdp.watts > _MAX_WATTS_PER_VIRTUAL_CPU * host.count_logical_cpus()
        if tdp.source is TdpSource.TABLE and is_too_high and host.is_virtual_machine():
            tdp = get_default_tdp()
        self._tdp_watts, self._core_count = tdp.watts, host.count_physical_cores()
        self._cpu_seconds, self._thread_times = host.read_process_cpu_seconds(), host.read_thread_times()
        self.likely_range = _LIKELY_RANGE_WITH_DEFAULT_TDP if tdp.source is TdpSource.DEFAULT else _LIKELY_RANGE
        self.covers = (
            f"this process tree's CPU use, by a fitted curve with a TDP of {tdp.watts:g} W ({tdp.description})"
        )
        self.assumptions = {
            "formula": f"TDP x ({IDLE_FRACTION} + {CORE_FRACTION} x (busy core fraction)^{CORE_EXPONENT} "
            f"+ {SIBLING_FRACTION} x busy sibling fraction)",
            "tdp_watts": tdp.watts,
            "tdp_source": tdp.description,
            "physical_cores": self._core_count,
        }

    def poll(self, seconds: float) -> EnergyReading:
        previous_times, self._thread_times = self._thread_times, host.read_thread_times()
        cpu_seconds = max(host.read_process_cpu_seconds() - self._cpu_seconds, 0)
        self._cpu_seconds += cpu_seconds
        max_running_seconds = waiting_seconds = 0.0
        for thread, current in self._thread_times.items():
            previous = previous_times.get(thread, host.ThreadCpuTime(0, 0))
            max_running_seconds = max(max_running_seconds, current.running_seconds - previous.running_seconds)
            waiting_seconds += current.waiting_seconds - previous.waiting_seconds
        # Exclude run-queue time, but never go below the busiest thread or below perfect parallelism.
        uncontended_seconds = min(max(seconds - waiting_seconds, max_running_seconds), seconds)
        uncontended_seconds = max(uncontended_seconds, cpu_seconds / host.count_usable_cpus())
        if not (seconds and uncontended_seconds):
            return EnergyReading()
        watts = self._tdp_watts * compute_curve_fraction(cpu_seconds / uncontended_seconds, self._core_count)
        return EnergyReading(watts * uncontended_seconds)


class EstimateProbe(Probe):
    """Estimates the energy of all processes by CodeCarbon's cubic formula."""

    name = "estimate"
    measured = False

    def __init__(self, tdp_watts: float | None = None) -> None:
        tdp = resolve_tdp(tdp_watts)
        self._tdp_watts, self._monitor = tdp.watts, host.UtilizationMonitor()
        self.covers = f"the CPU, by CodeCarbon's formula with a TDP of {tdp.watts:g} W ({tdp.description})"
        self.assumptions = {
            "formula": "TDP x (0.1 + 0.9 x utilization^3)",
            "tdp_watts": tdp.watts,
            "tdp_source": tdp.description,
        }

    def poll(self, seconds: float) -> EnergyReading:
        return EnergyReading(self._tdp_watts * compute_cubic_fraction(self._monitor.read()) * seconds)


class CalibratedProbe(Probe):
    """Estimates the energy of all processes from a stored calibration of this machine."""

    name = "calibrated"
    measured = False

    def __init__(self, file: str | None = None) -> None:
        path = Path(file) if file else calibration.get_default_path()
        self._model = model = calibration.load_calibration(path)
        if (model.cpu_model, model.logical_cpus) != (host.get_cpu_model(), host.count_logical_cpus()):
            detail = f"{path} was fitted on {model.cpu_model} with {model.logical_cpus} logical CPUs"
            fix = "Run `fsod energy calibrate` on an identical machine."
            raise ProbeUnavailableError(ProbeStatus.MISMATCH, detail, fix)
        self._monitor = host.UtilizationMonitor()
        self.covers = (
            f"a model fitted to {model.reference}, with a held-out error of {model.held_out_error_percent:.1f}%"
        )
        self.assumptions = model.to_dict()

    def poll(self, seconds: float) -> EnergyReading:
        return EnergyReading(self._model.predict_watts(self._monitor.read()) * seconds)
