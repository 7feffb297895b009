"""Rendering an image or one of its errors: the ground truth on the left, and the predictions on the right."""

from functools import lru_cache

import numpy as np
from PIL import Image

from fsod.config.preprocess import PreprocessConfig
from fsod.evaluation.coco_eval import compute_iou_matrix
from fsod.evaluation.error_analysis import OVERLAP_IOU, Match
from fsod.media.image import read_image
from fsod.media.visualization import draw_boxes
from fsod.reports.loaded_run import LoadedRun
from fsod.structures.dataset import Sample

_IMAGE_PX, _CROP_PX, _GAP_PX = 576, 260, 4
_CONTEXT_FACTOR, _MIN_WINDOW_PX = 1.8, 72


class ErrorRenderer:
    """Renders the images of `run`. Its methods return None for an image that is missing or has changed."""

    def __init__(self, run: LoadedRun) -> None:
        self._run, self._preprocess = run, run.record.recipe.preprocess
        self._read_image = lru_cache(2)(self._read_image_uncached)

    def render_image(self, image_index: int) -> Image.Image | None:
        """Return the whole image, twice."""
        sample, classes = self._run.ground_truth.samples[image_index], self._run.ground_truth.classes
        if not sample.path:
            return None
        pixels = read_image(sample.path, PreprocessConfig(_IMAGE_PX, pixel_range=self._preprocess.pixel_range))[0]
        target_xyxy = np.reshape([box.corners for box in sample.boxes], (-1, 4))
        detections = self._run.predictions[image_index].apply_thresholds(self._run.thresholds)
        return _join_images(
            draw_boxes(pixels, target_xyxy, [box.label for box in sample.boxes], classes),
            draw_boxes(pixels, detections.normalized_xyxy, detections.labels, classes, detections.scores),
            _IMAGE_PX,
        )

    def render_crops(self, match: Match) -> Image.Image | None:
        """Return the surroundings of one error, twice."""
        run, sample = self._run, self._run.ground_truth.samples[match.image_index]
        if not sample.path:
            return None
        image, box_xywh = self._read_image(sample), match.box_xywh
        window_wh = np.minimum(max(_CONTEXT_FACTOR * box_xywh[2:].max(), _MIN_WINDOW_PX), image.size)
        origin_xy = np.clip(box_xywh[:2] + box_xywh[2:] / 2 - window_wh / 2, 0, image.size - window_wh)
        width, height = np.maximum(window_wh * _CROP_PX / window_wh.max(), 1).round().astype(int).tolist()
        window_xyxy = (*origin_xy.tolist(), *np.minimum(origin_xy + window_wh, image.size).tolist())
        crop = image.resize((width, height), Image.Resampling.BICUBIC, window_xyxy)

        def draw_overlapping(boxes_xywh: np.ndarray, labels: np.ndarray, scores: np.ndarray | None) -> Image.Image:
            mask = compute_iou_matrix(boxes_xywh, box_xywh[None])[:, 0] >= OVERLAP_IOU
            top_left = boxes_xywh[mask, :2] - origin_xy
            corners = np.hstack([top_left, top_left + boxes_xywh[mask, 2:]]) / np.tile(window_wh, 2)
            shown_scores = None if scores is None else scores[mask]
            return draw_boxes(crop, corners, labels[mask], run.ground_truth.classes, shown_scores)

        target_xywh, target_labels, _ = sample.to_arrays()
        detections = run.predictions[match.image_index].apply_thresholds(run.thresholds)
        predicted_crop = draw_overlapping(detections.boxes_xywh, detections.labels, detections.scores)
        return _join_images(draw_overlapping(target_xywh, target_labels, None), predicted_crop, _CROP_PX)

    def _read_image_uncached(self, sample: Sample) -> Image.Image:
        assert sample.size_wh, "the sample has not been verified"
        preprocess = PreprocessConfig(max(sample.size_wh), pixel_range=self._preprocess.pixel_range)
        return Image.fromarray(read_image(sample.path, preprocess)[0])


def _join_images(left: Image.Image, right: Image.Image, half_width_px: int) -> Image.Image:
    pair = Image.new("RGB", (2 * half_width_px + _GAP_PX, left.height), "white")
    pair.paste(left, (half_width_px - left.width, 0))
    pair.paste(right, (half_width_px + _GAP_PX, 0))
    return pair
