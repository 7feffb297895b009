"""Benchmark jobs. Each runs in a fresh process, and its result is cached until its code or arguments change."""

import argparse
import csv
import hashlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

type Result = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
PAPER_DATASET = "construction-safety"


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a CSV file with a header."""
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


SUITE = {row["name"]: row for row in read_csv_rows(ROOT / "benchmarks/suite.csv")}
INDUSTRIAL_DATASETS = [name for name, row in SUITE.items() if row["everyday"] == "no"]


def create_parser(description: str | None, data_argument: str = "datasets") -> argparse.ArgumentParser:
    """Return a parser with the positional arguments that most benchmarks take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(data_argument, type=Path, help="a dataset, or the parent directory of those in suite.csv")
    parser.add_argument("weights", type=Path, help="the COCO checkpoint")
    parser.add_argument("out", type=Path, help="the directory for results; repeat the command to resume")
    return parser


def run_job(out: Path, name: str, function: str, env: dict[str, str] | None = None, **arguments: Any) -> Result:
    """Return `benchmarks.<module>.<function>(**arguments)`, from the cache in `out` if possible."""
    path, request = out / f"{name}.json", _build_request(function, env, arguments)
    if not path.exists() or json.loads(path.read_text())["request"] != request:
        print(f"running {name}", file=sys.stderr, flush=True)
        out.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".log").open("w") as log:
            command = [sys.executable, "-m", "benchmarks.jobs", json.dumps(request), str(path.absolute())]
            if subprocess.run(command, env=os.environ | (env or {}), cwd=ROOT, stdout=log, stderr=log).returncode:
                raise SystemExit(f"{name} failed; see {log.name}")
    return json.loads(path.read_text())["result"]


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a Markdown table."""
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def _build_request(function: str, env: dict[str, str] | None, arguments: dict[str, Any]) -> dict[str, Any]:
    module = function.partition(".")[0]
    # The baseline depends on this project only through the task, which is among its arguments.
    code_version = (
        version(packages_distributions()["ultralytics"][0]) if module == "ultralytics_baseline" else _hash_source()
    )
    module_sha256 = hashlib.sha256((ROOT / f"benchmarks/{module}.py").read_bytes()).hexdigest()
    request = {
        "function": function,
        "arguments": arguments,
        "env": env or {},
        "code": [version("torch"), code_version, module_sha256],
    }
    return json.loads(json.dumps(request, default=os.path.abspath))


@cache
def _hash_source() -> str:
    paths = sorted(path for package in ("fsod", "energy", "yolov8_lite") for path in (ROOT / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    module_name, function_name = job["function"].split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)(**job["arguments"])
    Path(sys.argv[2]).write_text(json.dumps({"request": job, "result": result}, indent=1))
