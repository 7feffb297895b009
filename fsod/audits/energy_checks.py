"""Consistency checks of the recorded energy. A past reading itself cannot be verified."""

import csv
import io
from collections.abc import Iterator

from energy.probes import RAPL_PROBES
from energy.probes.power_models import compute_cubic_fraction, compute_curve_fraction
from energy.span import JOULES_PER_KWH, JOULES_PER_WH
from fsod.audits.context import AuditContext
from fsod.audits.results import CheckResult, compare_values
from fsod.config.validation import parse_option
from fsod.records.run import EMISSIONS_FILE
from fsod.records.schema import FINETUNE_PHASES, Cost, RunRecord, compute_efficiency_factor
from fsod.utils.files import read_text

_ESTIMATING_PROBES = ("curve", "estimate", "calibrated")
_ROUNDING_ERROR = 1e-9


def check_energy_sums(run: AuditContext) -> Iterator[CheckResult]:
    """Verify that the phases, `emissions.csv` and the Efficiency Factor agree with the fine-tuning cost."""
    record, cost, metrics = run.record, run.record.finetune, run.record.metrics
    ef = compute_efficiency_factor(metrics.map50_95, cost.wh) if metrics else None
    ef50 = compute_efficiency_factor(metrics.map50, cost.wh) if metrics else None
    mismatches = compare_values("ef", record.ef, ef) + compare_values("ef50", record.ef50, ef50)
    for unit in Cost.model_fields:
        phases = {name: getattr(phase, unit) for name, phase in record.phases.items()}
        phase_sum = sum(phases[name] for name in FINETUNE_PHASES)
        mismatches += compare_values(f"finetune.{unit}", getattr(cost, unit), phase_sum)
        if run.rules.records_process_totals:
            mismatches += compare_values(f"command.{unit}", getattr(record.command, unit, None), sum(phases.values()))
        mismatches += [f"phases.{name}.{unit} is negative" for name in phases if phases[name] < -_ROUNDING_ERROR]

    rows = list(csv.DictReader(io.StringIO(read_text(run.directory / EMISSIONS_FILE))))
    gpu_kwh = record.energy.domains.get("gpu", 0) / JOULES_PER_KWH
    expected = {
        "energy_consumed": cost.wh / 1000,
        "cpu_energy": cost.wh / 1000 - gpu_kwh,
        "gpu_energy": gpu_kwh,
        "duration": cost.seconds,
        "emissions": cost.wh * run.options.grams_co2_per_kwh / 1e6,
    }
    row = rows[0] if len(rows) == 1 else {}
    recorded = parse_option(EMISSIONS_FILE, {column: row.get(column) for column in expected}, dict[str, float])
    mismatches += compare_values(EMISSIONS_FILE, recorded, expected)
    claim = f"the phases and {EMISSIONS_FILE} sum to {cost.wh:.4g} Wh, and the Efficiency Factor follows from it"
    yield CheckResult.from_mismatches("energy sums", mismatches, claim)


def check_energy_source(run: AuditContext) -> Iterator[CheckResult]:
    """Verify that an estimate is labelled as one, and that the energy is consistent with its probe."""
    cost, energy, options, mismatches = run.record.finetune, run.record.energy, run.options, []
    cpu_joules, is_curve = cost.wh * JOULES_PER_WH - energy.domains.get("gpu", 0), energy.probe == "curve"
    is_estimate = energy.probe in _ESTIMATING_PROBES or energy.assumptions.get("mode", "intel_rapl") != "intel_rapl"
    if energy.measured != (not is_estimate and not energy.gaps):
        mismatches.append(f"energy.measured is {energy.measured} for {energy.probe} with {len(energy.gaps)} gaps")
    mismatches += compare_values("energy.probe", energy.probe, options.probe)
    mismatches += compare_values("settings.tdp", options.tdp, energy.assumptions.get("tdp_watts", options.tdp))
    if not energy.gaps:
        mismatches += compare_values("energy.bridged_joules", energy.bridged_joules, 0)
    if energy.probe in RAPL_PROBES and not energy.gaps:
        zones = energy.assumptions.get("summed_zones", ["package"])
        mismatches += compare_values("the CPU's joules", cpu_joules, sum(energy.domains.get(zone, 0) for zone in zones))
    if is_curve or (energy.probe == "estimate" and not energy.gaps):
        min_joules, max_joules = _compute_estimate_bounds(run.record)
        if not min_joules <= cpu_joules <= max_joules:
            expected_range = f"{min_joules:.3g} to {max_joules:.3g} J"
            mismatches.append(f"the formula gives {expected_range} for this CPU time, not {cpu_joules:.3g}")
    if run.rules.records_process_totals:
        other_wh = 0 if is_curve else cpu_joules / JOULES_PER_WH * energy.other_cpu_share
        mismatches += compare_values("energy.own_wh", energy.own_wh, cost.wh - other_wh)
        mismatches += compare_values("energy.counts_others", energy.counts_others, not is_curve)
    claim = f"{energy}; {len(energy.gaps)} gaps; other processes used {energy.other_cpu_share:.0%} of the CPU time"
    yield CheckResult.from_mismatches("energy source", mismatches, claim)
    yield CheckResult.from_skip_reason("joules", "past energy cannot be measured again; --rerun gives a new reading")


def _compute_estimate_bounds(record: RunRecord) -> tuple[float, float]:
    """Return the joules that the formula can give for the recorded times, with a margin for sampling errors."""
    cost, cpu_count, tdp_watts = record.finetune, record.machine.logical_cpus, record.energy.assumptions["tdp_watts"]
    if record.energy.probe == "estimate":
        min_fraction = compute_cubic_fraction(min(0.8 * cost.cpu_seconds / cost.seconds / cpu_count, 1))
        return (min_fraction - 1e-4) * tdp_watts * cost.seconds, 1.0001 * tdp_watts * cost.seconds
    # The curve is concave, so the energy is lowest with all CPUs busy, and highest with a constant load.
    core_count = record.energy.assumptions["physical_cores"]
    min_joules = tdp_watts * compute_curve_fraction(cpu_count, core_count) * cost.cpu_seconds / cpu_count
    max_joules = tdp_watts * compute_curve_fraction(cost.cpu_seconds / cost.seconds, core_count) * cost.seconds
    return 0.9 * min_joules, 1.15 * max_joules
