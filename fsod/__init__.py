"""Few-shot YOLOv8 fine-tuning on a CPU, with accuracy and energy records. Public names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsod import probing as probing
    from fsod.audits.runner import audit as audit
    from fsod.commands.demo import demo as demo
    from fsod.commands.evaluate import evaluate as evaluate
    from fsod.commands.export import export as export
    from fsod.commands.inspect import inspect as inspect
    from fsod.commands.predict import predict as predict
    from fsod.commands.suggest import suggest as suggest
    from fsod.commands.train import train as train
    from fsod.data.loader import read_dataset as read_dataset
    from fsod.errors import InputError as InputError
    from fsod.errors import RunError as RunError
    from fsod.inference.model import Model as Model
    from fsod.inference.model import load as load
    from fsod.media.live import live as live
    from fsod.records.run import Run as Run
    from fsod.records.run import open_run as open_run
    from fsod.records.run import read_record as read_record
    from fsod.reports.build import report as report
    from fsod.structures.detections import Detections as Detections
    from fsod.studies.runner import study as study

_MODULE_BY_NAME = {
    "Detections": "structures.detections",
    "InputError": "errors",
    "Model": "inference.model",
    "Run": "records.run",
    "RunError": "errors",
    "audit": "audits.runner",
    "demo": "commands.demo",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "inspect": "commands.inspect",
    "live": "media.live",
    "load": "inference.model",
    "open_run": "records.run",
    "predict": "commands.predict",
    "read_dataset": "data.loader",
    "read_record": "records.run",
    "report": "reports.build",
    "study": "studies.runner",
    "suggest": "commands.suggest",
    "train": "commands.train",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "probing":
        return import_module("fsod.probing")
    if name == "__version__":
        return import_module("importlib.metadata").version("fsod-energy")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fsod' has no attribute {name!r}")
    return getattr(import_module(f"fsod.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
