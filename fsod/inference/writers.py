"""The output files of `fsod predict`."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fsod.data.formats.yolo_labels import write_class_names, write_labels
from fsod.media.frame import Frame
from fsod.media.video_writer import VideoWriter
from fsod.records.run import PREDICTIONS_FILE
from fsod.structures.detections import Detections


class LabelWriter:
    """Writes `classes.txt`, and YOLO label files in `labels/`."""

    def __init__(self, directory: Path, classes: list[str]) -> None:
        self._directory = directory
        self._unique_classes = list(dict.fromkeys(classes))  # with `keep_coco`, both models may have a class
        self._label_map = np.array([self._unique_classes.index(name) for name in classes])
        write_class_names(directory / "classes.txt", self._unique_classes)

    def write_labels(self, name: str, detections: Detections) -> None:
        """Write `labels/NAME.txt`."""
        annotations = detections.remap_labels(self._label_map, self._unique_classes).to_annotations()
        write_labels(self._directory / "labels" / f"{name}.txt", annotations)


class ImageResultWriter:
    """Writes one JSON list for all images and, optionally, a preview and YOLO labels for each."""

    def __init__(
        self, directory: Path, output_names: dict[str, str], has_previews: bool, label_writer: LabelWriter | None
    ) -> None:
        self._directory, self._output_names = directory, output_names
        self._has_previews, self._label_writer = has_previews, label_writer
        self._json_file, self._separator = (directory / PREDICTIONS_FILE).open("w"), ""
        self._json_file.write("[")

    def write_files(self, detections: Detections) -> None:
        """Write the image's preview and labels. This method is thread-safe."""
        name = self._output_names[str(detections.source)]
        if self._has_previews:
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            detections.draw().save(self._directory / f"{name}.jpg", quality=90)
        if self._label_writer:
            self._label_writer.write_labels(name, detections)

    def append_json(self, detections: Detections) -> None:
        """Append the image's entry to `predictions.json`."""
        self._json_file.write(f"{self._separator}\n{json.dumps(detections.to_dict())}")
        self._separator = ","

    def close(self) -> None:
        """Terminate the JSON list."""
        self._json_file.write("\n]\n")
        self._json_file.close()


class VideoResultWriter:
    """Writes one line of `NAME.jsonl` per frame, as it arrives, and optionally an annotated `NAME.mp4` and labels."""

    def __init__(self, directory: Path, name: str, has_preview: bool, label_writer: LabelWriter | None) -> None:
        self._stem = directory / name
        self._name = name
        self._has_preview = has_preview
        self._label_writer = label_writer
        self._stack, self._is_open = ExitStack(), False

    def write_frame(self, frame: Frame, detections: Detections) -> None:
        """Append one frame. The first creates the files."""
        if not self._is_open:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            self._jsonl_file = self._stack.enter_context(open(f"{self._stem}.jsonl", "w", buffering=1))  # noqa: SIM115
            if self._has_preview:
                self._video = VideoWriter(Path(f"{self._stem}.mp4"), detections.size_wh)
                self._stack.callback(self._video.close)
            self._is_open = True
        self._jsonl_file.write(json.dumps(detections.to_dict()) + "\n")
        if self._label_writer:
            self._label_writer.write_labels(f"{self._name}/{frame.index:06d}", detections)
        if self._has_preview:
            self._video.write_frame(detections.draw(frame), frame.seconds)

    def close(self) -> None:
        """Finalize the files."""
        self._stack.close()
