"""YOLOv8 detection in plain PyTorch: the network, its loss, box decoding and checkpoints."""

from yolov8_lite.assigner import Targets
from yolov8_lite.box_ops import decode_detections
from yolov8_lite.checkpoint import CheckpointError, TransferReport, load, replace_classes, save
from yolov8_lite.loss import Loss, compute_loss, compute_sampled_loss
from yolov8_lite.model import MODULE_NAMES, Detector, Outputs

__all__ = [
    "MODULE_NAMES",
    "CheckpointError",
    "Detector",
    "Loss",
    "Outputs",
    "Targets",
    "TransferReport",
    "compute_loss",
    "compute_sampled_loss",
    "decode_detections",
    "load",
    "replace_classes",
    "save",
]
