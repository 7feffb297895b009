"""Creating the energy meter of a command."""

from energy import Meter, ProbeUnavailableError, open_probe
from energy.probes.nvml import NvmlProbe
from fsod.errors import InputError


def create_meter(probe: str | None = None, tdp_watts: float | None = None) -> Meter:
    """Return a meter that has not been started. Raise `InputError` if the probe is unknown or unavailable."""
    try:
        return Meter(open_probe(probe, tdp_watts), tdp_watts=tdp_watts)
    except ProbeUnavailableError as error:
        raise InputError(f"the {probe} probe is {error}") from error
    except ValueError as error:
        raise InputError(str(error)) from error


def attach_gpu_probe(meter: Meter, device: str) -> None:
    """For a CUDA device, add the GPU's energy to `meter`. Raise `InputError` if it cannot be measured."""
    if not device.startswith("cuda"):
        return
    import torch

    try:
        meter.add_gpu(NvmlProbe(f"GPU-{torch.cuda.get_device_properties(device).uuid}"))
    except ProbeUnavailableError as error:
        raise InputError(f"--device {device} needs the nvml probe, which is {error}") from error
