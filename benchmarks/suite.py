"""`lean` on the datasets of suite.csv: its accuracy, its cost against Ultralytics, budgets and ablations.

Every job has one thread, so CPU times are comparable.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.fsod_runner import VALIDATION_SEED, write_validation_dataset
from benchmarks.jobs import INDUSTRIAL_DATASETS, PAPER_DATASET, SUITE, Result, create_parser, format_table, run_job
from benchmarks.ultralytics_baseline import sample_task

BASELINE_DATASETS = [name for name, row in SUITE.items() if row["stock"] == "yes"]
BASELINE_EPOCHS, EXTRAPOLATED_FROM_EPOCHS = 100, 3
CURVE_DATASETS, BUDGET_FACTORS = ("blood-cells", "hand-tools"), (0.3, 1, 4, 16)
ABLATIONS: dict[str, dict[str, Any]] = {
    "lean": {},
    "`--strategy head`": {"strategy": "head"},
    "`--flips horizontal`": {"flips": "horizontal"},
    "no softmax term": {"recipe_values": {"softmax_gain": 0}},
    "no weak augmentation": {"recipe_values": {"weak_augmentation_from": 1}},
    "all anchors, levels and stages": {"recipe_values": {"negatives": None, "level_count": 3, "stages_until": [1] * 5}},
}


@dataclass
class Suite:
    """The benchmark's arguments. Each `measure_*` method returns a Markdown table."""

    datasets: Path
    weights: Path
    out: Path
    jobs: int
    shots: list[int]
    tasks: int

    def measure_accuracy(self) -> str:
        """Return the test mAP by dataset and K."""
        rows = []
        for shots in sorted(self.shots):
            keys = [(name, seed) for name in SUITE for seed in range(self.tasks)]
            results = dict(
                zip(
                    keys, self._map_jobs(lambda key, shots=shots: self._train(key[0], shots, key[1]), keys), strict=True
                )
            )
            for label, names in {**{name: [name] for name in SUITE}, "industrial mean": INDUSTRIAL_DATASETS}.items():
                selected = [result for (name, _), result in results.items() if name in names]
                rows.append([label, shots, f"{_mean_map(selected):.1f}", f"{_mean_cpu_seconds(selected):.1f}"])
        return format_table(["Dataset", "K", "mAP", "CPU s"], rows)

    def measure_baseline(self) -> str:
        """Return `lean` against Ultralytics' default recipe."""
        baseline = self._map_jobs(self._train_baseline, BASELINE_DATASETS)
        lean = self._map_jobs(lambda name: self._train(name, 5, 0), BASELINE_DATASETS)
        rows = [
            [name, 5, *_compare_results([first], [second])]
            for name, first, second in zip(BASELINE_DATASETS, baseline, lean, strict=True)
        ]
        rows.append(["mean", 5, *_compare_results(baseline, lean)])
        short_run = self._train_baseline(PAPER_DATASET, 30, EXTRAPOLATED_FROM_EPOCHS)
        baseline_seconds = short_run["cpu_seconds"] * BASELINE_EPOCHS / EXTRAPOLATED_FROM_EPOCHS
        lean = self._map_jobs(lambda seed: self._train(PAPER_DATASET, 30, seed), range(self.tasks))
        seconds = _mean_cpu_seconds(lean)
        costs = [f"{baseline_seconds:.0f} (extrapolated)", f"{seconds:.1f}", _format_ratio(seconds / baseline_seconds)]
        rows.append([PAPER_DATASET, 30, "not run", f"{_mean_map(lean):.1f}", "", *costs])
        return format_table(
            ["Dataset", "K", "Ultralytics mAP", "lean mAP", "Gain", "Ultralytics CPU s", "lean CPU s", "Cost"], rows
        )

    def measure_budgets(self) -> str:
        """Return the validation mAP by budget, and plot it."""

        def train_curve(name: str) -> list[Result]:
            default = self._run_validation_job("ablation-0", {}, name)
            # Estimated energy follows CPU time, whereas a wall-time budget would shrink on a busy machine.
            return [
                default
                if factor == 1
                else self._run_validation_job(f"budget-{factor}", {"budget_wh": round(factor * default["wh"], 6)}, name)
                for factor in BUDGET_FACTORS
            ]

        curves = dict(zip(CURVE_DATASETS, self._map_jobs(train_curve, CURVE_DATASETS), strict=True))
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        for name, results in curves.items():
            axes.plot(
                *([result[key] for result in results if result] for key in ("cpu_seconds", "map50_95")),
                "o-",
                label=name,
            )
            default = results[BUDGET_FACTORS.index(1)]
            axes.plot(default["cpu_seconds"], default["map50_95"], "ko", markersize=11, markerfacecolor="none")
        axes.set(xscale="log", xlabel="CPU seconds of fine-tuning; the ring marks the default", ylabel="validation mAP")
        axes.set_ylim(0, None)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="center right")
        figure.savefig(self.out / "map-against-cost.png", dpi=110)
        rows = [
            [name, *(f"{result['map50_95']:.1f}" if result else "too small" for result in results)]
            for name, results in curves.items()
        ]
        return format_table(["Dataset", *(f"{factor}x" for factor in BUDGET_FACTORS)], rows)

    def measure_ablations(self) -> str:
        """Return the validation mAP and relative cost of each variant."""
        results = {
            label: self._map_jobs(partial(self._run_validation_job, f"ablation-{index}", options), INDUSTRIAL_DATASETS)
            for index, (label, options) in enumerate(ABLATIONS.items())
        }
        comparisons = {label: _compare_results(results["lean"], variant) for label, variant in results.items()}
        return format_table(
            ["Variant", "mAP", "Change", "Cost"], [[label, *row[1:3], row[-1]] for label, row in comparisons.items()]
        )

    def _map_jobs(self, function: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
        with ThreadPoolExecutor(self.jobs) as pool:
            return list(pool.map(function, items))

    def _train(self, name: str, shots: int, seed: int, variant: str = "lean", **overrides: Any) -> Result:
        options: dict[str, Any] = {
            "data": self.datasets / name,
            "weights": self.weights,
            "shots": shots,
            "seed": seed,
            "threads": 1,
        } | overrides
        return run_job(self.out, f"{variant}-{name}-k{shots}-seed{seed}", "fsod_runner.train", **options)

    def _run_validation_job(self, variant: str, options: dict[str, Any], name: str) -> Result:
        return self._train(
            name, 5, VALIDATION_SEED, variant, data=write_validation_dataset(self.datasets / name, self.out), **options
        )

    def _train_baseline(self, name: str, shots: int = 5, epochs: int = BASELINE_EPOCHS) -> Result:
        options: dict[str, Any] = {"data": self.datasets / name, "shots": shots, "seed": 0}
        options["support_names"] = [sample.name for sample in sample_task(**options).support]
        options |= {
            "weights": self.weights,
            "threads": 1,
            "epochs": epochs,
            "should_evaluate": epochs == BASELINE_EPOCHS,
        }
        return run_job(
            self.out, f"ultralytics-{name}-k{shots}", "ultralytics_baseline.train", strategy="full", **options
        )


def _mean_map(results: Iterable[Result]) -> float:
    return fmean(result["map50_95"] for result in results)


def _mean_cpu_seconds(results: Iterable[Result]) -> float:
    return geometric_mean(result["cpu_seconds"] for result in results)


def _compare_results(baseline: list[Result], results: list[Result]) -> list[str]:
    baseline_seconds, seconds = _mean_cpu_seconds(baseline), _mean_cpu_seconds(results)
    accuracy = [
        f"{_mean_map(baseline):.1f}",
        f"{_mean_map(results):.1f}",
        f"{_mean_map(results) - _mean_map(baseline):+.1f}",
    ]
    return [*accuracy, f"{baseline_seconds:.1f}", f"{seconds:.1f}", _format_ratio(seconds / baseline_seconds)]


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio > 0.2 else f"1/{1 / ratio:.0f}"


if __name__ == "__main__":
    sections = {
        "accuracy": Suite.measure_accuracy,
        "baseline": Suite.measure_baseline,
        "budgets": Suite.measure_budgets,
        "ablations": Suite.measure_ablations,
    }
    parser = create_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent jobs")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5, 10], help="the values of K for `accuracy`")
    parser.add_argument("--tasks", type=int, default=3, help="the number of tasks per dataset")
    parser.add_argument("--only", choices=sections)
    arguments = vars(parser.parse_args())
    only = arguments.pop("only")
    suite = Suite(**arguments)
    for section in [only] if only else sections:
        table = sections[section](suite)
        (suite.out / f"{section}.md").write_text(table)
        print(table, flush=True)
