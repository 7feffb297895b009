"""Time and memory on large datasets and on large images."""

import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

import fsod
from benchmarks import fsod_runner
from benchmarks.jobs import Result, create_parser, format_table, run_job
from fsod.config.settings import Settings
from fsod.data.task import build_task
from fsod.media.image import read_image

TEST_FRACTION = 0.05


def generate_dataset(source: Path, directory: Path, count: int, size_wh: tuple[int, int]) -> Path:
    """Write `count` repeats of the source's training images. Random trailing bytes make each file distinct."""
    if not (directory / "classes.txt").exists():
        dataset, originals, rng = fsod.read_dataset(source), [], np.random.default_rng(0)
        for sample in dataset.splits["train"][:count]:
            Image.fromarray(read_image(sample.path)[0]).resize(size_wh).save(buffer := io.BytesIO(), "JPEG", quality=80)
            originals.append((buffer.getvalue(), "".join(f"{box.to_yolo_row()}\n" for box in sample.boxes)))
        for index in range(count):
            split = "test" if index < max(count * TEST_FRACTION, 20) else "train"
            jpeg, labels = originals[index % len(originals)]
            for kind in ("images", "labels"):
                (directory / kind / split).mkdir(parents=True, exist_ok=True)
            (directory / f"images/{split}/{index}.jpg").write_bytes(jpeg + rng.bytes(int(rng.integers(8, 999))))
            (directory / f"labels/{split}/{index}.txt").write_text(labels)
        (directory / "classes.txt").write_text("\n".join(dataset.classes))
    return directory


def measure_dataset(data: str, weights: str) -> Result:
    """Return the wall seconds of sampling a task and of `inspect`, and the result of a run."""
    start = time.perf_counter()
    build_task(fsod.read_dataset(data), Settings.parse_values(data=data, shots=5))
    sampled = time.perf_counter()
    fsod.inspect(data, check_images=False)
    timings = {"sampling_seconds": sampled - start, "inspect_seconds": time.perf_counter() - sampled}
    return timings | fsod_runner.train(data=data, shots=5, weights=weights)


def main(dataset: Path, weights: Path, out: Path) -> None:
    """Print one row per dataset size."""
    rows = []
    for count, size_wh in ((1_000, (320, 320)), (10_000, (320, 320)), (100_000, (320, 320)), (80, (6000, 4000))):
        name = f"{count}-images-{size_wh[0]}px"
        result = run_job(
            out,
            name,
            "scale.measure_dataset",
            data=generate_dataset(dataset, out / name, count, size_wh),
            weights=weights,
        )
        seconds = [
            f"{result[key]:.1f}" for key in ("sampling_seconds", "inspect_seconds", "seconds", "evaluation_seconds")
        ]
        rows.append(
            [f"{count:,}", "{} x {}".format(*size_wh), result["images"], *seconds, round(result["peak_megabytes"])]
        )
    print(
        format_table(["Images", "Size", "Query", "Sample, s", "Inspect, s", "Train, s", "Evaluate, s", "Peak MB"], rows)
    )


if __name__ == "__main__":
    main(**vars(create_parser(__doc__, "dataset").parse_args()))
