"""Builders and assertions that several test modules share."""

import json
import os
import subprocess
import sys
import time
from fractions import Fraction
from html.parser import HTMLParser
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fsod.config.settings import Settings
from fsod.data.task import build_task
from fsod.structures.boxes import Box
from fsod.structures.dataset import Dataset, GroundTruth, Sample
from fsod.structures.detections import Detections
from fsod.structures.task import Task
from fsod.training.presets import build_recipe

ROOT = Path(__file__).resolve().parents[1]
FSOD_COMMAND = [sys.executable, "-m", "fsod"]
MALICIOUS_NAMES = ["<img src=x onerror=document.title=1>", "=cmd|$\\frac$", "</table><script>document.title=1</script>"]
STUDY_GRID = {"shots": [1, 2], "strategies": ["det", "head"], "select": ["last"], "tasks": 1, "epochs": 2, "imgsz": 64}
STUDY_FLAGS = "--shots 1,2 --strategies det,head --select last --tasks 1 --epochs 2 --imgsz 64".split()  # noqa: SIM905

# One annotation in several formats: a dog (label 1) in the central quarter of a 64 x 48 image.
DOG_BOX = pytest.approx((1, 0.25, 0.25, 0.75, 0.75, False))
DOG_ROW, NAMES_YAML = "1 0.5 0.5 0.5 0.5\n", "names: [cat, dog]\n"
FLAT_FILES = {"classes.txt": "cat\ndog\n", "a.jpg": None}
SPLIT_FILES = {
    "images/train/a.jpg": None,
    "labels/train/a.txt": DOG_ROW,
    "images/val/b.jpg": None,
    "labels/val/b.txt": DOG_ROW,
}


def require_package(package):
    """Return a mark that skips a test without `package`, except under CI, where all extras are installed."""
    return pytest.mark.skipif(find_spec(package) is None and os.environ.get("CI") != "true", reason=f"needs {package}")


def skip_or_fail(reason):
    """Skip a test whose prerequisite is missing, or fail it under CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def run_python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def make_noise_image(seed, size_wh=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size_wh[::-1], 3), np.uint8))


def write_tree(root, files):
    """Write path -> content. A dict is written as JSON, and None as a unique image."""
    for index, (name, content) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            make_noise_image(index).save(path)
        else:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_video(
    path, images, codec="libx264", fps=10, pix_fmt="yuv420p", timestamps=None, matrix=None, audio_seconds=0, **options
):
    """Encode RGB or 16-bit gray arrays, or image files. `timestamps` are in frames, and `options` are the encoder's."""
    arrays = [image if isinstance(image, np.ndarray) else np.asarray(Image.open(image)) for image in images]
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, Fraction(fps), options={"g": "10"} | options)
        encoder = stream.codec_context
        encoder.height, encoder.width = arrays[0].shape[:2]
        encoder.pix_fmt = pix_fmt
        if matrix:
            stream.set_display_matrix(matrix)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for array, timestamp in zip(arrays, timestamps or range(len(arrays)), strict=True):
            frame = av.VideoFrame.from_ndarray(array, "rgb24" if array.ndim == 3 else "gray16le")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux(audio.encode(sound) + audio.encode())
    return path


def make_moving_frames(count, size_wh=(96, 64)):
    """Return frames of a texture that scrolls by two pixels each."""
    texture = np.asarray(make_noise_image(0, (size_wh[0] // 4, size_wh[1] // 4)).resize(size_wh))
    return [np.roll(texture, 2 * index, axis=1) for index in range(count)]


def make_labelme_json(file_name="a.jpg", labels=("dog",), **overrides):
    shapes = [{"label": label, "points": [[16, 12], [48, 36]], "shape_type": "rectangle"} for label in labels]
    return {"shapes": shapes, "imagePath": file_name, "imageWidth": 64, "imageHeight": 48} | overrides


def read_tree(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def edit_json(path, mutate):
    document = json.loads(path.read_text())
    mutate(document)
    path.write_text(json.dumps(document))


def list_mutations(value):
    """Yield copies of a JSON value in which one entry is missing, or has another type."""
    yield from (None, "x", -1, [], {}, [[]])
    if isinstance(value, dict):
        for key, item in value.items():
            yield {name: value[name] for name in value if name != key}
            yield from (value | {key: mutated} for mutated in list_mutations(item))
    elif isinstance(value, list) and value:
        yield from ([mutated, *value[1:]] for mutated in list_mutations(value[0]))


def make_voc_xml(file_name="a.jpg", objects=(("dog", (16, 12, 48, 36)),), size_wh=(64, 48)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    body = "".join(
        f"<object><name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>" for name, box in objects
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*size_wh)
    return f"<annotation><filename>{file_name}</filename>{size}{body}</annotation>"


def make_coco_json(file_name="a.jpg", image=(), annotation=(), **overrides):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 64, "height": 48} | dict(image)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 2, "bbox": [16, 12, 32, 24]} | dict(annotation)],
    } | overrides


def get_only_sample(dataset):
    (sample,) = dataset.samples
    return sample


def get_names(samples):
    return [sample.name for sample in samples]


def make_dataset(label_sets, class_count):
    """Return a dataset without image files, with one training sample per set of labels."""

    def make_sample(name, labels):
        return Sample(f"/absent/{name}.jpg", f"{name}.jpg", tuple(Box(label, 0, 0, 1, 1) for label in labels))

    splits = {
        "train": [make_sample(index, labels) for index, labels in enumerate(label_sets)],
        "test": [make_sample("query", [0])],
    }
    return Dataset(Path("/absent"), "yolo", list("abcdef"[:class_count]), splits)


def sample_task(dataset, shots, seed=0, **options):
    return build_task(dataset, Settings.parse_values(data=dataset.root, shots=shots, seed=seed, **options))


def make_support(count, side=0.2, size_wh=(4000, 3000)):
    return [Sample("", "", (Box(0, 0, 0, side, side),), size_wh)] * count


def make_recipe(support, class_count=5, **options):
    settings = Settings.parse_values(**{"data": ".", "shots": 5, "strategy": "head"} | options)
    return build_recipe(settings, Task(list("abcde"[:class_count]), support), from_scratch=False)


def make_ground_truth(boxes_by_image):
    """Return 100 x 100 images with the classes a and b."""
    return GroundTruth(
        ["a", "b"], [Sample("", f"{index}.jpg", tuple(boxes), (100, 100)) for index, boxes in enumerate(boxes_by_image)]
    )


def make_detections(rows):
    """Return the detections of a 100 x 100 image from (left, top, width, height, score, label) rows."""
    table = np.array(sorted(rows, key=lambda row: -row[4]), float).reshape(-1, 6)
    boxes_xyxy = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]])
    return Detections(
        (100, 100), boxes_xyxy, table[:, 4], table[:, 5].astype(int), ["a", "b"], np.ones(len(table), bool)
    )


def simulate_predictions(seed, image_count):
    """Return two objects per image, with 80% recall and false positives that mostly have lower scores."""
    rng, predictions = np.random.default_rng(seed), []
    for _ in range(image_count):
        rows = []
        for label, corner in enumerate((10, 60)):
            if rng.random() < 0.8:
                rows.append([*rng.normal(corner, 1.5, 2), 20, 20, rng.beta(4, 3), label])
            rows.append([10, 60, 20, 20, rng.beta(1.5, 5), label])
        predictions.append(make_detections(rows))
    return make_ground_truth([(Box(0, 0.1, 0.1, 0.3, 0.3), Box(1, 0.6, 0.6, 0.8, 0.8))] * image_count), predictions


def get_check_names(audit, status):
    return {check.name for check in audit.checks if check.status == status}


class ParsedPage(HTMLParser):
    """The tags, `src` and `href` values, and text nodes of an HTML page."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)
