import pytest
from helpers import DOG_BOX, DOG_ROW, NAMES_YAML, SPLIT_FILES, get_names, make_coco_json, make_voc_xml, write_tree

import fsod
from fsod import read_dataset

VOC_XML = make_voc_xml()
ROBOFLOW_FILES = {
    "train/images/a.jpg": None,
    "train/labels/a.txt": DOG_ROW,
    "valid/images/b.jpg": None,
    "valid/labels/b.txt": DOG_ROW,
}
LAYOUTS = {
    "roboflow": ROBOFLOW_FILES
    | {"data.yaml": NAMES_YAML + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
    "root directory in the path": ROBOFLOW_FILES
    | {"data.yaml": NAMES_YAML + "train: set-2/train/images\nval: set-2/valid/images"},
    "windows": ROBOFLOW_FILES
    | {"data.yaml": NAMES_YAML + "train: C:\\Users\\me\\set\\train\\images\nval: D:\\set\\valid\\images"},
    "colab": SPLIT_FILES
    | {"data.yaml": NAMES_YAML + "path: /content/set\ntrain: images/train\nval: /content/set/images/val"},
    "mapping": SPLIT_FILES
    | {"d.yml": "path: .\ntrain: [images/train]\nval: images/val\ntest:\nnames: {1: dog, 0: cat}"},
    "yaml in a subdirectory": SPLIT_FILES
    | {"cfg/d.yaml": NAMES_YAML + "path: ..\ntrain: images/train\nval: images/val"},
    "no yaml": SPLIT_FILES | {"classes.txt": "cat\ndog"},
    "wrapped by a zip": {f"set/{name}": content for name, content in SPLIT_FILES.items()}
    | {"set/classes.txt": "cat\ndog"},
    "list files": {
        **{"images/a.jpg": None, "images/b.jpg": None, "images/unlisted.jpg": None, "labels/unlisted.txt": DOG_ROW},
        **{
            "labels/a.txt": DOG_ROW,
            "labels/b.txt": DOG_ROW,
            "train.txt": "./images/a.jpg\n",
            "val.txt": "/Users/me/images/b.jpg",
        },
        "data.yaml": NAMES_YAML + "train: train.txt\nval: val.txt",
    },
    "cvat yolo 1.1": {
        **{"obj.names": "cat\ndog\n", "obj.data": "classes = 2", "Train.txt": "data/obj_Train_data/a.jpg\n"},
        **{
            "obj_Train_data/a.jpg": None,
            "obj_Train_data/a.txt": DOG_ROW,
            "Validation.txt": "data/obj_Validation_data/b.jpg",
        },
        **{"obj_Validation_data/b.jpg": None, "obj_Validation_data/b.txt": DOG_ROW},
    },
    "roboflow darknet": {
        **{"train/a.jpg": None, "train/a.txt": DOG_ROW, "train/_darknet.labels": "cat\ndog"},
        **{"valid/b.jpg": None, "valid/b.txt": DOG_ROW, "valid/_darknet.labels": "cat\ndog"},
    },
    "coco 2017": {
        **{"train2017/a.jpg": None, "annotations/instances_train2017.json": make_coco_json()},
        **{"val2017/b.jpg": None, "annotations/instances_val2017.json": make_coco_json("b.jpg")},
        "annotations/captions_val2017.json": {"images": [], "annotations": []},
    },
    "cvat coco with one name in two subsets": {
        **{"images/Train/a.jpg": None, "annotations/instances_Train.json": make_coco_json()},
        **{"images/Validation/a.jpg": None, "annotations/instances_Validation.json": make_coco_json()},
    },
    "cvat voc": {
        **{
            "JPEGImages/a.jpg": None,
            "JPEGImages/b.jpg": None,
            "Annotations/a.xml": VOC_XML,
            "Annotations/b.xml": VOC_XML,
        },
        **{"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n", "ImageSets/Main/dog_val.txt": "b 1\n"},
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\ndog:4,5,6::\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_train_and_val_splits(tmp_path, layout):
    dataset = read_dataset(write_tree(tmp_path, LAYOUTS[layout]))
    assert dataset.classes == ["cat", "dog"]
    assert {name: [sample.boxes[0] for sample in split] for name, split in dataset.splits.items()} == {
        "train": [DOG_BOX],
        "val": [DOG_BOX],
    }
    assert dataset.splits["train"][0].path != dataset.splits["val"][0].path


@pytest.mark.parametrize(
    ("name", "format_name", "box_count"),
    [
        ("layouts/roboflow-coco", "coco", 8),
        ("layouts/cvat-coco", "coco", 29),
        ("layouts/cvat-coco/annotations/instances_default.json", "coco", 29),
        ("layouts/labelstudio-yolo", "yolo", 6),
        ("layouts/labelimg-voc", "voc", 9),
        ("layouts/yolo-polygon/data.yaml", "yolo", 14),
        ("datasets/construction-safety", "yolo", 3730),
        ("datasets/fire", "yolo", 512),
        ("datasets/ppe", "yolo", 1411),
    ],
)
def test_real_export_is_read_completely(shared, name, format_name, box_count):
    result = fsod.inspect(shared / name, check_images="layouts" in name)
    assert result.format == format_name
    assert not result.problems
    assert sum(sum(split.boxes.values()) for split in result.splits.values()) == box_count
    assert not result.duplicates or "fire" in name  # it has frames of static videos


def test_relative_parent_path_resolves_inside_export(tmp_path):
    write_tree(tmp_path, {"train/images/decoy.jpg": None})
    dataset = read_dataset(write_tree(tmp_path / "export", LAYOUTS["roboflow"]))
    assert get_names(dataset.splits["train"]) == ["train/images/a.jpg"]


def test_voc_image_sets_distinguish_subdirectories(tmp_path):
    files = {
        "JPEGImages/a/f.jpg": None,
        "JPEGImages/b/f.jpg": None,
        "Annotations/a/f.xml": VOC_XML,
        "Annotations/b/f.xml": VOC_XML,
    }
    dataset = read_dataset(
        write_tree(tmp_path, files | {"ImageSets/Main/Train.txt": "a/f", "ImageSets/Main/Validation.txt": "b\\f.jpg"})
    )
    assert get_names(dataset.splits["train"]) == ["JPEGImages/a/f.jpg"]
    assert get_names(dataset.splits["val"]) == ["JPEGImages/b/f.jpg"]


def test_unknown_subset_is_added_to_train_split(tmp_path):
    files = {"images/v2/images/c.jpg": None, "labels/v2/images/c.txt": DOG_ROW, "v2.txt": "data/images/v2/images/c.jpg"}
    files["d.yaml"] = NAMES_YAML + "train: images/train\nval: images/val\nv2: v2.txt"
    assert [
        len(sample.boxes) for sample in read_dataset(write_tree(tmp_path, SPLIT_FILES | files)).splits["train"]
    ] == [1, 1]
