import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

from fsod.config.preprocess import PreprocessConfig
from fsod.evaluation.coco_eval import compute_map
from fsod.inference.letterbox import letterbox
from fsod.inference.postprocess import NMS_IOU, apply_nms, detect_objects, predict_for_evaluation
from fsod.structures.boxes import Box
from fsod.structures.dataset import GroundTruth, Sample


class OracleBackend:
    """Detects each white connected component."""

    classes = ["a"]
    map_images = staticmethod(map)

    def __init__(self, input_wh=None):
        self.input_wh, self.max_pixel_count = input_wh, 0

    def predict_candidates(self, pixels, _):
        assert self.input_wh in (None, pixels.shape[1::-1])
        self.max_pixel_count = max(self.max_pixel_count, pixels[..., 0].size)
        x, y, width, height, _ = cv2.connectedComponentsWithStats((pixels[..., 0] > 180).astype(np.uint8))[2][1:].T
        return np.column_stack([x, y, x + width, y + height]).astype(float), np.full((len(x), 1), 0.9)


@pytest.mark.parametrize(
    ("box_count", "max_detections"), [(0, 300), (200, 300), (4000, 300), (4000, 100), (4000, None)]
)
def test_nms_matches_torchvision(box_count, max_detections):
    rng = np.random.default_rng(0)
    top_left, labels = rng.uniform(0, 40, (box_count, 2)), rng.integers(0, 3, box_count)
    boxes = np.hstack([top_left, top_left + rng.uniform(40, 60, (box_count, 2))])
    expected = batched_nms(torch.tensor(boxes), -torch.arange(box_count).double(), torch.tensor(labels), NMS_IOU)
    assert apply_nms(boxes, labels, max_detections).tolist() == expected[:max_detections].tolist()


@pytest.mark.parametrize("is_vertical", [False, True])
@pytest.mark.parametrize(("input_wh", "max_tile_pixels"), [(None, 2**22), (None, 2**17), ((416, 416), 0)])
def test_tiling_detects_each_object_once(monkeypatch, is_vertical, input_wh, max_tile_pixels):
    monkeypatch.setattr("fsod.inference.letterbox.MAX_TILE_PIXELS", max_tile_pixels)
    pixels, lefts, backend = np.zeros((200, 20_000, 3), np.uint8), np.arange(13, 19_950, 97), OracleBackend(input_wh)
    for left in lefts:
        pixels[80:120, left : left + 40] = 255
    image = letterbox(pixels.swapaxes(0, 1) if is_vertical else pixels, PreprocessConfig(416, 4), True, input_wh)
    boxes = detect_objects(backend, image, 0.5, top1_only=True).boxes_xyxy
    np.testing.assert_allclose(np.sort(boxes[:, int(is_vertical)]), lefts, atol=3)
    assert backend.max_pixel_count <= 1.3 * max(max_tile_pixels, 416 * 416)


def test_dense_image_is_not_limited_to_100_detections(tmp_path):
    pixels, corners = np.zeros((400, 600, 3), np.uint8), [(x, y) for x in range(0, 600, 20) for y in range(0, 400, 20)]
    for x, y in corners:
        pixels[y : y + 10, x : x + 10] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    boxes = tuple(Box(0, x / 600, y / 400, (x + 10) / 600, (y + 10) / 400) for x, y in corners)
    samples = [Sample(str(tmp_path / "a.png"), "a", boxes, (600, 400))]
    metrics = compute_map(
        GroundTruth(["a"], samples), predict_for_evaluation(OracleBackend(), samples, PreprocessConfig(600))
    )
    assert metrics.map50_95 == pytest.approx(100)
    assert metrics.max_detections == 1200
