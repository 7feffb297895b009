"""The `nvml` probe, which a meter adds to a CPU probe."""

from energy.probe import CounterValidator, EnergyReading, Probe, ProbeStatus, ProbeUnavailableError

_STALL_TIMEOUT_SECONDS = 5  # an H100's counter updates every 0.1 to 0.2 s, and a read can take as long


class NvmlProbe(Probe):
    """Reads the energy counter of the NVIDIA GPU with the given UUID. CUDA and NVML use different indices."""

    name = "nvml"
    measured = True

    def __init__(self, uuid: str | None = None) -> None:
        try:
            import pynvml
        except ImportError as error:
            fix = 'Run `pip install ".[gpu]"` in the source directory.'
            raise ProbeUnavailableError(ProbeStatus.ABSENT, "nvidia-ml-py is not installed", fix) from error
        self._nvml, self._validator = pynvml, CounterValidator(2000, _STALL_TIMEOUT_SECONDS)
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid) if uuid else pynvml.nvmlDeviceGetHandleByIndex(0)
            self._millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
            self.assumptions = {"gpu_model": pynvml.nvmlDeviceGetName(self._handle)}
        except pynvml.NVMLError as error:
            fix = "Install NVIDIA's driver, and use a Volta or newer GPU."
            raise ProbeUnavailableError(ProbeStatus.ABSENT, f"NVML: {error}", fix) from error
        self.covers = f"the entire {self.assumptions['gpu_model']} board"

    def poll(self, seconds: float) -> EnergyReading:
        try:
            previous = self._millijoules
            self._millijoules = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        except self._nvml.NVMLError as error:
            return EnergyReading(gap_reason=f"NVML: {error}")
        joules = (self._millijoules - previous) / 1000
        reason = self._validator.find_error(joules, seconds)
        return EnergyReading(gap_reason=f"the GPU's counter {reason}") if reason else EnergyReading(joules)

    def close(self) -> None:
        self._nvml.nvmlShutdown()
