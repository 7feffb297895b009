import json
import signal
import subprocess
import sys
import time

from helpers import FSOD_COMMAND, run_python, wait_until

from energy import host
from energy.calibration import load_calibration
from energy.comparison import Recording, WorkloadResult

START_UNIX = 1_800_000_000


def test_doctor_gives_fix_for_every_unavailable_probe(run_cli):
    diagnoses = {entry["probe"]: entry for entry in json.loads(run_cli("energy", "doctor", "--json").stdout)}
    assert len(diagnoses) == 9
    assert diagnoses["estimate"]["status"] == "works"
    assert diagnoses["rapl"]["status"] == "absent"
    assert all(entry["fix"] for entry in diagnoses.values() if entry["status"] != "works")


def test_doctor_check_is_skipped_without_counters(run_cli, monkeypatch):
    monkeypatch.setattr("energy.diagnostics.PROBES", ["rapl", "curve"])
    assert "Result: not checked" in run_cli("energy", "doctor", "--check").stdout


def test_calibrate_requires_hardware_reference(run_cli):
    assert "needs a hardware --reference" in run_cli("energy", "calibrate").stderr


def test_calibrate_reuses_recording_with_later_wall_log(run_cli, tmp_path, monkeypatch):
    utilizations = [0, 1, 0.5, 0.5, 0.1, 1, 0.3, 0.85, 0.2, 0.7, 1, 0.4, 0.15, 0.9, 0.6, 0.5]
    steps = [
        WorkloadResult("steps", START_UNIX + 10 * index, START_UNIX + 10 * index + 9, value, {})
        for index, value in enumerate(utilizations)
    ]
    monkeypatch.setattr("energy.comparison.record_workloads", lambda *_: Recording(steps, {}, {}, {}))
    arguments = ("energy", "calibrate", "--wall-log", tmp_path / "plug.csv", "--out", tmp_path / "model.json")
    assert "add --reuse-loads" in run_cli(*arguments).stderr
    rows = (f"{START_UNIX + second},{20 + 40 * utilizations[second // 10]}\n" for second in range(160))
    (tmp_path / "plug.csv").write_text("time,power_w\n" + "".join(rows))
    assert "0.0% on held-out workloads" in run_cli(*arguments, "--reuse-loads").stdout
    model = load_calibration(tmp_path / "model.json")
    assert model.predict_watts(0.5) == 40
    assert model.cpu_model == host.get_cpu_model()
    assert "entire system" in model.reference


def test_compare_with_estimated_reference_shows_only_agreement(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("energy.diagnostics.list_working_probes", lambda _: ["estimate"])
    assert "agreement only" in run_cli("energy", "compare", "--seconds", 1, "--out", tmp_path).stdout
    document = json.loads((tmp_path / "comparison.json").read_text())
    assert document["agreement_only"]
    assert {load["kind"] for load in document["loads"]} == {"idle", "stepped", "bursty", "training"}
    assert (tmp_path / "power.png").read_bytes().startswith(b"\x89PNG")


def test_run_passes_through_output_and_status(tmp_path):
    command = [
        *FSOD_COMMAND,
        "energy",
        "run",
        "--json",
        tmp_path / "cost.json",
        "--",
        "sh",
        "-c",
        'echo "$0"; exit 7',
        "a  $b",
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 7
    assert process.stdout == "a  $b\n"
    assert "estimated (curve)" in process.stderr
    assert json.loads((tmp_path / "cost.json").read_text())["joules"] > 0


def test_run_does_not_import_pytorch():
    code = "import atexit, sys, fsod.cli; atexit.register(lambda: print('torch' in sys.modules)); fsod.cli.main()"
    assert run_python(code, "energy", "run", "--", "true").stdout == "False\n"


def test_run_exits_with_127_for_missing_program(run_cli):
    assert run_cli("energy", "run", "--", "no-such-program").status == 127


def test_run_forwards_signals(tmp_path):
    child = [sys.executable, "-c", "import sys, time; open(sys.argv[1], 'w'); time.sleep(60)", tmp_path / "started"]
    process = subprocess.Popen([*FSOD_COMMAND, "energy", "run", "--json", tmp_path / "cost.json", "--", *child])
    wait_until((tmp_path / "started").exists)
    time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == json.loads((tmp_path / "cost.json").read_text())["exit_status"] == 143
