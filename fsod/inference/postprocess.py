"""From a letterboxed image to `Detections`: score filtering and per-class non-maximum suppression (NMS)."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from fsod.config.preprocess import PreprocessConfig
from fsod.inference.backends.base import Backend
from fsod.inference.letterbox import LetterboxedImage, letterbox
from fsod.structures.coco import round_for_storage
from fsod.structures.dataset import Sample
from fsod.structures.detections import Detections

NMS_IOU = 0.7
EVALUATION_MIN_SCORE = 0.001
EVALUATION_MAX_DETECTIONS = 300  # per image, unless the ground truth needs more


def detect_objects(
    backend: Backend,
    image: LetterboxedImage,
    min_scores: float | np.ndarray,
    top1_only: bool,
    max_detections: int | None = None,
    nms_iou: float = NMS_IOU,
) -> Detections:
    """Return the (anchor, class) pairs above `min_scores`, which is one value or one per class, after NMS."""
    all_boxes, all_scores, axis = [], [], image.long_axis
    for content, origin_xy, (low, high) in image.tiles:
        boxes, scores = backend.predict_candidates(content, float(np.min(min_scores, initial=1)))
        boxes = boxes + np.tile(origin_xy, 2)
        centers = (boxes[:, axis] + boxes[:, axis + 2]) / 2
        is_in_range = (low <= centers) & (centers < high)
        all_boxes.append(boxes[is_in_range])
        all_scores.append(scores[is_in_range])
    boxes, scores = np.concatenate(all_boxes), np.concatenate(all_scores)

    is_top1 = scores == scores.max(1, keepdims=True)
    anchors, labels = ((scores > min_scores) & (is_top1 | (not top1_only))).nonzero()
    order = np.argsort(-scores[anchors, labels], kind="stable")
    order = order[apply_nms(boxes[anchors[order]], labels[order], max_detections, nms_iou)]
    anchors, labels = anchors[order], labels[order]
    return Detections(
        image.size_wh,
        image.to_original_pixels(boxes[anchors]),
        scores[anchors, labels],
        labels,
        backend.classes,
        is_top1[anchors, labels],
    )


def apply_nms(
    boxes_xyxy: np.ndarray, labels: np.ndarray, max_detections: int | None, nms_iou: float = NMS_IOU
) -> np.ndarray:
    """Return the indices that per-class NMS keeps. The (N, 4) boxes must be in descending order of score."""
    boxes_xywh = np.column_stack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]]).astype(float)
    # Only a higher score can suppress a box, so NMS on a prefix is exact once it keeps `max_detections` boxes.
    prefix_length = 3 * max_detections if max_detections else len(labels)
    while True:
        keep_mask = np.zeros(len(labels), bool)
        for label in np.unique(labels[:prefix_length]):
            rows = np.flatnonzero(labels[:prefix_length] == label)
            ranks = np.arange(len(rows), 0, -1, dtype=np.float32)
            keep_mask[rows[cv2.dnn.NMSBoxes(boxes_xywh[rows], ranks, 0, nms_iou)]] = True  # type: ignore[arg-type,index]
        keep_indices = np.flatnonzero(keep_mask)[:max_detections]
        if len(keep_indices) == max_detections or prefix_length >= len(labels):
            return keep_indices
        prefix_length *= 2


def predict_for_evaluation(
    backend: Backend,
    samples: Sequence[Sample],
    preprocess: PreprocessConfig,
    *,
    min_score: float = EVALUATION_MIN_SCORE,
    max_detections: int | None = None,
    load_image: Callable[[Sample], LetterboxedImage] | None = None,
) -> list[Detections]:
    """Return each sample's multi-label detections for mAP. `load_image` replaces decoding, for a cache."""
    max_object_count = max((len(sample.boxes) for sample in samples), default=0)
    max_detections = max_detections or max(EVALUATION_MAX_DETECTIONS, 2 * max_object_count)

    def predict_sample(sample: Sample) -> Detections:
        image = load_image(sample) if load_image else letterbox(sample.path, preprocess, False, backend.input_wh)
        detections = detect_objects(backend, image, min_score, False, max_detections)
        return round_for_storage(detections[~np.isin(detections.labels, list(sample.unannotated_labels))])

    return list(backend.map_images(predict_sample, samples))
