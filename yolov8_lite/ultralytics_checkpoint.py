"""Reading an Ultralytics `.pt` checkpoint without importing Ultralytics and without executing pickled code.

A restricted unpickler rebuilds the tensors and replaces every other object with a stub. PyTorch's `weights_only` loader
is not used, because its allowlist is global and would be shared between threads.
"""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from yolov8_lite.blocks import SPPF, Bottleneck, Conv

METADATA_KEY = "yolov8_lite_notes"  # the checkpoint entry in which exports store `Detector.metadata`
MAX_UNPACKED_BYTES = 2 * 2**30

# Our state-dict keys -> Ultralytics' keys.
_MODULE_KEYS = {
    "backbone.p1": "model.0",
    "backbone.p2.0": "model.1",
    "backbone.p2.1": "model.2",
    "backbone.p3.0": "model.3",
    "backbone.p3.1": "model.4",
    "backbone.p4.0": "model.5",
    "backbone.p4.1": "model.6",
    "backbone.p5.0": "model.7",
    "backbone.p5.1": "model.8",
    "backbone.p5.2": "model.9",
    "neck.top_down4": "model.12",
    "neck.top_down3": "model.15",
    "neck.shrink3": "model.16",
    "neck.bottom_up4": "model.18",
    "neck.shrink4": "model.19",
    "neck.bottom_up5": "model.21",
    "detect.box": "model.22.cv2",
    "detect.cls": "model.22.cv3",
    "detect.bins": "model.22.dfl.conv.weight",
}
_ATTRIBUTE_KEYS = {
    ".expand.": ".cv1.",
    ".reduce.": ".cv1.",
    ".merge.": ".cv2.",
    ".chain.": ".m.",
    ".first.": ".cv1.",
    ".second.": ".cv2.",
    ".norm.": ".bn.",
    ".hidden.": ".",
    ".output.": ".2.",
}
_STORAGE_DTYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_STUBBED_NAMES = re.compile(
    r"(ultralytics\.(nn|yolo\.utils|utils)|torch\.nn\.modules)\.([\w.]+\.)?\w*[A-Z]\w*"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\._reconstruct)"
    r"|pathlib\.(_local\.)?\w*Path"
    r"|torch\.(Size|device|float16|bfloat16|float32|float64)"
    r"|(__builtin__|builtins)\.(set|frozenset|bytes|bytearray|complex)"
    r"|argparse\.Namespace"
)


class PickleStub:
    """An inert substitute for a pickled object. It stores the arguments and attributes, under the same class name."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class UltralyticsCheckpoint(NamedTuple):
    """The contents of a `.pt` file, under Ultralytics' keys."""

    tensors: dict[str, Tensor]
    layers: dict[str, PickleStub]
    classes: list[str]
    image_size_px: int
    metadata: dict[str, str]


def to_ultralytics_key(key: str) -> str:
    """Return Ultralytics' name for one of our state-dict keys."""
    module = next(module for module in _MODULE_KEYS if key.startswith(module))
    key = _MODULE_KEYS[module] + key.removeprefix(module)
    for attribute, replacement in _ATTRIBUTE_KEYS.items():
        key = key.replace(attribute, replacement)
    return key


def read_ultralytics_checkpoint(path: Path) -> UltralyticsCheckpoint:
    """Return the EMA model of a `.pt` file, or its plain model if it has no EMA."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB")
        content = _RestrictedUnpickler(archive).load()
    model = (content.get("ema") or content.get("model")) if isinstance(content, dict) else None
    if not isinstance(model, PickleStub) or "names" not in vars(model):
        raise ValueError("it has no `model` or `ema` entry with class names")
    layers = _collect_layers(model, "")
    tensors = {
        prefix + name: tensor
        for prefix, layer in layers.items()
        for name, tensor in (layer._parameters | layer._buffers).items()
        if tensor is not None
    }
    names = vars(model)["names"]
    classes = [str(names[index]) for index in range(len(names))]
    image_size_px = int((content.get("train_args") or {}).get("imgsz", 640))
    return UltralyticsCheckpoint(tensors, layers, classes, image_size_px, dict(content.get(METADATA_KEY, {})))


def check_architecture(layers: dict[str, Any], detector: nn.Module) -> None:
    """Raise `ValueError` if `layers` differ from `detector` in a way that tensor shapes do not show."""
    for name, module in detector.named_modules():
        if not isinstance(module, Conv | Bottleneck | SPPF):
            continue
        key = to_ultralytics_key(f"{name}.")
        if isinstance(module, Conv):
            _require_equal(key, "activation", type(layers.get(f"{key}act.")).__name__, "SiLU")
            _require_equal(key, "BatchNorm epsilon", layers[f"{key}bn."].eps, module.norm.eps)
            for attribute in ("stride", "padding", "dilation", "padding_mode"):
                stored_value = getattr(layers[f"{key}conv."], attribute)
                _require_equal(key, attribute, stored_value, getattr(module.conv, attribute))
        elif isinstance(module, Bottleneck):
            _require_equal(key, "shortcut", layers[key].add, module.shortcut)
        else:
            _require_equal(key, "shortcut", getattr(layers[key], "add", False), False)
            _require_equal(key, "pooling size", layers[f"{key}m."].kernel_size, 5)
    for key in ("model.10.", "model.13."):
        _require_equal(key, "upsampling", getattr(layers.get(key), "mode", None), "nearest")


def _require_equal(key: str, attribute: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"the {attribute} of {key.rstrip('.')} is {actual}, expected {expected}")


def _collect_layers(module: Any, prefix: str) -> dict[str, Any]:
    layers = {prefix: module}
    for name, child in module._modules.items():
        layers |= _collect_layers(child, f"{prefix}{name}.")
    return layers


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._prefix = archive, archive.namelist()[0].partition("/")[0]
        self._storages: dict[str, Tensor] = {}
        super().__init__(io.BytesIO(archive.read(f"{self._prefix}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        """Functions are created for each call, because a pickle can set attributes on any object that it receives."""
        match qualified_name := f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case "_codecs.encode":  # pickle protocol 2 stores bytes this way
                return lambda text, _: text.encode("latin-1")
            case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar":
                return lambda dtype, content: np.frombuffer(content, str(dtype.arguments[0]))[0].item()
        if qualified_name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[qualified_name]
        if _STUBBED_NAMES.fullmatch(qualified_name):
            return type(name, (PickleStub,), {})
        raise ValueError(f"it references {qualified_name}, and pickled code is never executed")

    def persistent_load(self, reference: Any) -> Tensor:
        _, dtype, key, *_ = reference
        if key not in self._storages:
            content = bytearray(self._archive.read(f"{self._prefix}/data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return self._storages[key]
