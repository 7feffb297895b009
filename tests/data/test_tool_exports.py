import json
from contextlib import suppress

import pytest
from helpers import (
    DOG_ROW,
    FLAT_FILES,
    NAMES_YAML,
    get_only_sample,
    list_mutations,
    make_coco_json,
    make_labelme_json,
    make_noise_image,
    make_voc_xml,
    write_tree,
)
from PIL import ExifTags, Image

from fsod import InputError, read_dataset
from fsod.data.integrity import verify_images
from fsod.data.loader import read_merged_dataset

REGION = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["dog"]}
TASK = {"data": {"image": "/data/upload/1/0a1b2c3d-a.jpg"}, "annotations": [{"result": [{"id": "r", "value": REGION}]}]}
TRACK = '<track label="dog" {}><box frame="0" xtl="16" ytl="12" xbr="48" ybr="36"/><box frame="1" outside="1"/></track>'
NEGATIVES = {
    "labelme": {"b.json": make_labelme_json("b.jpg", [])},
    "label-studio": {"x.json": json.dumps([{"data": {"image": "b.jpg"}, "annotations": [{"result": []}]}])},
    "voc": {"b.xml": make_voc_xml("b.jpg", [])},
}


@pytest.mark.parametrize("format_name", NEGATIVES)
@pytest.mark.parametrize(("class_list", "unannotated"), [({}, set()), ({"classes.txt": "dog"}, {0})])
def test_only_a_class_list_makes_a_class_unannotated(tmp_path, format_name, class_list, unannotated):
    labelled = write_tree(tmp_path / "labelled", FLAT_FILES | {"a.txt": DOG_ROW})
    negatives = write_tree(tmp_path / "negatives", {"b.jpg": None} | NEGATIVES[format_name] | class_list)
    assert read_merged_dataset([labelled, negatives]).samples[1].unannotated_labels == unannotated


def test_listed_image_without_label_file_is_background(tmp_path):
    files = {f"images/train/{stem}.jpg": None for stem in "abc"} | {
        f"labels/train/{stem}.txt": DOG_ROW for stem in "ab"
    }
    files |= {"train.txt": "".join(f"data/images/train/{stem}.jpg\n" for stem in "abc")}
    dataset = read_dataset(write_tree(tmp_path, files | {"data.yaml": NAMES_YAML + "train: train.txt"}))
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 1, 0]


def test_cvat_video_frames_without_objects_are_background(tmp_path):
    files = {f"images/frame_{index:06d}.PNG": None for index in range(3)}
    dataset = read_dataset(write_tree(tmp_path, files | {"a.xml": f"<annotations>{TRACK.format('')}</annotations>"}))
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0, 0]


def test_cvat_tracks_follow_their_subset(tmp_path):
    counts = {"Train": 3, "Test": 2}
    files = {f"images/{name}/frame_{index:06d}.PNG": None for name in counts for index in range(counts[name])}
    tracks = "".join(TRACK.format(f'subset="{name}"') for name in counts)
    dataset = read_dataset(write_tree(tmp_path, files | {"a.xml": f"<annotations>{tracks}</annotations>"}))
    box_counts = {name: [len(sample.boxes) for sample in samples] for name, samples in dataset.splits.items()}
    assert box_counts == {"train": [1, 0, 0], "test": [1, 0]}


def test_labelme_reserved_labels_are_not_classes(tmp_path):
    document = make_labelme_json(labels=["dog", "_background_", "__ignore__"])
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.json": document}))
    assert dataset.classes == ["dog"]
    assert dataset.warning_counts.total() == 2


@pytest.mark.parametrize("key", ["labels", "polygonlabels", "rectanglelabels"])
def test_label_studio_json_min_is_named(tmp_path, key):
    tasks = [{"image": "a.jpg", "label": [{"x": 1, "original_width": 64, key: ["dog"]}]}]
    with pytest.raises(InputError, match=r"JSON-MIN.*export it as JSON$"):
        read_dataset(write_tree(tmp_path, {"a.jpg": None, "x.json": json.dumps(tasks)}))


@pytest.mark.parametrize("repeat", [TASK, TASK | {"annotations": []}])
def test_repeated_label_studio_task_is_read_once(tmp_path, repeat):
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "x.json": json.dumps([TASK, repeat])}))
    assert len(get_only_sample(dataset).boxes) == 1


@pytest.mark.parametrize(
    ("info", "bbox", "expected"),
    [
        ({"contributor": "Label Studio"}, [12, 16, 12, 16], (0.25, 0.25, 0.5, 0.5)),
        ({}, [12, 32, 12, 32], (0.25, 0.5, 0.5, 1)),
    ],
    ids=["named tool", "box fits only the oriented size"],
)
def test_coco_file_with_stored_size_and_oriented_boxes(tmp_path, info, bbox, expected):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    make_noise_image(0).save(tmp_path / "a.jpg", exif=exif)
    write_tree(tmp_path, {"result.json": make_coco_json(annotation={"bbox": bbox}, info=info)})
    (sample,), _ = verify_images(read_dataset(tmp_path).samples)
    assert sample.boxes[0].corners == pytest.approx(expected)


@pytest.mark.parametrize(
    "document", [make_labelme_json(), [TASK], make_coco_json()], ids=["labelme", "label-studio", "coco"]
)
def test_any_wrong_value_is_an_input_error(tmp_path, document):
    write_tree(tmp_path, {"a.jpg": None})
    for mutated in list_mutations(document):
        (tmp_path / "a.json").write_text(json.dumps(mutated))
        with suppress(InputError):
            assert all(
                0 <= edge <= 1
                for sample in read_dataset(tmp_path).samples
                for box in sample.boxes
                for edge in box.corners
            )


def test_bug_in_reader_is_not_reported_as_bad_input(tmp_path, monkeypatch):
    monkeypatch.setattr("fsod.data.formats.labelme.get_polygon_bounds", None)
    with pytest.raises(TypeError):
        read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.json": make_labelme_json()}))
