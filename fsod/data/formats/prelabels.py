"""Writing a model's detections as pre-labels, and finding those that nobody has reviewed.

Only formats that hold that state inside each file are written. A LabelMe file has the flag `reviewed`, and a Label
Studio task has `predictions`, which become `annotations` when they are submitted.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from fsod.media.sources import FileListing
from fsod.records.migrations import find_format_2_prelabels, is_format_2_prelabel
from fsod.structures.detections import Detections
from fsod.utils.files import MAX_INDEX_FILE_BYTES, read_bytes, read_json

REVIEWED_FLAG = "reviewed"
_UNSET_FLAG = re.compile(rb'"%s"\s*:\s*false' % REVIEWED_FLAG.encode())


def write_prelabels(
    directory_name: str, image_paths: Sequence[Path], predictions: Sequence[Detections], classes: list[str]
) -> None:
    """Write pre-labels beside images of one directory, which will be renamed to `directory_name`."""
    label_studio_tasks = []
    for path, detections in zip(image_paths, predictions, strict=True):
        path.with_suffix(".json").write_text(json.dumps(_to_labelme(path.name, detections), indent=2))
        label_studio_tasks.append(_to_label_studio_task(f"{directory_name}/{path.name}", detections))
    (import_directory := image_paths[0].with_name("import")).mkdir()
    (import_directory / "label-studio.json").write_text(json.dumps(label_studio_tasks, indent=1))
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in classes)
    config = '<View>\n  <Image name="image" value="$image"/>\n'
    config += f'  <RectangleLabels name="label" toName="image">\n{labels}  </RectangleLabels>\n</View>\n'
    (import_directory / "label-studio-config.xml").write_text(config, "utf-8")


def find_unreviewed_files(listing: FileListing) -> set[str]:
    """Return the annotation files that hold a model's detections, and that nobody has accepted."""
    unreviewed, format_2_paths = set(), []
    for path in listing.by_suffix[".json"]:
        content = read_bytes(path, MAX_INDEX_FILE_BYTES)
        if is_format_2_prelabel(content):
            format_2_paths.append(path)
        elif _UNSET_FLAG.search(content):
            match read_json(path):
                case {"flags": {"reviewed": False}, "shapes": _}:
                    unreviewed.add(path)
    return unreviewed | find_format_2_prelabels(format_2_paths, listing.by_suffix[".txt"])


def _to_labelme(file_name: str, detections: Detections) -> dict[str, Any]:
    """LabelMe requires rectangles with two corners, and X-AnyLabeling accepts them."""
    shapes: list[dict[str, Any]] = [
        {
            "label": name,
            "points": [[left, top], [right, bottom]],
            "group_id": None,
            "shape_type": "rectangle",
            "flags": {},
        }
        for name, _, (left, top, right, bottom), _ in detections
    ]
    width, height = detections.size_wh
    image_fields = {"imagePath": file_name, "imageData": None, "imageHeight": height, "imageWidth": width}
    return {"version": "5.4.1", "flags": {REVIEWED_FLAG: False}, "shapes": shapes} | image_fields


def _to_label_studio_task(local_path: str, detections: Detections) -> dict[str, Any]:
    width, height = detections.size_wh
    common = {"type": "rectanglelabels", "from_name": "label", "to_name": "image"}
    results = []
    for index, (detection, percents) in enumerate(zip(detections, 100 * detections.normalized_xyxy, strict=True)):
        left, top, right, bottom = percents.tolist()
        value = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
        region = {"id": f"box{index}", "score": detection.score, "original_width": width, "original_height": height}
        results.append(common | region | {"value": value | {"rectanglelabels": [detection.name]}})
    return {"data": {"image": f"/data/local-files/?d={quote(local_path)}"}, "predictions": [{"result": results}]}
