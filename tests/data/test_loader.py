import random

import numpy as np
import pytest
from helpers import DOG_ROW, FLAT_FILES, NAMES_YAML, SPLIT_FILES, get_names, make_coco_json, make_voc_xml, write_tree
from PIL import ExifTags, Image, ImageOps

from fsod import read_dataset
from fsod.data.integrity import verify_images
from fsod.media.image import read_image

EXPORT_FILES = SPLIT_FILES | {"d.yaml": NAMES_YAML + "train: images/train\nval: images/val\n"}


@pytest.mark.parametrize("seed", range(6))
def test_every_image_is_used_or_counted(tmp_path, seed):
    rng, files = random.Random(seed), dict(EXPORT_FILES)
    for index in range(20):
        directory = rng.choice(["images/train", "images/val", "images/test", "old/raw", "."])
        files[f"{directory}/{index}.{rng.choice(['jpg', 'PNG', 'avif'])}"] = None
        if directory.startswith("images") and rng.random() < 0.7:
            files[f"{directory.replace('images', 'labels')}/{index}.txt"] = rng.choice([DOG_ROW, ""])
    dataset = read_dataset(write_tree(tmp_path, files), unlabelled="skip")
    assert len(dataset.samples) + dataset.warning_counts.total() == 22


@pytest.mark.parametrize(
    ("unlabelled", "names"), [(None, ["a.jpg", "c.jpg"]), ("background", ["a.jpg", "b.jpg", "c.jpg"])]
)
def test_missing_label_file_is_unlabelled_in_flat_directory(tmp_path, unlabelled, names):
    write_tree(tmp_path, FLAT_FILES | {"a.txt": DOG_ROW, "b.jpg": None, "c.jpg": None, "c.txt": ""})
    assert get_names(read_dataset(tmp_path, unlabelled=unlabelled).samples) == names


@pytest.mark.parametrize(("unlabelled", "count"), [(None, 6), ("skip", 5)])
def test_missing_label_file_is_background_in_export(tmp_path, unlabelled, count):
    files = {f"images/train/{stem}.jpg": None for stem in "cdefg"} | {
        f"labels/train/{stem}.txt": DOG_ROW for stem in "defg"
    }
    assert len(read_dataset(write_tree(tmp_path, EXPORT_FILES | files), unlabelled=unlabelled).splits["train"]) == count


@pytest.mark.parametrize(
    ("suffix", "orientation", "is_annotation_oriented"),
    [(suffix, orientation, True) for suffix in ("jpg", "png", "tif") for orientation in range(1, 9)]
    + [(suffix, orientation, False) for suffix in ("jpg", "png") for orientation in (6, 8)],
)
def test_boxes_follow_exif_orientation(tmp_path, suffix, orientation, is_annotation_oriented):
    image = Image.new("RGB", (64, 48))
    image.paste("white", (8, 8, 24, 16))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    annotated = ImageOps.exif_transpose(image) if is_annotation_oriented else image
    write_tree(tmp_path, {"a.xml": make_voc_xml("a", [("dog", annotated.getbbox())], annotated.size)})
    (sample,), _ = verify_images(read_dataset(tmp_path).samples)
    pixels, size_wh = read_image(sample.path)
    assert np.multiply(sample.boxes[0].corners, size_wh * 2) == pytest.approx(
        Image.fromarray(pixels[..., 0] > 128).getbbox()
    )


def test_annotated_size_must_match_image(tmp_path):
    write_tree(tmp_path, {"a.jpg": None, "x.json": make_coco_json(image={"width": 128, "height": 96})})
    _, (error,) = verify_images(read_dataset(tmp_path).samples)
    assert "64 x 48, but its annotation states 128 x 96" in error
