"""Writing `emissions.csv` with the columns and units of CodeCarbon 3.3."""

import csv
import math
import os
import platform
import time
import uuid

import psutil

from energy import host
from energy.span import JOULES_PER_KWH, Span

WORLD_GRAMS_CO2_PER_KWH = 475.0  # CodeCarbon's value for an unknown country


def write_emissions(
    path: str | os.PathLike[str], span: Span, grams_co2_per_kwh: float = WORLD_GRAMS_CO2_PER_KWH, gpu_model: str = ""
) -> None:
    """Write one row for `span`. The RAM columns are 0, so `energy_consumed` equals the span's energy in kWh."""
    if not 0 <= grams_co2_per_kwh < math.inf:
        raise ValueError(f"invalid value {grams_co2_per_kwh} for grams_co2_per_kwh: expected 0 or more")
    seconds, memory = span.seconds or math.inf, psutil.virtual_memory()
    cpu_joules, co2_kg = span.joules - span.gpu_joules, span.wh * grams_co2_per_kwh / 1e6
    row = {
        "timestamp": time.strftime("%Y-%m-%dT%H:%M:%S"),
        "project_name": escape_csv_formula(span.name),
        "run_id": uuid.uuid4(),
        "experiment_id": "",
        "duration": span.seconds,
        "emissions": co2_kg,
        "emissions_rate": co2_kg / seconds,
        "cpu_power": cpu_joules / seconds,
        "gpu_power": span.gpu_joules / seconds,
        "ram_power": 0.0,
        "cpu_energy": cpu_joules / JOULES_PER_KWH,
        "gpu_energy": span.gpu_joules / JOULES_PER_KWH,
        "ram_energy": 0.0,
        "energy_consumed": span.joules / JOULES_PER_KWH,
        "water_consumed": 0.0,
        **dict.fromkeys(("country_name", "country_iso_code", "region", "cloud_provider", "cloud_region"), ""),
        "os": platform.platform(),
        "python_version": platform.python_version(),
        "codecarbon_version": "",
        "cpu_count": host.count_logical_cpus(),
        "cpu_model": host.get_cpu_model(),
        "gpu_count": int(bool(gpu_model)),
        "gpu_model": gpu_model,
        "longitude": "",
        "latitude": "",
        "ram_total_size": memory.total / 2**30,
        "tracking_mode": "machine",
        "cpu_utilization_percent": min(100 * span.machine_cpu_seconds / seconds / host.count_logical_cpus(), 100),
        "gpu_utilization_percent": "" if gpu_model else 0.0,
        "ram_utilization_percent": memory.percent,
        "ram_used_gb": memory.used / 2**30,
        "on_cloud": "N",
        "pue": 1.0,
        "wue": 0.0,
    }
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([row.keys(), row.values()])


def escape_csv_formula(value: object) -> object:
    """Return `value`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
