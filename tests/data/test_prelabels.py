import hashlib
import json
import shutil

import pytest
from helpers import DOG_ROW, edit_json, get_names, make_detections, write_tree

from fsod import InputError, read_dataset
from fsod.data.formats.prelabels import write_prelabels

FORMAT_2_ROW = "1 0.500000 0.500000 0.500000 0.500000\n"


@pytest.fixture
def prelabelled(tmp_path):
    directory = write_tree(tmp_path / "next", {"a.jpg": None, "b.jpg": None, "classes.txt": "a\nb"})
    detections = make_detections([(10, 10, 20, 20, 0.9, 1)])
    write_prelabels("next", sorted(directory.glob("*.jpg")), [detections] * 2, ["a", "b"])
    return directory


@pytest.fixture
def format_2_prelabelled(tmp_path):
    """The files that release 0.2.0's `suggest --model --out` wrote."""
    files = {"classes.txt": "cat\ndog"}
    for stem in "ab":
        shape = {"label": "dog", "points": [[16.0, 12.0], [48.0, 36.0]], "group_id": None, "shape_type": "rectangle"}
        document = {"version": "5.4.1", "flags": {}, "shapes": [shape | {"flags": {}}], "imagePath": f"{stem}.jpg"}
        document |= {"imageData": None, "imageHeight": 48, "imageWidth": 64}
        files |= {f"{stem}.json": json.dumps(document, indent=1), f"{stem}.txt": FORMAT_2_ROW}
    checksums = {name: hashlib.sha256(files[name].encode()).hexdigest() for name in files if name != "classes.txt"}
    files |= {".prelabels.json": {"stamp": 0, "sha256": checksums}, "a.jpg": None, "b.jpg": None}
    return write_tree(tmp_path / "next", files)


def copy_files(source, destination, patterns, get_name=lambda path: path.name):
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        write_tree(destination, {get_name(path): path.read_bytes()})
    return destination


RELOCATIONS = {
    "copy": lambda path: path.name,
    "rename": lambda path: path.name if path.stem == "classes" else f"new-{path.name}",
    "sort": lambda path: f"{'images' if path.suffix == '.jpg' else 'labels'}/{path.name}",
}


@pytest.mark.parametrize("relocation", RELOCATIONS)
@pytest.mark.parametrize("fixture_name", ["prelabelled", "format_2_prelabelled"])
@pytest.mark.parametrize("patterns", [["*.jpg", "*.json", "*.txt"], ["*.jpg", "*.json"]])
def test_copied_prelabels_stay_unreviewed(request, tmp_path, fixture_name, relocation, patterns):
    visible_patterns = [f"[!.]{pattern}" for pattern in patterns]
    copy = copy_files(
        request.getfixturevalue(fixture_name), tmp_path / "copy", visible_patterns, RELOCATIONS[relocation]
    )
    with pytest.raises(InputError, match="unreviewed pre-labels"):
        read_dataset(copy, unlabelled="background")


def test_only_json_files_hold_prelabels(prelabelled):
    assert {path.name for path in prelabelled.rglob("*") if path.suffix not in (".jpg", ".json")} == {
        "classes.txt",
        "import",
        "label-studio-config.xml",
    }


def test_accepted_prelabel_survives_copying(prelabelled, tmp_path):
    edit_json(prelabelled / "a.json", lambda document: document["flags"].update(reviewed=True))
    edit_json(prelabelled / "b.json", lambda document: document["shapes"].clear())
    dataset = read_dataset(shutil.copytree(prelabelled, tmp_path / "copy", copy_function=shutil.copyfile))
    assert get_names(dataset.samples) == ["a.jpg"]
    assert dataset.warning_counts == {"images with unreviewed pre-labels skipped": 1}


def test_only_submitted_label_studio_tasks_are_used(prelabelled):
    tasks = json.loads((prelabelled / "import/label-studio.json").read_text())
    for task, is_skipped in zip(tasks, (False, True), strict=True):
        task["annotations"] = [task["predictions"][0] | {"was_cancelled": is_skipped}]
    (prelabelled / "project-1.json").write_text(json.dumps(tasks))
    (sample,) = read_dataset(prelabelled).samples
    assert sample.boxes[0][:5] == pytest.approx((1, 0.1, 0.1, 0.3, 0.3))


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_edited_format_2_prelabel_is_used(format_2_prelabelled, suffix):
    if suffix == "txt":
        (format_2_prelabelled / "a.txt").write_text(DOG_ROW.replace("1", "0"))
    else:
        edit_json(format_2_prelabelled / "a.json", lambda document: document.update(version="7.9.1"))
    assert get_names(read_dataset(format_2_prelabelled).samples) == ["a.jpg"]


def test_format_2_manifest_identifies_prelabels_without_json_files(format_2_prelabelled):
    for path in format_2_prelabelled.glob("[ab].json"):
        path.unlink()
    with pytest.raises(InputError, match="unreviewed pre-labels"):
        read_dataset(format_2_prelabelled)
