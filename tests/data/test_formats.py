import json
import random

import numpy as np
import pytest
from helpers import (
    DOG_BOX,
    DOG_ROW,
    FLAT_FILES,
    NAMES_YAML,
    SPLIT_FILES,
    get_only_sample,
    make_coco_json,
    make_voc_xml,
    write_tree,
)

from fsod import InputError, read_dataset

VOC_XML = make_voc_xml()
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object>"
SPLIT_YAML = NAMES_YAML + "train: images/train\nval: images/val\n"
CENTER_RECTANGLE, DOG_LABEL = {"x": 25, "y": 25, "width": 50, "height": 50}, {"rectanglelabels": ["dog"]}


def make_labelme(*shapes):
    return {"shapes": shapes, "imagePath": "..\\old\\name.jpg", "imageData": None, "imageWidth": 64, "imageHeight": 48}


def make_shape(shape_type, *points, **attributes):
    return {"label": "dog", "shape_type": shape_type, "points": points} | attributes


def make_cvat_xml(body):
    labels = "<labels><label><name>cat</name></label><label><name>dog</name></label></labels>"
    return f"<annotations><meta><job>{labels}</job></meta>{body}</annotations>"


def make_cvat_image(shapes):
    return make_cvat_xml(f'<image name="a.jpg" width="64" height="48">{shapes}</image>')


def make_label_studio_json(*values, image="/data/upload/1/0a1b2c3d-a.jpg"):
    results = [{"id": "r", "original_width": 64, "original_height": 48, "value": value} for value in values]
    return json.dumps(
        [{"data": {"photo": image}, "annotations": [{"was_cancelled": True, "result": []}, {"result": results}]}]
    )


TOOL_OUTPUTS = {
    "labelme": {"a.json": make_labelme(make_shape("rectangle", (48, 36), (16, 12)), make_shape("point", (1, 1)))},
    "labelme with classes": FLAT_FILES | {"a.json": make_labelme(make_shape("rectangle", (16, 12), (48, 36)))},
    "x-anylabeling": {"a.json": make_labelme(make_shape("rectangle", (16, 12), (48, 12), (48, 36), (16, 36)))},
    "labelme group": {
        "a.json": make_labelme(
            *(make_shape("polygon", (x, y), (x + 2, y), (x, y + 2), group_id=1) for x, y in ((16, 12), (46, 34)))
        )
    },
    "cvat": {"x.xml": make_cvat_image('<box label="dog" xtl="16" ytl="12" xbr="48" ybr="36"/><tag label="cat"/>')},
    "cvat rotated": {"x.xml": make_cvat_image('<box label="dog" xtl="20" ytl="8" xbr="44" ybr="40" rotation="90"/>')},
    "cvat polygon": {"x.xml": make_cvat_image('<polygon label="dog" points="16,12;48,12;30,36"/>')},
    "cvat ellipse": {"x.xml": make_cvat_image('<ellipse label="dog" cx="32" cy="24" rx="12" ry="16" rotation="90"/>')},
    "cvat video": {
        "frame_000003.PNG": None,
        "x.xml": make_cvat_xml(
            '<track label="dog"><box frame="3" xtl="16" ytl="12" xbr="48" ybr="36"/>'
            '<box frame="4" outside="1"/></track>'
        ),
    },
    "label studio": {"x.json": make_label_studio_json(CENTER_RECTANGLE | DOG_LABEL)},
    "label studio, local files": {
        "x.json": make_label_studio_json(
            CENTER_RECTANGLE, {"labels": ["dog"]}, image="/data/local-files/?d=set%2Fa.jpg"
        )
    },
    "label studio rotated": {
        "x.json": make_label_studio_json(
            {"x": 75, "y": 25, "width": 37.5, "height": 200 / 3, "rotation": 90} | DOG_LABEL
        )
    },
    "voc rotated": {"a.xml": make_voc_xml("a.jpg", [("dog", (20, 8, 44, 40))]).replace("</object>", VOC_ROTATION)},
    "a confidence": FLAT_FILES | {"a.txt": "1 0.5 0.5 0.5 0.5 0.87"},
    "a track id": FLAT_FILES | {"a.txt": "1 0.5 0.5 0.5 0.5 3"},
    "a confidence and a track id": FLAT_FILES | {"a.txt": "1 0.5 0.5 0.5 0.5 0.87 1"},
    "decimal commas": FLAT_FILES | {"a.txt": "1 0,5 0,5 0,5 0,5"},
    "a yaml of image files": {"d.yaml": NAMES_YAML + "train: [a.jpg]", "a.txt": DOG_ROW},
    "nc beside classes.txt": FLAT_FILES | {"d.yaml": "nc: 2\ntrain: .", "a.txt": DOG_ROW},
}
FILE_VARIANTS = {
    "bom and crlf": {"classes.txt": "\ufeffcat\r\ndog\r\n\r\n", "a.jpg": None, "a.txt": "\ufeff1 0.5 0.5 0.5 0.5\r\n"},
    "tabs and blanks": FLAT_FILES | {"a.txt": "\n 1.0\t.5\t5e-1  0.5 0.5 \n\n"},
    "polygon": FLAT_FILES | {"a.txt": "1 0.25 0.25 0.75 0.3 0.5 0.75"},
    "system files": FLAT_FILES
    | {"a.txt": DOG_ROW, "._a.txt": b"\0\5", "._a.jpg": b"\0", "Thumbs.db": b"\0", "__MACOSX/a.jpg": b""},
    "a readme": FLAT_FILES | {"a.txt": DOG_ROW, "README.txt": "2 classes of pets, by me"},
    "an earlier run": FLAT_FILES
    | {"a.txt": DOG_ROW, "runs/1/run.json": "{}", "runs/1/ground_truth.json": make_coco_json()},
    "unicode names": {"classes.txt": "cat\ndog", "caf\u00e9 1.2.JPG": None, "cafe\u0301 1.2.TXT": DOG_ROW},
    "keypoints": {
        "d.yaml": NAMES_YAML + "kpt_shape: [2, 2]",
        "a.jpg": None,
        "a.txt": DOG_ROW.strip() + " 0.1 0.1 0.9 0.9",
    },
    "label studio coco": {"images/1-a.jpg": None, "result.json": make_coco_json("..\\..\\media\\upload\\1-a.jpg")},
    "string ids": {
        "a.jpg": None,
        "x.json": make_coco_json(image={"id": "1"}, annotation={"category_id": "2", "id": 0}),
    },
    "no stated size": {
        "a.jpg": None,
        "x.json": "\ufeff" + json.dumps(make_coco_json(image={"width": None, "height": 0})),
    },
    "cvat rotation": {
        "a.jpg": None,
        "x.json": make_coco_json(annotation={"bbox": [20, 8, 24, 32], "attributes": {"rotation": 90}}),
    },
    "unused parent": {
        "a.jpg": None,
        "x.json": make_coco_json(
            annotation={"category_id": 10},
            categories=[
                {"id": 10, "name": "dog", "supercategory": "pets"},
                {"id": 0, "name": "pets", "supercategory": "none"},
                {"id": 9, "name": "cat", "supercategory": "pets"},
            ],
        ),
    },
    "a box that contradicts its polygon": {
        "a.jpg": None,
        "x.json": make_coco_json(annotation={"bbox": [30, 5, 60, 12], "segmentation": [[16, 12, 48, 12, 30, 36]]}),
    },
}
ERROR_CASES = {
    "a.txt:2: class 2 is invalid; expected an integer from 0 to 1": FLAT_FILES
    | {"a.txt": DOG_ROW + "2 0.5 0.5 0.1 0.1"},
    "a.txt:1: class 0.5": FLAT_FILES | {"a.txt": "0.5 0.5 0.5 0.1 0.1"},
    "a.txt:1: 32 looks like pixels": FLAT_FILES | {"a.txt": "0 32 24 10 10"},
    "a.txt:1: expected finite numbers": FLAT_FILES | {"a.txt": "0 nan 0.5 0.1 0.1"},
    "a.txt:1: .* got 4 values": FLAT_FILES | {"a.txt": "0 0.5 0.5 0.1"},
    "a.txt:1: .* got 1 values": FLAT_FILES | {"a.txt": "0,0.5,0.5,0.1,0.1"},
    "a.txt:1: the box is outside": FLAT_FILES | {"a.txt": "0 1.4 0.5 0.2 0.1"},
    "a.txt:1: .* negative width": FLAT_FILES | {"a.txt": "0 0.5 0.5 -0.2 0.1"},
    "a.txt: not UTF-8": FLAT_FILES | {"a.txt": DOG_ROW.encode("utf-16")},
    "b.txt: no image has the same name": FLAT_FILES | {"a.txt": DOG_ROW, "b.txt": DOG_ROW},
    "matches two images": FLAT_FILES | {"a.txt": DOG_ROW, "a.png": None},
    "two different label files": {
        "classes.txt": "c\nd",
        "images/a.jpg": None,
        "images/a.txt": DOG_ROW,
        "labels/a.txt": "",
    },
    "several formats": FLAT_FILES | {"a.txt": DOG_ROW, "x.json": make_coco_json()},
    "describe the dataset differently": {
        "a.yaml": NAMES_YAML,
        "b.yaml": "names: [dog, cat]",
        "a.jpg": None,
        "a.txt": DOG_ROW,
    },
    "`nc` is 3": {"a.yaml": NAMES_YAML + "nc: 3", "a.jpg": None, "a.txt": DOG_ROW},
    "add a data.yaml, classes.txt": {"a.jpg": None, "a.txt": DOG_ROW},
    "tried .*lost/val/images$": SPLIT_FILES | {"d.yaml": NAMES_YAML + "train: images/train\nval: lost/val/images"},
    "annotation 1: there is no image with id 7": {"a.jpg": None, "x.json": make_coco_json(annotation={"image_id": 7})},
    "annotation 1: there is no category": {"a.jpg": None, "x.json": make_coco_json(annotation={"category_id": 7})},
    "class 0 has no name": {"a.jpg": None, "x.json": make_coco_json(categories=[{"id": 2, "name": None}])},
    "looks normalized": {"a.jpg": None, "x.json": make_coco_json(annotation={"bbox": [0.1, 0.1, 0.5, 0.5]})},
    "image 1: no image 'a.jpg'": {"b.jpg": None, "x.json": make_coco_json()},
    "also annotated in": {"a.jpg": None, "x.json": make_coco_json(), "y.json": make_coco_json()},
    "x.json:1: not valid JSON": {"a.jpg": None, "x.json": json.dumps(make_coco_json())[:-9]},
    "a.xml: not valid XML.*line 1": {"a.jpg": None, "a.xml": VOC_XML[:-5]},
    "a.xml: object 1: expected numbers": {"a.jpg": None, "a.xml": VOC_XML.replace(">16<", ">left<")},
    "a.xml: no image": {"b.jpg": None, "a.xml": VOC_XML},
    "no YOLO, COCO JSON, Pascal VOC": {"a.jpg": None},
    "no image in the matching directory": {
        "d.yaml": SPLIT_YAML,
        "images/train/a.jpg": None,
        "labels/train/a.txt": DOG_ROW,
        "images/val/b.jpg": None,
        "labels/valid/b.txt": DOG_ROW,
    },
    "cannot find 'two/images'": {
        "d.yaml": NAMES_YAML + "train: [one/images, two/images]",
        "one/images/a.jpg": None,
        "images/b.jpg": None,
    },
    "left top right bottom class": {"a.jpg": None, "a.txt": "16 12 48 36 1"},
    "a.txt:1: the rows look like": FLAT_FILES | {"a.txt": "16 12 48 36 1"},
    "line break": {"a.jpg": None, "x.json": make_coco_json(categories=[{"id": 2, "name": "d\nog"}])},
    "CSV table .* export it as YOLO": FLAT_FILES | {"x.csv": "filename,xmin"},
    "VIA": {"a.jpg": None, "x.json": {"a": {"regions": [{"shape_attributes": {}}]}}},
    "Ultralytics NDJSON": {"a.jpg": None, "x.ndjson": '{"class_names": {}}'},
    "extract it": {"x.zip": b"PK"},
    "b.json:1: not valid JSON": {"a.jpg": None, "a.json": make_labelme(), "b.jpg": None, "b.json": '{"version": '},
    "a.json: `shapes.0.points`": {"a.jpg": None, "a.json": make_labelme({"label": "dog"})},
    "1 of the 2 train images have no label file.*--unlabelled": SPLIT_FILES
    | {"d.yaml": SPLIT_YAML, "images/train/c.jpg": None},
}


@pytest.mark.parametrize("kind", TOOL_OUTPUTS)
def test_tool_output_gives_same_box(tmp_path, kind):
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None} | TOOL_OUTPUTS[kind]))
    (box,) = get_only_sample(dataset).boxes
    assert dataset.classes[box.label] == "dog"
    assert box._replace(label=1) == DOG_BOX


@pytest.mark.parametrize("kind", FILE_VARIANTS)
def test_file_variant_equals_clean_file(tmp_path, kind):
    dataset = read_dataset(write_tree(tmp_path, FILE_VARIANTS[kind]))
    assert dataset.classes == ["cat", "dog"]
    assert get_only_sample(dataset).boxes == (DOG_BOX,)


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_dataset_error_names_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_tree(tmp_path, ERROR_CASES[message]))


def test_yaml_class_names_are_strings(tmp_path):
    files = {"d.yaml": "names: [no, 007, 1.10, null]", "a.jpg": None, "a.txt": DOG_ROW}
    assert read_dataset(write_tree(tmp_path, files)).classes == ["no", "007", "1.10", "null"]


def test_slightly_oversized_box_is_clipped_and_counted(tmp_path):
    dataset = read_dataset(write_tree(tmp_path, FLAT_FILES | {"a.txt": "0 0.5 0.5 1.0371 0.5"}))
    assert get_only_sample(dataset).boxes[0].corners == (0, 0.25, 1, 0.75)
    assert dataset.warning_counts == {"boxes clipped to the image": 1}


def test_label_file_may_mix_boxes_and_polygons(tmp_path):
    dataset = read_dataset(
        write_tree(tmp_path, FLAT_FILES | {"a.txt": "0 0.5 0.5 1 0.5\n1 0.25 0.25 0.75 0.3 0.5 0.75"})
    )
    assert get_only_sample(dataset).boxes == ((0, 0, 0.25, 1, 0.75, False), DOG_BOX)


def test_triangle_among_polygons_is_not_read_as_tracked_box(tmp_path):
    dataset = read_dataset(
        write_tree(tmp_path, FLAT_FILES | {"a.txt": "1 0.2 0.5 0.8 0.5 0.5 1\n0 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2"})
    )
    assert get_only_sample(dataset).boxes[0].corners == (0.2, 0.5, 0.8, 1)


def test_crowd_region_is_not_object(tmp_path):
    sample = get_only_sample(
        read_dataset(write_tree(tmp_path, {"a.jpg": None, "x.json": make_coco_json(annotation={"iscrowd": 1})}))
    )
    assert len(sample.boxes) == 1
    assert not sample.objects


@pytest.mark.parametrize("seed", range(5))
def test_yolo_voc_and_coco_give_same_dataset(tmp_path, seed):
    rng, classes = random.Random(seed), ["ant", "bee", "\u00e9lan"]
    categories = [{"id": 3 * label, "name": name} for label, name in enumerate(classes)]
    trees = {"yolo": {"classes.txt": "\n".join(classes)}, "voc": {}, "coco": {}}
    for split in ("train", "test"):
        coco = trees["coco"][f"{split}/_annotations.coco.json"] = {
            "images": [],
            "annotations": [],
            "categories": categories,
        }
        for index in range(4):
            stem, rows, objects = f"{split}/{index}", [], []
            for label in rng.choices(range(3), k=rng.randrange(4)) if index else range(3):
                x, y, width, height = rng.randrange(30), rng.randrange(20), rng.randrange(1, 34), rng.randrange(1, 28)
                rows.append(f"{label} {(x + width / 2) / 64} {(y + height / 2) / 48} {width / 64} {height / 48}")
                objects.append((classes[label], (x, y, x + width, y + height)))
                coco["annotations"].append({"image_id": index, "category_id": 3 * label, "bbox": [x, y, width, height]})
            coco["images"].append({"id": index, "file_name": f"{index}.png", "width": 64, "height": 48})
            trees["yolo"][f"{stem}.txt"], trees["voc"][f"{stem}.xml"] = "\n".join(rows), make_voc_xml(index, objects)
            for tree in trees.values():
                tree[f"{stem}.png"] = None
    contents = []
    for name, tree in trees.items():
        dataset = read_dataset(write_tree(tmp_path / name, tree))
        assert dataset.classes == classes
        contents.append(
            {
                (split, sample.name): np.round(sample.boxes, 7).tolist()
                for split in dataset.splits
                for sample in dataset.splits[split]
            }
        )
    assert contents[0] == contents[1] == contents[2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", DOG_ROW * 2),
        ("d.yaml", "path: .\ntrain: .\nnc: 2\nnames:\n  0: cat\n  1: dog\n"),
        ("a.xml", '<?xml version="1.0" encoding="utf-8"?>' + VOC_XML),
        (
            "a.json",
            '{"imagePath": "a.jpg", "shapes": [{"label": "d", "shape_type": "circle", "points": [[9, 9], [5, 5]]}]}',
        ),
        (
            "x.xml",
            '<annotations><image name="a.jpg"><box label="d" xtl="1" ytl="1" xbr="8" ybr="6"/></image></annotations>',
        ),
        (
            "s.json",
            '[{"data": {"i": "a.jpg"}, "annotations": [{"result": '
            '[{"value": {"points": [[1, 2], [9, 9]], "labels": ["d"]}}]}]}]',
        ),
        ("x.json", json.dumps(make_coco_json(annotation={"segmentation": [[16, 12, 48, 12, 30, 36]], "iscrowd": 0}))),
    ],
    ids=["labels", "yaml", "voc", "labelme", "cvat", "label studio", "coco"],
)
def test_mutated_file_gives_valid_boxes_or_input_error(tmp_path, name, content):
    write_tree(
        tmp_path, {"a.jpg": None} | ({"d.yaml": NAMES_YAML, "a.txt": DOG_ROW} if name in ("a.txt", "d.yaml") else {})
    )
    rng, error_count = random.Random(0), 0
    fragments = [*b'|-|[]|{}|null|1e999|NaN|"x"|\xff|\0|\n|*a|: |0'.split(b"|"), b"9" * 400]
    for _ in range(600):
        mutated = bytearray(content.encode())
        for start in rng.sample(range(len(mutated)), rng.randrange(1, 3)):
            mutated[start : start + rng.randrange(4)] = rng.choice(fragments)
        (tmp_path / name).write_bytes(mutated)
        try:
            samples = read_dataset(tmp_path if name == "a.txt" else tmp_path / name).samples
        except InputError:
            error_count += 1
        else:
            assert all(
                0 <= box.left < box.right <= 1 and 0 <= box.top < box.bottom <= 1
                for sample in samples
                for box in sample.boxes
            )
    assert 0 < error_count < 600
