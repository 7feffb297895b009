"""Converting an ONNX graph to an OpenVINO model directory."""

import io
from pathlib import Path
from typing import Any

import yaml

from fsod.inference.backends.export_metadata import METADATA_FILE
from fsod.utils.optional_imports import disable_telemetry, import_optional


def convert_to_openvino(onnx_model: Any) -> Any:
    """Return an `openvino.Model`. Conversion fuses each SiLU into one operation, which `read_model` does not."""
    with disable_telemetry:
        return import_optional("openvino").convert_model(io.BytesIO(onnx_model.SerializeToString()))


def save_openvino_model(model: Any, metadata: dict[str, Any], path: Path) -> None:
    """Write `model.xml`, `model.bin` and `metadata.yaml` into the directory `path`."""
    (path / "model.bin").unlink(missing_ok=True)  # a loaded model may still map the previous file
    import_optional("openvino").save_model(model, path / "model.xml", compress_to_fp16=False)
    (path / METADATA_FILE).write_text(yaml.safe_dump(metadata, allow_unicode=True), "utf-8")
