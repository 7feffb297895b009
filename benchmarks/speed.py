"""Wall time against Ultralytics on equal work: the `paper` recipe, and prediction and evaluation with COCO weights."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import fsod
from benchmarks.jobs import AVX2_ENVIRONMENT, PAPER_DATASET, Result, create_parser, format_table, run_job
from benchmarks.ultralytics_baseline import import_offline_yolo, sample_task, write_task
from energy.host import count_usable_cores
from fsod.enums import Strategy
from fsod.training.model_setup import TRAINED_MODULES
from fsod.utils.device import DeviceConfig
from yolov8_lite import Detector

SHOTS = 5


def time_inference(is_baseline: bool, data: str, weights: str, threads: int, precision: str = "auto") -> Result:
    """Return the seconds per image from JPEG files to boxes, and to mAP, including the warm-up."""
    task = sample_task(data, shots=1)
    with import_offline_yolo() as (yolo, directory):
        description, images = write_task(task, directory / "data"), directory / "data/images/test"
        if is_baseline:
            baseline, options = yolo(weights), {"device": "cpu", "verbose": False, "project": directory}
            for event in ("on_predict_start", "on_val_start"):
                baseline.add_callback(event, lambda _: torch.set_num_threads(threads))
            workloads = {
                "predict": lambda: [len(result) for result in baseline.predict(images, stream=True, **options)],
                "evaluate": lambda: baseline.val(data=description, split="test", plots=False, **options),
            }
        else:
            model = fsod.load(weights, threads=threads, precision=precision)
            workloads = {
                "predict": lambda: model.predict(images),
                "evaluate": lambda: fsod.evaluate(weights, description, "test", threads=threads, precision=precision),
            }
        seconds = {}
        for name, workload in workloads.items():
            start = time.perf_counter()
            workload()
            seconds[name] = (time.perf_counter() - start) / len(task.query)
    return seconds


def measure_peak_gflops(threads: int) -> Result:
    """Return the best rate of a matrix product and a 1 x 1 convolution, in the default precision."""
    config, seconds = DeviceConfig.from_options(threads=threads), []
    matrix = torch.randn(2048, 2048).to(config.dtype)
    as_image, as_filters = matrix.view(1, 32, 64, 2048).permute(0, 3, 1, 2), matrix.view(2048, 2048, 1, 1)
    with config.use_threads():
        for multiply in (lambda: matrix @ matrix, lambda: torch.conv2d(as_image, as_filters)) * 6:
            start = time.perf_counter()
            multiply()
            seconds.append(time.perf_counter() - start)
    return {"gflops": 2 * 2048**3 / min(seconds) / 1e9, "precision": config.precision}


def count_step_gigaflops(strategy: Strategy, class_count: int) -> float:
    """Return the direct-convolution arithmetic of the forward and backward pass of one 640 px image."""
    detector = Detector(list(map(str, range(class_count)))).eval().requires_grad_(False)
    detector.get_sequential(TRAINED_MODULES[strategy]).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        outputs = detector(torch.zeros(1, 3, 640, 640))
        (outputs.box_logits.sum() + outputs.class_logits.sum()).backward()
    return counter.get_total_flops() / 1e9


def main(datasets: Path, weights: Path, out: Path, threads: int, epochs: int) -> None:
    """Print one table for this CPU, and one more limited to AVX2 if it has AVX-512."""
    shared: dict[str, Any] = {"data": datasets / PAPER_DATASET, "weights": weights, "threads": threads}
    class_count = len(fsod.read_dataset(shared["data"]).classes)
    image_count, has_avx512 = SHOTS * class_count * epochs, torch.backends.cpu.get_cpu_capability() == "AVX512"
    for isa, env in [("native", {})] + [("avx2", AVX2_ENVIRONMENT)] * has_avx512:
        peak, rows = run_job(out, f"{isa}-peak", "speed.measure_peak_gflops", env, threads=threads), []
        for strategy, select in (("det", "last"), ("head", "last"), ("full", "last"), ("det", "best")):
            name = f"{isa}-{strategy}-{select}"
            options = shared | {"shots": SHOTS, "seed": 0, "epochs": epochs, "strategy": strategy, "select": select}
            baseline = run_job(
                out, f"{name}-baseline", "ultralytics_baseline.train", env, should_evaluate=False, **options
            )
            mosaic = {"mosaic_until": max(epochs - 10, 0) / epochs}  # below 10 epochs, 8.1.0 and later versions differ
            result = run_job(out, name, "fsod_runner.train", env, recipe="paper", recipe_values=mosaic, **options)
            efficiency = (
                count_step_gigaflops(Strategy(strategy), class_count) * image_count / result["seconds"] / peak["gflops"]
            )
            times = _format_times(baseline["seconds"] / image_count, result["seconds"] / image_count)
            rows.append(
                [
                    f"`{strategy}`, `{select}`",
                    *times,
                    f"{efficiency:.0%}" if select == "last" else "",
                    f"{result['peak_megabytes']:.0f}",
                ]
            )
        baseline = run_job(out, f"{isa}-inference-baseline", "speed.time_inference", env, is_baseline=True, **shared)
        for precision in dict.fromkeys(("fp32", peak["precision"])):
            result = run_job(
                out,
                f"{isa}-inference-{precision}",
                "speed.time_inference",
                env,
                is_baseline=False,
                precision=precision,
                **shared,
            )
            rows += [[f"{name}, {precision}", *_format_times(baseline[name], result[name]), "", ""] for name in result]
        print(f"{isa}: training in {peak['precision']}, with a peak of {peak['gflops']:.0f} GFLOP/s\n")
        print(format_table(["Work", "Ultralytics, ms", "fsod, ms", "Speedup", "Fraction of peak", "Peak MB"], rows))


def _format_times(baseline_seconds: float, seconds: float) -> list[str]:
    return [f"{1000 * baseline_seconds:.1f}", f"{1000 * seconds:.1f}", f"{baseline_seconds / seconds:.2f}x"]


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--epochs", type=int, default=4)
    main(**vars(parser.parse_args()))
