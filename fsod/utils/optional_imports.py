"""Importing optional dependencies with their telemetry disabled. No user file or persistent setting changes."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from fsod.errors import InputError
from fsod.utils.threads import SharedContext

_EXTRA_BY_PACKAGE = {
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx"),
    **dict.fromkeys(("openvino", "nncf"), "openvino"),
    "ultralytics": "bench",
    "distributed": "cluster",
    "supervision": "supervision",
}


@SharedContext
@contextmanager
def disable_telemetry() -> Iterator[None]:
    """OpenVINO and NNCF use a stub if their telemetry package fails to import. ONNX Runtime reads a variable."""
    module, variable = sys.modules.get("openvino_telemetry"), os.environ.get("ORT_DISABLE_TELEMETRY")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        yield
    finally:
        del sys.modules["openvino_telemetry"], os.environ["ORT_DISABLE_TELEMETRY"]
        if module:
            sys.modules["openvino_telemetry"] = module
        if variable is not None:
            os.environ["ORT_DISABLE_TELEMETRY"] = variable


def require_packages(*packages: str) -> None:
    """Raise `InputError`, with the install command, if one of `packages` is missing."""
    for package in packages:
        if not find_spec(package):
            command = f'pip install ".[{_EXTRA_BY_PACKAGE[package]}]"'
            raise InputError(f"{package} is not installed; run `{command}` in the source directory")


def import_optional(package: str) -> Any:
    """Return an optional package, imported with its telemetry disabled."""
    require_packages(package)
    with disable_telemetry:
        return importlib.import_module(package)
