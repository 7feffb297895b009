"""The `codecarbon` probe."""

import logging
from typing import Any

from energy import host, powercap
from energy.probe import MAX_PLAUSIBLE_WATTS, CounterValidator, EnergyReading, Probe, ProbeStatus, ProbeUnavailableError
from energy.span import JOULES_PER_KWH

# Config files and CODECARBON_* variables can enable any network feature that is not disabled explicitly.
OFFLINE_OPTIONS: dict[str, Any] = {
    "output_methods": [],
    "emissions_endpoint": "",
    "electricitymaps_api_token": "",
    "use_national_grid_eso_api": False,
    "live_output_file": None,
    "country_iso_code": "USA",
    "region": "",
    "cloud_provider": "",
    "cloud_region": "",
    "force_carbon_intensity_g_co2e_kwh": 475,
    "pue": 1.0,
    "tracking_mode": "machine",
    "rapl_prefer_psys": False,
    "allow_multiple_runs": True,
    "log_level": "critical",
}


class CodeCarbonProbe(Probe):
    """Reads the CPU energy of CodeCarbon's offline tracker."""

    name = "codecarbon"

    def __init__(self, tdp_watts: float | None = None) -> None:
        try:
            import codecarbon
            from codecarbon.output_methods.base_output import BaseOutput
        except ImportError as error:
            fix = 'Run `pip install ".[codecarbon]"` in the source directory.'
            raise ProbeUnavailableError(ProbeStatus.ABSENT, "CodeCarbon is not installed", fix) from error
        logging.getLogger("codecarbon").setLevel(logging.CRITICAL)  # it logs before it reads `log_level`

        class OutputHandler(BaseOutput):
            cpu_joules = 0.0

            def out(self, total: Any, delta: Any) -> None:
                self.cpu_joules = total.cpu_energy * JOULES_PER_KWH

        self._handler, self._previous_joules = OutputHandler(), 0.0
        self._validator = CounterValidator(MAX_PLAUSIBLE_WATTS * host.count_sockets())
        overrides: dict[str, Any] = {"force_cpu_power": tdp_watts} if tdp_watts else {}
        self._tracker = codecarbon.OfflineEmissionsTracker(
            output_handlers=[self._handler], **OFFLINE_OPTIONS, **overrides
        )
        self._tracker.start()
        mode = next((hardware._mode for hardware in self._tracker._hardware if hasattr(hardware, "_mode")), None)
        self.measured = mode == "intel_rapl"
        try:
            if mode is None:
                raise ProbeUnavailableError(ProbeStatus.DEAD, "CodeCarbon did not start", "Check its config files.")
            if self.measured:  # CodeCarbon sums the packages that it can read, even if some are stalled or unreadable
                powercap.find_working_zones()
        except ProbeUnavailableError:
            self.close()
            raise
        self.covers = f"the CPU, by CodeCarbon's {mode} mode, without its RAM model"
        self.assumptions = {"mode": mode, "codecarbon": codecarbon.__version__} | overrides

    def poll(self, seconds: float) -> EnergyReading:
        self._tracker.flush()
        joules, self._previous_joules = self._handler.cpu_joules - self._previous_joules, self._handler.cpu_joules
        error = self._validator.find_error(joules, seconds)
        return EnergyReading(gap_reason=f"CodeCarbon's counter {error}") if error else EnergyReading(joules)

    def close(self) -> None:
        self._tracker.stop()
