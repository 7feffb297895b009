"""The OpenVINO backend.

An export has a fixed input shape and a decoded output, for other consumers. If it has the head tensors of this
project's exporter, the backend runs the graph only up to those, with minimal padding, and decodes only the candidates.
"""

import os
import queue
import threading
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fsod.enums import Precision
from fsod.errors import InputError
from fsod.inference.backends.base import SessionBackend
from fsod.inference.backends.export_metadata import HEAD_OUTPUT_NAME, METADATA_FILE, parse_export, parse_output
from fsod.utils.files import read_text
from fsod.utils.optional_imports import import_optional

_STRIDES = (8, 16, 32)
_DFL_BINS = np.arange(16, dtype=np.float32)


class OpenVinoBackend(SessionBackend):
    """A `Backend` for an OpenVINO directory."""

    def __init__(self, directory: Path, threads: int, precision: Precision) -> None:
        super().__init__(threads)
        openvino = import_optional("openvino")
        self._core = openvino.Core()
        _initialize_numpy_bindings(openvino)
        try:
            entries = yaml.safe_load(read_text(directory / METADATA_FILE))
            if not isinstance(entries, dict):
                raise ValueError(f"{METADATA_FILE} is not a mapping")
            model = self._core.read_model(min(directory.glob("[!.]*.xml")))
        except yaml.YAMLError as error:
            raise InputError(f"{directory / METADATA_FILE} is corrupt: {error}") from error
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{directory} is corrupt or is not an OpenVINO model: {cause}") from error
        self.info, input_wh = parse_export(entries, _get_shape(model.input(0)), _get_shape(model.output(0)), directory)
        self.classes = self.info.classes

        head_outputs = _find_head_outputs(model)
        self._outputs_raw_logits = bool(head_outputs)
        is_dynamic = self._outputs_raw_logits and input_wh == (self.info.imgsz,) * 2
        self.input_wh = None if is_dynamic else input_wh
        if head_outputs:
            model = openvino.Model(head_outputs, model.get_parameters())
        if is_dynamic:
            model.reshape([1, 3, -1, -1])

        # Accept NHWC uint8 input, and return NHWC logits.
        processor = openvino.preprocess.PrePostProcessor(model)
        processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        processor.input().model().set_layout(openvino.Layout("NCHW"))
        processor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
        for index in range(len(head_outputs)):
            processor.output(index).postprocess().convert_layout([0, 2, 3, 1])
        self._model = processor.build()

        is_quantized = any(node.get_type_name() == "FakeQuantize" for node in model.get_ops())
        is_limited_to_avx2 = os.environ.get("ONEDNN_MAX_CPU_ISA", "").startswith("AVX2")  # OpenVINO still reports bf16
        has_bf16 = not is_limited_to_avx2 and "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == Precision.BF16 and not has_bf16:
            raise InputError("--precision bf16 is not supported by this CPU; use fp32")
        prefers_bf16 = precision == Precision.AUTO and has_bf16 and self._outputs_raw_logits and not is_quantized
        self._uses_bf16 = precision == Precision.BF16 or prefers_bf16
        self.precision = "int8" if is_quantized else "bf16" if self._uses_bf16 else "fp32"

    def predict_candidates(self, content: np.ndarray, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        compiled_model, idle_requests = self._get_session().get_compiled_model(content.shape)
        try:
            request = idle_requests.get_nowait()
        except queue.Empty:
            request = compiled_model.create_infer_request()
        outputs = request.infer(content[None], share_inputs=True, share_outputs=True).to_tuple()
        candidates = (
            _decode_logits(outputs, min_score) if self._outputs_raw_logits else parse_output(outputs[0], min_score)
        )
        idle_requests.put(request)
        return candidates

    def _create_session(self, threads_per_request: int) -> Any:
        config = {
            "NUM_STREAMS": self._threads // threads_per_request,
            "INFERENCE_NUM_THREADS": self._threads,
            "INFERENCE_PRECISION_HINT": "bf16" if self._uses_bf16 else "f32",
            "ENABLE_CPU_PINNING": False,
        }
        return _CompiledModelCache(self._core, self._model, config)


class _CompiledModelCache:
    """A static shape is 25% faster, and a camera has only one. The first shape is compiled statically."""

    def __init__(self, core: Any, model: Any, config: dict[str, Any]) -> None:
        self._core, self._model, self._config, self._lock = core, model, config, threading.Lock()
        self._entries: dict[tuple[int, ...] | None, tuple[Any, queue.SimpleQueue]] = {}  # None is the dynamic shape

    def get_compiled_model(self, shape: tuple[int, ...]) -> tuple[Any, queue.SimpleQueue]:
        """Return the compiled model for an (H, W, 3) input, and its idle inference requests."""
        with self._lock:
            key = shape if shape in self._entries or not self._entries else None
            if key not in self._entries:
                model = self._model.clone()
                if key and model.is_dynamic():
                    model.reshape([1, *key])
                self._entries[key] = self._core.compile_model(model, "CPU", self._config), queue.SimpleQueue()
            return self._entries[key]


def _initialize_numpy_bindings(openvino: Any) -> None:
    """Run each conversion to and from NumPy once, before any worker thread does.

    The first conversion releases the GIL inside a C++ static initializer, so two concurrent ones can deadlock.
    """
    _ = openvino.Tensor(np.zeros(1, openvino.Type.u8.to_dtype()), shared_memory=True).data


def _get_shape(port: Any) -> list[int | None]:
    return [dimension.get_length() if dimension.is_static else None for dimension in port.get_partial_shape()]


def _find_head_outputs(model: Any) -> list[Any]:
    """Return the box and class logits of each active level, or an empty list for another project's export."""
    ports = {name: port for node in model.get_ops() for port in node.outputs() for name in port.get_names()}
    levels = range(len(_STRIDES))
    names = (HEAD_OUTPUT_NAME.format(branch=branch, level=level) for level in levels for branch in ("box", "cls"))
    return [ports[name] for name in names if name in ports]


def _decode_logits(outputs: tuple[np.ndarray, ...], min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """The NumPy equivalent of `yolov8_lite.sparse_head.predict_candidates`, for (1, H, W, C) logits."""
    with np.errstate(divide="ignore"):
        min_logit = np.log(min_score) - np.log1p(-min_score)
    all_boxes, all_logits = [], []
    for (box_logits,), (class_logits,), stride in zip(outputs[0::2], outputs[1::2], _STRIDES, strict=False):
        _, width, class_count = class_logits.shape
        rows, columns = np.divmod(np.unique(np.flatnonzero(class_logits > min_logit) // class_count), width)
        side_logits = box_logits[rows, columns].reshape(-1, 4, len(_DFL_BINS))
        weights = np.exp(side_logits - side_logits.max(2, keepdims=True))
        distances = weights @ _DFL_BINS / weights.sum(2) * (-1, -1, 1, 1)
        all_boxes.append((np.column_stack([columns, rows, columns, rows]) + 0.5 + distances) * stride)
        all_logits.append(class_logits[rows, columns])
    return np.concatenate(all_boxes), 0.5 + 0.5 * np.tanh(np.concatenate(all_logits) / 2)  # a sigmoid with no overflow
