"""Both kinds of error of scene grouping, and the cost of `inspect` on many video frames.

The ground truth is the video of each frame: in `fire` it is in the file names, and the clips are sampled here and
model-labelled by the COCO weights.
"""

import argparse
import hashlib
import re
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import fsod
from benchmarks.jobs import PAPER_DATASET, SUITE, format_table
from fsod.data.scenes import find_scenes
from fsod.data.similarity import THUMBNAIL_PX, ThumbnailCache
from fsod.media.sources import expand_sources
from fsod.media.video import VideoReader
from fsod.structures.dataset import Sample

NAME_FORMATS = ("clip_{video}/{index:04d}.jpg", "{video}_{index:04d}.jpg", "{video}.mp4_frames/frame_{index:04d}.jpg")
FRAME_COUNT = 15


def find_scene_ids(samples: list[Sample], names: list[str] | None = None) -> np.ndarray:
    """Return each sample's scene id under the file names `names`, by default meaningless ones."""
    names = names or [f"{hashlib.sha256(sample.name.encode()).hexdigest()}x.jpg" for sample in samples]
    with tempfile.TemporaryDirectory() as directory:
        links = [
            replace(sample, path=f"{directory}/{name}", name=name) for sample, name in zip(samples, names, strict=True)
        ]
        for sample, link in zip(samples, links, strict=True):
            Path(link.path).parent.mkdir(exist_ok=True)
            Path(link.path).symlink_to(sample.path)
        scene_ids = find_scenes(links, ThumbnailCache()).ids
    return np.array([scene_ids[link.path] for link in links])


def compute_pair_errors(scene_ids: np.ndarray, video_names: list[str]) -> list[str]:
    """Return the percentage of pairs from one video that are separated, and of pairs from two that are grouped."""
    videos, is_pair = np.array(video_names), ~np.eye(len(video_names), dtype=bool)
    is_same_scene, is_same_video = scene_ids[:, None] == scene_ids, videos[:, None] == videos
    return [f"{1 - is_same_scene[is_same_video & is_pair].mean():.0%}", f"{is_same_scene[~is_same_video].mean():.1%}"]


def label_frames(model: fsod.Model, video: str, indices: list[int], directory: str) -> list[Sample]:
    """Write some frames of a video, and return them with the model's detections as boxes."""
    samples = []
    for frame in (frame for frame in VideoReader(video) if frame.index in indices):
        name = f"{Path(video).stem}-{frame.index}.jpg"
        Image.fromarray(frame.get_values(False)).save(path := f"{directory}/{name}", quality=90)
        samples.append(Sample(path, name, tuple(model.predict(path, 0.4)[0].to_annotations())))
    return samples


def measure_clips(videos: list[str], weights: Path) -> tuple[list[list[object]], list[list[object]]]:
    """Return the pair errors for four frames of each clip under each naming, and the scene counts within each clip."""
    model, mixed, count_rows = fsod.load(weights), [], []
    with tempfile.TemporaryDirectory() as directory:
        for video in videos:
            length = sum(1 for _ in VideoReader(video))
            spread = label_frames(model, video, np.linspace(0, length - 1, FRAME_COUNT, dtype=int).tolist(), directory)
            consecutive = label_frames(model, video, list(range(length // 2, length // 2 + FRAME_COUNT)), directory)
            counts = (
                len(set(find_scene_ids(frames, [frame.name for frame in frames]))) for frames in (spread, consecutive)
            )
            count_rows.append([Path(video).stem, *counts])
            mixed += spread[1::4]
        video_names, _, indices = zip(*(Path(sample.name).stem.rpartition("-") for sample in mixed), strict=True)
        error_rows: list[list[object]] = []
        for name_format in (None, *NAME_FORMATS):
            fields = zip(video_names, map(int, indices), strict=True)
            names = [name_format.format(video=video, index=index) for video, index in fields] if name_format else None
            errors = compute_pair_errors(find_scene_ids(mixed, names), list(video_names))
            error_rows.append([f"{len(videos)} clips, {name_format or 'names hidden'}", *errors])
    return error_rows, count_rows


def measure_fire(samples: list[Sample]) -> list[list[object]]:
    """Return the pair errors of the frames whose names identify their video."""
    video_names = {sample: match[1] for sample in samples if (match := re.search(r"([^/]+_mp4)-\d", sample.name))}
    is_frame, file_names = [sample in video_names for sample in samples], [Path(sample.name).name for sample in samples]
    return [
        [f"fire, {title}", *compute_pair_errors(find_scene_ids(samples, names)[is_frame], list(video_names.values()))]
        for title, names in (("names hidden", None), ("its own names", file_names))
    ]


def time_inspect(samples: list[Sample], count: int) -> str:
    """Return the CPU time of `inspect` and of decoding alone, on sequences of 100 frames that pan across an image."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "classes.txt").write_text("a")
        for index in range(count):
            if (shift_px := index % 100) == 0:
                pixels = cv2.resize(np.asarray(cv2.imread(samples[index // 100 % len(samples)].path)), (740, 480))
            cv2.imwrite(
                f"{directory}/{index}.jpg", pixels[:, shift_px : shift_px + 640], [cv2.IMWRITE_JPEG_QUALITY, 85]
            )
            Path(directory, f"{index}.txt").write_text(f"0 {0.5 - shift_px / 640} 0.5 0.2 0.2")
        start = time.process_time()
        for index in range(count):
            with Image.open(f"{directory}/{index}.jpg") as image:
                image.draft("RGB", (THUMBNAIL_PX, THUMBNAIL_PX))
                image.load()
        decoded = time.process_time()
        fsod.inspect(directory)
        inspect_seconds = time.process_time() - decoded
    return f"{count} frames: {decoded - start:.1f} s to decode at 1/8 size, {inspect_seconds:.1f} s to inspect"


def main(datasets: Path, videos: Path, weights: Path, frames: int) -> None:
    """Print the scene counts, the error rates and the timing."""
    samples = {name: fsod.read_dataset(datasets / name).samples for name in SUITE}
    rows = []
    for name in SUITE:
        sizes = Counter(find_scene_ids(samples[name]).tolist())
        named_count = len(set(find_scenes(samples[name], ThumbnailCache()).ids.values()))
        rows.append([name, sizes.total(), named_count, len(sizes), max(sizes.values())])
    print(format_table(["Dataset", "Images", "Scenes", "With names hidden", "Largest"], rows))
    error_rows, count_rows = measure_clips(expand_sources(videos).paths, weights)
    print(
        format_table(
            ["Frames", "One video, separated", "Two videos, grouped"], measure_fire(samples["fire"]) + error_rows
        )
    )
    print(format_table(["Clip", f"Scenes in {FRAME_COUNT} spread frames", "In consecutive frames"], count_rows))
    print(time_inspect(samples[PAPER_DATASET], frames))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("datasets", "videos", "weights"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--frames", type=int, default=10_000)
    main(**vars(parser.parse_args()))
