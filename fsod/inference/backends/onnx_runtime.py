"""The ONNX Runtime backend."""

from pathlib import Path
from typing import Any

import numpy as np

from fsod.errors import InputError
from fsod.inference.backends.base import SessionBackend
from fsod.inference.backends.export_metadata import parse_export, parse_output, to_input_array
from fsod.utils.optional_imports import disable_telemetry, import_optional


class OnnxRuntimeBackend(SessionBackend):
    """A `Backend` for an `.onnx` file."""

    input_wh: tuple[int, int] | None

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__(threads)
        self._path = path
        session = self._get_session()
        self._input, entries = session.get_inputs()[0], session.get_modelmeta().custom_metadata_map
        self.info, self.input_wh = parse_export(entries, self._input.shape, session.get_outputs()[0].shape, path)
        self.classes, self.precision = self.info.classes, str(entries.get("precision", "fp32"))

    def predict_candidates(self, content: np.ndarray, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        return parse_output(self._get_session().run(None, {self._input.name: to_input_array(content)})[0], min_score)

    def _create_session(self, threads_per_request: int) -> Any:
        onnxruntime = import_optional("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads_per_request
        options.add_session_config_entry("session.force_spinning_stop", "1")  # do not spin between frames
        try:
            with disable_telemetry:
                return onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions have no common base class
            raise InputError(f"{self._path} is corrupt or is not an ONNX model: {error}") from error
