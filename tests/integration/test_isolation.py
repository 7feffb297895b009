"""The library inside another program: threads, global state and the network."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest
import torch
from helpers import require_package, run_python

import fsod


@pytest.fixture
def pool():
    """A thread pool. After the test, the global state must be unchanged."""

    def get_state():
        return sys.stdout, torch.get_num_threads(), cv2.getNumThreads(), torch.get_rng_state().tolist()

    expected = get_state()
    with ThreadPoolExecutor(4) as executor:
        yield executor
    assert get_state() == expected


def test_loading_is_thread_safe(coco_weights, pool):
    assert set(pool.map(lambda _: len(fsod.load(coco_weights).classes), range(8))) == {80}


def test_evaluation_is_thread_safe(trained_run, shapes, pool):
    assert set(pool.map(lambda _: fsod.evaluate(trained_run, shapes).map50_95, range(4))) == {
        trained_run.metrics.map50_95
    }


def test_training_is_thread_safe(train_run, tmp_path, pool):
    def train_weights(name):
        return train_run(recipe="paper", epochs=2, threads=1, out=tmp_path / name).modules

    assert list(pool.map(train_weights, "abc")) == [train_weights("serial")] * 3


def test_training_works_under_caller_pytorch_settings(train_run):
    convolutions = torch.backends.cudnn.conv
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        with torch.no_grad():
            assert train_run(epochs=1).training.steps > 0
        assert convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = previous


def test_imports_do_not_change_global_state():
    code = """
import logging, os, sys, torch, cv2
get_state = lambda: (dict(os.environ), torch.get_num_threads(), cv2.getNumThreads(), logging.root.handlers[:])
expected = get_state()
import energy, yolov8_lite
from fsod import *
assert get_state() == expected
assert "ultralytics" not in sys.modules
"""
    process = run_python(code)
    assert process.returncode == 0, process.stderr


@require_package("openvino")
def test_commands_do_not_use_network(trained_run, shapes, frames, pretrained_run, tmp_path):
    """Telemetry would be sent by a child process, and only outside CI, so the hook writes to a file."""
    code = """
import json, sys, fsod.cli
def block_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        open("attempts", "a").write(event)
        raise OSError("blocked by the test")
sys.addaudithook(block_network)
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        fsod.cli.main()
    except SystemExit as error:
        assert not error.code, sys.argv
assert "nncf" in sys.modules
assert "openvino_telemetry.main" not in sys.modules
"""
    commands = [
        f"train {shapes} --shots 1 --epochs 1 --imgsz 64 --select best --weights {pretrained_run.folder} --out run",
        f"export {trained_run.folder} --format openvino --int8 --out a_openvino_model",
        f"predict a_openvino_model {shapes}/test",
        f"eval a_openvino_model {shapes}",
        f"suggest {frames} --count 2 --weights {pretrained_run.folder}",
        "report run",
        "audit run",
    ]
    (home := tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in ("CI", "ORT_DISABLE_TELEMETRY")}
    process = run_python(
        code, json.dumps([line.split() for line in commands]), cwd=tmp_path, env=environment | {"HOME": str(home)}
    )
    assert process.returncode == 0, process.stderr
    assert not (tmp_path / "attempts").exists()
    assert not (home / "intel").exists()
