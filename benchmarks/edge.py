"""Exports on the datasets of suite.csv: the mAP that int8 loses, and prediction latency against Ultralytics.

Both sides have the same weights, image size, confidence threshold and CPUs, and alternate in one process.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch

import fsod
from benchmarks.jobs import AVX2_ENVIRONMENT, SUITE, Result, create_parser, format_table, run_job
from benchmarks.ultralytics_baseline import import_offline_yolo, write_task
from energy.host import count_usable_cores
from fsod.data.recorded_task import load_recorded_task
from fsod.inference.letterbox import letterbox
from fsod.utils.optional_imports import import_optional

CONFIDENCE, FRAME_COUNT, ROUND_COUNT = 0.45, 40, 3
INT8_DIRECTORY = "int8_openvino_model"


def export_int8(data: str, weights: str, directory: str) -> Result:
    """Train and export a model in `directory`, and return its mAP before and after quantization."""
    shutil.rmtree(directory, ignore_errors=True)
    run = fsod.train(data, 5, weights=weights, out=Path(directory, "run"), threads=1, progress=False)
    result = fsod.export(run, "openvino", Path(directory, INT8_DIRECTORY), int8=True, threads=1)
    assert result.proof
    return {
        "fp32": result.proof.original.map50_95,
        "int8": result.proof.exported.map50_95,
        "float_layers": result.float_layers,
    }


def export_baseline(directory: str) -> Result:
    """Write Ultralytics' int8 export, calibrated on the same images, and the files and video that both sides read."""
    run, baseline_directory = fsod.open_run(Path(directory, "run")), Path(directory, "baseline")
    shutil.rmtree(baseline_directory, ignore_errors=True)
    (frame_directory := baseline_directory / "frames").mkdir(parents=True)
    recorded = load_recorded_task(run)
    assert recorded
    task = recorded.task
    size_wh = task.query[0].size_wh or (640, 480)
    video = cv2.VideoWriter(str(baseline_directory / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, size_wh)
    for sample in task.query[:FRAME_COUNT]:
        video.write(cv2.resize(np.asarray(cv2.imread(shutil.copy(sample.path, frame_directory))), size_wh))
    video.release()
    checkpoint = fsod.export(run, "ultralytics", baseline_directory / "model.pt", threads=1)
    with import_offline_yolo() as (yolo, temporary_directory):
        import_optional("nncf")
        data = write_task(replace(task, validation=task.support), temporary_directory / "data")
        options = {"int8": True, "data": data, "imgsz": run.recipe.preprocess.imgsz}
        return {"path": str(yolo(str(checkpoint)).export(format="openvino", device="cpu", **options))}


def time_prediction(directory: str, baseline_int8: str, threads: int) -> Result:
    """Return runtime -> input -> wall and CPU seconds per frame of both sides, as the best of a few rounds."""
    paths, video = sorted(Path(directory, "baseline/frames").iterdir()), Path(directory, "baseline/video.mp4")
    models = {"int8": (INT8_DIRECTORY, baseline_int8), "PyTorch": ("run", f"{directory}/baseline/model.pt")}
    with import_offline_yolo() as (yolo, _), _disable_openvino_bf16():
        return {
            runtime: _time_pair(
                fsod.load(Path(directory, name), threads=threads, precision="fp32"),
                yolo(baseline, "detect"),
                paths,
                video,
                threads,
            )
            for runtime, (name, baseline) in models.items()
        }


def _disable_openvino_bf16() -> AbstractContextManager[Any]:
    """When limited to AVX2, OpenVINO would still select bf16 for the baseline's floating-point layers, and fail."""
    core = import_optional("openvino").Core
    compile_model = core.compile_model

    def compile_in_fp32(self: Any, model: Any, device_name: str, config: dict[str, Any]) -> Any:
        return compile_model(self, model, device_name, config | {"INFERENCE_PRECISION_HINT": "f32"})

    return (
        mock.patch.object(core, "compile_model", compile_in_fp32)
        if "ONEDNN_MAX_CPU_ISA" in os.environ
        else nullcontext()
    )


def _time_pair(model: fsod.Model, baseline: Any, paths: list[Path], video: Path, threads: int) -> Result:
    baseline.add_callback("on_predict_start", lambda _: torch.set_num_threads(threads))
    options = {"imgsz": model.preprocess.imgsz, "conf": CONFIDENCE, "device": "cpu", "verbose": False, "stream": True}
    backend, tile = model.get_backend(), letterbox(paths[0], model.preprocess, True).tiles[0].content

    def time_sources(sources: list[Path]) -> list[list[float]]:
        workloads = (
            lambda: [len(result) for source in sources for result in baseline.predict(str(source), **options)],
            lambda: [len(result) for source in sources for result in model.stream(source, CONFIDENCE)],
        )
        return np.min([list(map(_time_per_frame, workloads)) for _ in range(ROUND_COUNT)], axis=0).tolist()

    return {
        "files": time_sources([paths[0].parent]),
        "video": time_sources([video]),
        "single frames": time_sources(paths),
        "network": _time_per_frame(
            lambda: list(backend.map_images(lambda _: backend.predict_candidates(tile, CONFIDENCE), paths))
        ),
    }


def _time_per_frame(workload: Callable[[], list[Any]]) -> tuple[float, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    frame_count = len(workload())
    return (time.perf_counter() - start) / frame_count, (time.process_time() - cpu_start) / frame_count


def main(datasets: Path, weights: Path, out: Path, timed_sets: list[str]) -> None:
    """Print the accuracy table and the latency table."""
    exports = {
        name: run_job(out, name, "edge.export_int8", data=datasets / name, weights=weights, directory=out / name)
        for name in dict.fromkeys([*timed_sets, *SUITE])
    }
    losses = {name: result["fp32"] - result["int8"] for name, result in exports.items()}
    rows = [
        [name, f"{result['fp32']:.1f}", f"{losses[name]:+.1f}", result["float_layers"]]
        for name, result in exports.items()
    ]
    rows.append(["mean", "", f"{fmean(losses.values()):+.2f}", ""])
    print(format_table(["Dataset", "fp32 mAP", "Loss in int8", "Not quantized"], rows), flush=True)

    timings: dict[str, list[Result]] = {"native": [], "AVX2": []}
    for name in timed_sets:
        baseline = run_job(out, f"{name}-baseline", "edge.export_baseline", directory=out / name)["path"]
        options: dict[str, Any] = {"directory": out / name, "baseline_int8": baseline, "threads": count_usable_cores()}
        for isa, env in (("native", None), ("AVX2", AVX2_ENVIRONMENT)):
            timings[isa].append(run_job(out, f"{name}-{isa}", "edge.time_prediction", env, **options))
    rows = []
    for isa, results in timings.items():
        for runtime in ("int8", "PyTorch"):
            network_seconds = geometric_mean(result[runtime]["network"][0] for result in results)
            for source in ("files", "video", "single frames"):
                baseline_seconds, seconds = np.exp(np.log([result[runtime][source] for result in results]).mean(0))
                speedups = [f"{speedup:.2f}x" for speedup in baseline_seconds / seconds]
                latencies = [f"{1000 * baseline_seconds[0]:.1f}", f"{1000 * seconds[0]:.1f}"]
                rows.append([isa, runtime, source, *latencies, *speedups, f"{network_seconds / seconds[0]:.0%}"])
    print(
        format_table(
            ["CPU", "Runtime", "Input", "Ultralytics, ms", "fsod, ms", "Speedup", "In CPU time", "Network"], rows
        )
    )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--timed-sets", nargs="*", default=list(SUITE))
    main(**vars(parser.parse_args()))
