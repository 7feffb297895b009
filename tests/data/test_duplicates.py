import pytest
from helpers import make_noise_image
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fsod.data import duplicates
from fsod.data.similarity import ThumbnailCache
from fsod.structures.dataset import Sample

AUGMENTATIONS = {
    "mirror": ImageOps.mirror,
    "90 degrees": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "rotation": lambda image: ImageOps.flip(image).rotate(14, Image.Resampling.BILINEAR),
    "crop": lambda image: image.crop((110, 60, 610, 560)).resize((640, 640)),
    "shear": lambda image: image.transform(image.size, Image.Transform.AFFINE, (1, 0.2, -60, 0.1, 1, -30), 2),
    "dark and blurred": lambda image: ImageEnhance.Brightness(image).enhance(0.6).filter(ImageFilter.GaussianBlur(2.5)),
    "gray and rotated": lambda image: ImageOps.mirror(image.convert("L")).rotate(-25, Image.Resampling.BILINEAR),
}


def save_roboflow_sample(directory, image, digest):
    image.save(path := directory / f"photo_jpg.rf.{digest}.jpg")
    return Sample(str(path), path.name, ())


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmented_copy_matches_only_its_original(shared, tmp_path, augmentation):
    paths = [
        path
        for name in ("construction-safety", "fire")
        for path in sorted(shared.glob(f"datasets/{name}/train/images/*"))[::90]
    ]
    images = [Image.open(path).resize((640, 640)) for path in paths]
    originals = [save_roboflow_sample(tmp_path, image, f"a{index}") for index, image in enumerate(images)]
    copies = [
        save_roboflow_sample(tmp_path, AUGMENTATIONS[augmentation](image), f"b{index}")
        for index, image in enumerate(images)
    ]
    matches = duplicates.find_duplicates(copies, originals, ThumbnailCache())
    assert [[match.sample for match in matches[sample]] for sample in copies] == [[sample] for sample in originals]


def test_generic_source_name_is_not_registered_pairwise(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_can_register", lambda *_: True)
    samples = [save_roboflow_sample(tmp_path, make_noise_image(index), index) for index in range(30)]
    assert duplicates.find_duplicates(samples[:2], None, ThumbnailCache())
    assert not duplicates.find_duplicates(samples, None, ThumbnailCache())
