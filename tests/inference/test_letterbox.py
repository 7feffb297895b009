import numpy as np
import pytest
from PIL import Image

from fsod.config.preprocess import PreprocessConfig
from fsod.inference.letterbox import letterbox


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("imgsz", [64, 160, 416, 640])
def test_boxes_map_back_to_original_pixels(white_box_sample, imgsz, center):
    image = letterbox(white_box_sample.path, PreprocessConfig(imgsz), center)
    ((pixels, origin_xy, _),) = image.tiles
    assert pixels.shape[0] % 32 == 0
    assert pixels.shape[1] == imgsz
    box = np.array([Image.fromarray(pixels[..., 0] > 128).getbbox()]) + np.tile(origin_xy, 2)
    assert image.to_original_pixels(box)[0] == pytest.approx([30, 100, 150, 160], abs=300 / imgsz)
