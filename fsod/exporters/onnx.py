"""Exporting the detector to an ONNX graph with YOLOv8's standard input and output."""

import ast
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsod.errors import RunError
from fsod.inference.backends.export_metadata import HEAD_OUTPUT_NAME
from fsod.utils.optional_imports import import_optional
from yolov8_lite import Detector
from yolov8_lite.box_ops import make_anchors
from yolov8_lite.fusion import make_fused_copy
from yolov8_lite.model import DFL_BINS, STRIDES

_OPSET_VERSION = 18


class _DecodedDetector(nn.Module):
    """Maps a (1, 3, H, W) image to (1, 4 + K, A): cxcywh boxes in pixels, and class scores."""

    def __init__(self, detector: Detector, example: Tensor) -> None:
        super().__init__()
        self.network = make_fused_copy(detector).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        points, strides = make_anchors(self.network(example))
        self.anchor_points, self.strides = points.T[None].contiguous(), strides.T[None].repeat(1, 4, 1)
        self.bins = torch.arange(float(DFL_BINS)).view(1, DFL_BINS, 1, 1)
        # Consumers expect the anchors of all three levels, so those of disabled levels are zeros.
        disabled_count = sum(example[0, 0].numel() // stride**2 for stride in STRIDES) - len(points)
        self.padding = torch.zeros(1, 4 + len(detector.classes), disabled_count) if disabled_count else None

    def forward(self, images: Tensor) -> Tensor:
        """Only operators that OpenCV 4 imports are used, so the expectation over DFL bins is a convolution."""
        outputs = self.network(images)
        probabilities = outputs.box_logits.transpose(1, 2).reshape(1, 4, DFL_BINS, -1).transpose(1, 2).softmax(1)
        distances = F.conv2d(probabilities, self.bins).reshape(1, 4, -1) * self.strides
        left_top, right_bottom = distances[:, :2], distances[:, 2:]
        centers, sizes = (right_bottom - left_top) * 0.5 + self.anchor_points, left_top + right_bottom
        output = torch.cat([centers, sizes, outputs.class_logits.transpose(1, 2).sigmoid()], dim=1)
        return output if self.padding is None else torch.cat([output, self.padding], dim=2)


@torch.no_grad()
def build_onnx_model(detector: Detector, input_wh: tuple[int, int]) -> Any:
    """Return an `onnx.ModelProto` with the input `images` and the output `output0`."""
    example = torch.zeros(1, 3, *input_wh[::-1])
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _DecodedDetector(detector, example).eval(),
            (example,),
            input_names=["images"],
            output_names=["output0"],
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    tensor_names = _name_nodes_by_module(program.model.graph)
    for level in range(detector.neck.level_count):
        for branch in ("box", "cls"):
            if (name := HEAD_OUTPUT_NAME.format(branch=branch, level=level)) not in tensor_names:
                raise RunError(f"the graph from PyTorch {torch.__version__} lacks the tensor {name}; report this error")
    return program.model_proto


def save_onnx_model(model: Any, metadata: dict[str, Any], path: Path) -> None:
    """Write an `onnx.ModelProto` with `metadata` as strings."""
    onnx = import_optional("onnx")
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)


def _name_nodes_by_module(graph: Any) -> set[str]:
    """Rename nodes to `/network/neck/shrink3/conv/Conv` and the like, and return the tensor names.

    Quantization and the OpenVINO backend select layers by these names. The exporter's debug metadata is removed,
    because its stack traces contain local paths.
    """
    counts: Counter[str] = Counter()
    for node in graph:
        *_, module_name, _ = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['', '']"))
        name = "/".join(["", *filter(None, re.split(r"\.(?!\d)", module_name)), node.op_type])
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
        node.metadata_props.clear()
        for index, output in enumerate(node.outputs):
            if output not in graph.outputs:
                output.name = f"{node.name}_output_{index}"
    graph.metadata_props.clear()
    return {output.name for node in graph for output in node.outputs}
