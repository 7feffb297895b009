import cv2
import numpy as np
import pytest
from PIL import Image

from fsod import InputError
from fsod.config.preprocess import PreprocessConfig
from fsod.data.integrity import verify_images
from fsod.media.image import GRAY_LEVEL, read_image
from fsod.structures.dataset import Sample

RAMP = np.tile(np.arange(0, 256, 4), (48, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("I;16", "png"), ("RGB", "webp"), ("RGB", "BMP")],
)
def test_color_modes_decode_to_same_pixels(tmp_path, mode, suffix):
    image = (
        Image.fromarray(RAMP.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(RAMP.astype(np.uint8)).convert(mode)
    )
    image.save(tmp_path / f"a.{suffix}")
    pixels, size_wh = read_image(tmp_path / f"a.{suffix}")
    assert size_wh == (64, 48)
    np.testing.assert_allclose(pixels, np.dstack([RAMP] * 3), atol=7)


@pytest.mark.parametrize(
    ("suffix", "channel_count", "dtype"),
    [
        ("png", 1, "uint16"),
        ("png", 3, "uint16"),
        ("tif", 1, "uint16"),
        ("tif", 3, "uint16"),
        ("pgm", 1, "uint16"),
        ("tif", 1, "float32"),
    ],
)
@pytest.mark.parametrize(("offset", "gain"), [(0, 4), (0, 16), (7430, 1), (0, 257)])
def test_high_bit_depth_range_is_normalized(tmp_path, suffix, channel_count, dtype, offset, gain):
    values, path = np.dstack([offset + gain * RAMP] * channel_count).astype(dtype), tmp_path / f"a.{suffix}"
    values[20, 30] = 65535  # a hot pixel
    cv2.imwrite(path, values)
    (sample,), _ = verify_images([Sample(str(path), "a", ())])
    assert sample.value_range == (offset, offset + gain * 252)
    for source in (path, path.read_bytes(), values.squeeze()):
        pixels, _ = read_image(source, PreprocessConfig(64, pixel_range=sample.value_range))
        np.testing.assert_allclose(pixels[:20], np.dstack([RAMP[:20]] * 3), atol=4)


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_gray(tmp_path, mode, level):
    image = Image.new("RGBA", (20, 20), (level, level, level, 0))
    image.paste((level, level, level, 255), (0, 0, 10, 20))
    image.convert(mode).save(tmp_path / "a.png")
    pixels, _ = read_image(tmp_path / "a.png")
    assert (pixels[:, :10] == level).all()
    assert (pixels[:, 10:] == GRAY_LEVEL).all()


def test_channels_first_array_is_rejected():
    with pytest.raises(InputError, match=r"shape \(H, W, 3\), got float64 \(3, 64, 64\)"):
        read_image(np.zeros((3, 64, 64)))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda pixels: pixels.astype(np.float32) / 255, id="float32 in [0, 1]"),
        pytest.param(lambda pixels: pixels / 255, id="float64 in [0, 1]"),
        pytest.param(lambda pixels: pixels.astype(np.float32), id="float32 in [0, 255]"),
        pytest.param(lambda pixels: pixels.astype(np.uint16) * 257, id="uint16"),
    ],
)
def test_dark_image_is_not_stretched_for_8_bit_model(convert):
    pixels = np.dstack([RAMP // 4] * 3).astype(np.uint8)
    np.testing.assert_array_equal(read_image(convert(pixels), PreprocessConfig(64))[0], pixels)


def test_raw_sensor_values_are_stretched_without_pixel_range():
    assert np.ptp(read_image(RAMP.astype(np.uint16) + 7000)[0]) == 255
