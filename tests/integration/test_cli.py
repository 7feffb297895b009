import json
import os
import re
import signal
import subprocess
from functools import partial

import pytest
from helpers import FSOD_COMMAND, make_coco_json, read_tree, run_python, wait_until, write_tree

import fsod
from fsod.records.run import RUN_FILES

COMMANDS = ["demo", "inspect", "suggest", "train", "eval", "predict", "export", "audit", "study", "report"]
COMMANDS += ["energy doctor", "energy run", "energy calibrate", "energy compare"]


@pytest.fixture
def train_briefly(run_cli, shapes, pretrained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSOD_WEIGHTS", str(pretrained_run.folder))
    return partial(run_cli, "train", shapes, "--shots", 1, "--epochs", 2, "--imgsz", 64, "--tdp", 28)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_example(run_cli, command):
    assert f"fsod {command}" in run_cli(*command.split(), "--help").stdout.partition("Example:")[2]


def test_demo_converges(run_cli, pretrained_run, tmp_path):
    assert run_cli("demo", "--weights", pretrained_run, "--out", tmp_path / "demo").status == 0
    assert (tmp_path / "demo/detections.png").exists()
    assert fsod.read_record(tmp_path / "demo/stage-2").metrics.map50 > 70


def test_train_numbers_default_directories(train_briefly, tmp_path):
    for name in ("shapes-k1-lean", "shapes-k1-lean-2"):
        assert train_briefly().status == 0
        assert {path.name for path in (tmp_path / "runs" / name).iterdir()} == set(RUN_FILES)


def test_train_prints_aligned_summary(train_briefly, tmp_path):
    fields = {line[:11].strip(): line[11:] for line in train_briefly().stdout.splitlines()}
    record = fsod.read_record(tmp_path / fields["Output"])
    assert list(fields) == ["mAP50-95", "mAP50", "F1", "Holds for", "Training", "Command", "Energy", "EF", "Output"]
    assert fields["mAP50-95"].startswith(f"{record.metrics.map50_95:.1f} (95% CI")
    assert fields["Energy"].startswith("estimated (curve)")


def test_verbose_adds_details(train_briefly):
    default, verbose = train_briefly(), train_briefly("--verbose")
    for text in ("349 tensors loaded, 6 new", "TDP of 28 W (set by the user)", "Class AP", "Thresholds", "Phases"):
        assert text in verbose.stderr + verbose.stdout
        assert text not in default.stderr + default.stdout


def test_predict_prints_cost_and_energy_source(run_cli, trained_run, shapes, tmp_path):
    stdout = run_cli("predict", trained_run, shapes / "test", "--out", tmp_path, "--verbose").stdout
    for text in ("in 10 images", "J per image after warm-up", "estimated (curve)", "as much as the fine-tuning"):
        assert text in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --shots 1", "nowhere: no such file"),
        ("DATA --shots 0", "invalid value 0 for shots"),
        ("DATA --shots many", "invalid value 'many' for --shots"),
        ("DATA --shots 99", r"class 'star' has \d+ training images"),
        ("DATA --shots 1 --classes moon", "unknown class 'moon' in --classes; the dataset has star"),
        ("DATA --shots 1 --strategy all", "'all' is not one of 'det', 'head', 'full'"),
        ("DATA --shots 1 --imgsz 100", "multiple of 32"),
        ("DATA --shots 1 --budget-wh nan", "invalid value nan for budget_wh"),
        ("DATA --shots 1 --budget-wh 1 --epochs 2", "set only one"),
        ("DATA --shots 1 --weights none --budget-seconds 0.001 --imgsz 64", r"use at least [\d.]+"),
        ("DATA --shots 1 --weights missing.pt", "missing.pt: no such file"),
        ("DATA --shots 1 --weights DATA/classes.txt", "not a YOLOv8"),
        ("DATA --shots 1 --probe rapl", "rapl probe is absent"),
        ("DATA --shots 1 --probe guess", "unknown probe"),
        ("DATA --shots 1 --device cuda:99", "cuda:99 is unavailable"),
        ("DATA --shots 1 --out DATA", "already exists"),
        ("DATA --shots 1 --out DATA/classes.txt/run", "cannot write"),
    ],
)
def test_invalid_input_exits_with_status_2(run_cli, shapes, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run_cli("train", *(word.replace("DATA", str(shapes)) for word in arguments.split()))
    assert result.status == 2
    assert re.search(message, result.stderr.splitlines()[-1])
    assert not result.stdout
    assert not read_tree(tmp_path)


@pytest.mark.parametrize("data", [".", "annotations/x.json"])
def test_default_output_inside_dataset_is_rejected(run_cli, tmp_path, monkeypatch, data):
    monkeypatch.chdir(write_tree(tmp_path, {"images/a.jpg": None, "annotations/x.json": make_coco_json()}))
    assert "is inside the input" in run_cli("train", data, "--shots", 1).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_leaves_directory_usable(shapes, pretrained_run, train_run, tmp_path, signal_number):
    out, log_path = tmp_path / "runs/run", tmp_path / "log"
    command = [
        *FSOD_COMMAND,
        "train",
        shapes,
        "--shots",
        "2",
        "--epochs",
        "9999",
        "--weights",
        pretrained_run,
        "--out",
        out,
    ]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, stderr=log, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        )
    wait_until(lambda: "Task" in log_path.read_text())
    process.send_signal(signal_number)
    assert process.wait() != 0
    assert "Traceback" not in log_path.read_text()
    assert [path.name for path in out.parent.iterdir()] == [".run.partial"] * (signal_number == signal.SIGKILL)
    train_run(epochs=1, out=out)
    assert list(out.parent.iterdir()) == [out]


def test_out_of_memory_error_suggests_options(shapes, pretrained_run, tmp_path):
    code = """
import resource, psutil, fsod.cli, fsod.pipeline
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
fsod.cli.main()
"""
    flags = ["--shots", 1, "--batch", 1024, "--imgsz", 320, "--threads", 1, "--weights", pretrained_run.folder]
    process = run_python(code, "train", shapes, *flags, "--out", tmp_path / "run")
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("fsod: out of memory; lower --batch")
    assert not read_tree(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_json_option(run_cli, command):
    assert "--json" in run_cli(*command.split(), "--help").stdout


def test_json_output_is_the_only_standard_output(train_briefly, run_cli):
    run_directory = json.loads(train_briefly("--json").stdout)["folder"]
    assert os.path.isfile(json.loads(run_cli("report", run_directory, "--json").stdout)["path"])


def test_inspect_merges_datasets(run_cli, shapes, frames):
    assert json.loads(run_cli("inspect", shapes, frames, "--json").stdout)["splits"]["train"]["images"] == 42


def test_unreadable_directories_are_named_or_skipped(shapes_copy):
    (shapes_copy / "lost+found").mkdir(0)
    code = """
import os, fsod
from fsod.inference.weights import resolve_checkpoint_path
from fsod.media.sources import expand_sources
read_dataset, InputError = fsod.read_dataset, fsod.InputError
os.getuid() or os.setuid(65534)
print(len(expand_sources(".").paths))
for function in (read_dataset, expand_sources, resolve_checkpoint_path):
    try:
        function("lost+found/data")
    except InputError as error:
        print(error)
"""
    process = run_python(code, cwd=shapes_copy)
    assert process.stdout.startswith("48\n")
    assert process.stdout.count("Permission denied") == 3
    assert "lost+found: Permission denied" in process.stderr
