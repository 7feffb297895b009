"""Fit the `curve` probe's power model to recorded load sweeps, with leave-one-model-out validation."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.jobs import format_table, read_csv_rows
from benchmarks.probes import SWEEP_TDP_WATTS, read_sweep
from energy.probes.power_models import compute_cubic_fraction


class Sweep(NamedTuple):
    """The steps of one CPU model, without the idle step. All of these CPUs have two threads per core."""

    utilizations: np.ndarray
    tdp_fractions: np.ndarray


def read_sweeps(traces: Path) -> dict[str, Sweep]:
    """Return CPU model -> sweep."""
    points = defaultdict(list)
    for machine in read_csv_rows(traces / "more-machines/index.csv"):
        if machine["tdp_watts"] and machine["load"].startswith("sweep"):
            for row in read_csv_rows(traces / "more-machines" / machine["file"])[1:]:
                fraction = float(row["package_watts"]) / float(machine["tdp_watts"])
                points[machine["cpu_model"]].append((float(row["utilisation_percent"]) / 100, fraction))
    for name, tdp_watts in SWEEP_TDP_WATTS.items():
        for path in sorted((traces / "codecarbon-load-sweeps").glob(f"{name}_*.csv")):
            points[name] += [(sample.utilization, sample.watts / tdp_watts) for sample in read_sweep(path)[1:]]
    return {name: Sweep(*np.array(rows).T) for name, rows in points.items()}


def build_design_matrix(utilizations: np.ndarray, exponent: float) -> np.ndarray:
    """Return the (N, 3) idle, core and sibling terms of `compute_curve_fraction`."""
    load = 2 * utilizations
    return np.column_stack([np.ones(len(load)), np.minimum(load, 1) ** exponent, np.maximum(load - 1, 0)])


def fit_curve(sweeps: list[Sweep]) -> tuple[np.ndarray, float]:
    """Return the coefficients and exponent with the least mean relative error, by iteratively reweighted least squares.

    Each sweep has the same weight.
    """
    weights = np.concatenate([np.full(len(sweep.utilizations), 1 / len(sweep.utilizations)) for sweep in sweeps])
    utilizations, fractions = np.concatenate(sweeps, axis=1)
    fits = []
    for exponent in np.arange(0.3, 1.01, 0.02):
        design, errors = build_design_matrix(utilizations, exponent) / fractions[:, None], np.ones(len(fractions))
        for _ in range(40):
            scale = np.sqrt(weights / np.maximum(errors, 1e-3))
            coefficients = np.linalg.lstsq(design * scale[:, None], scale, rcond=None)[0]
            errors = np.abs(design @ coefficients - 1)
        fits.append((weights @ errors, coefficients, float(exponent)))
    return min(fits, key=lambda fit: fit[0])[1:]


def cross_validate(sweeps: dict[str, Sweep]) -> tuple[dict[str, tuple[float, float]], np.ndarray]:
    """Return each model's percent error for the cubic and the curve, and the ratio of each reading to the curve."""
    errors, ratios = {}, []
    for name, (utilizations, fractions) in sweeps.items():
        coefficients, exponent = fit_curve([sweep for key, sweep in sweeps.items() if key != name])
        cubic = np.array(list(map(compute_cubic_fraction, utilizations)))
        curve = build_design_matrix(utilizations, exponent) @ coefficients
        errors[name] = 100 * np.abs(cubic / fractions - 1).mean(), 100 * np.abs(curve / fractions - 1).mean()
        ratios.append(fractions / curve)
    return errors, np.concatenate(ratios)


def main(traces: Path) -> None:
    """Print the validation errors and the fitted constants."""
    sweeps = read_sweeps(traces)
    errors, ratios = cross_validate(sweeps)
    errors["mean"] = tuple(np.mean(list(errors.values()), axis=0))
    print(
        format_table(
            ["CPU", "CodeCarbon's cubic", "Curve"],
            [[name, *(f"{error:.1f}%" for error in pair)] for name, pair in errors.items()],
        )
    )
    print("Idle, core and sibling fractions, and the exponent:", *fit_curve(list(sweeps.values())))
    print("10th and 90th percentile of reading / curve:", np.percentile(ratios, [10, 90]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    main(parser.parse_args().traces)
