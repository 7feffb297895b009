"""Two possible causes of the gap to the paper's mAP at K = 5 and 10: rotated training images, and a larger batch."""

import logging
import shutil
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

import fsod
from benchmarks.jobs import create_parser, format_table
from fsod.config.preprocess import PreprocessConfig
from fsod.data.formats.yolo_labels import write_labels
from fsod.media.image import read_image
from fsod.reports.aggregation import Measure, group_trials, read_results
from fsod.structures.boxes import Box
from fsod.studies.manifest import read_manifest
from fsod.utils.atomic import write_atomically

MAX_ROTATION_DEGREES = 15
TASK_COUNT_BY_SHOTS = {5: 3, 10: 1}


def rotate_sample(pixels: np.ndarray, boxes: tuple[Box, ...], degrees: float) -> tuple[np.ndarray, list[Box]]:
    """Return the rotated image and boxes. A new box encloses the rotated corners, so it is larger than the object."""
    height, width = pixels.shape[:2]
    matrix, rotated_boxes = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), []
    for box in boxes:
        corners = [[x * width, y * height, 1] for x in (box.left, box.right) for y in (box.top, box.bottom)]
        points = (corners @ matrix.T / (width, height)).clip(0, 1)
        if np.ptp(points, axis=0).min() > 0.002:
            rotated_boxes.append(Box(box.label, *points.min(0), *points.max(0)))
    return cv2.warpAffine(pixels, matrix, (width, height)), rotated_boxes


def write_rotated_dataset(source: Path, directory: Path) -> Path:
    """Copy a Roboflow YOLO export, and rotate its training images. Each seed still samples the same file names."""
    if not directory.exists():
        rng = np.random.default_rng(0)
        with write_atomically(directory, is_directory=True) as staging_directory:
            for path in filter(Path.is_file, source.rglob("*")):
                (staging_directory / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staging_directory / path.relative_to(source))
            for sample in fsod.read_dataset(source).splits["train"]:
                degrees = rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES)
                pixels, boxes = rotate_sample(read_image(sample.path, PreprocessConfig(640))[0], sample.boxes, degrees)
                Image.fromarray(pixels).save(staging_directory / sample.name, quality=92)
                write_labels(
                    (staging_directory / sample.name.replace("/images/", "/labels/")).with_suffix(".txt"), boxes
                )
    return directory


def main(dataset: Path, weights: Path, out: Path) -> None:
    """Print the mAP of each variant."""
    variants: dict[str, dict[str, Any]] = {
        "batch-32": {"data": dataset, "batch": 32},
        "rotated": {"data": write_rotated_dataset(dataset, out / "rotated-data")},
    }
    rows = []
    for name, options in variants.items():
        options |= {"weights": weights, "recipes": ["paper"], "strategies": ["head"], "select": ["last"]}
        for shots, task_count in TASK_COUNT_BY_SHOTS.items():
            fsod.study(out=out / name, shots=[shots], tasks=task_count, **options)
        for group in group_trials(read_results(out / name, read_manifest(out / name))[0]):
            rows.append([name, group.shots, len(group.results), f"{group.compute_statistics(Measure.MAP):.1f}"])
    print(format_table(["Variant", "K", "Tasks", "mAP"], rows))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(**vars(create_parser(__doc__, "dataset").parse_args()))
