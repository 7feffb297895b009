import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import FSOD_COMMAND, STUDY_FLAGS, STUDY_GRID, read_tree, require_package, sample_task, wait_until

import fsod
from fsod import InputError
from fsod.config.settings import Settings
from fsod.studies.manifest import ContentHasher
from fsod.studies.worker import TrialJob, Worker, _Reply
from fsod.utils.locks import lock_host


def test_resumed_study_preserves_finished_runs(completed_study):
    before = completed_study.runs_before_resume
    assert 0 < len(before) < 4
    assert {directory: read_tree(directory) for directory in before} == before
    assert sorted(path.name for path in (completed_study.out / "runs").iterdir()) == sorted(
        completed_study.result.finished
    )
    assert len(completed_study.result.finished) == 4


def test_invalid_trials_are_recorded_as_failures(completed_study):
    assert ["--shots 99" in message for message in completed_study.result.failures.values()] == [True] * 2


def test_study_passes_audit(completed_study):
    assert fsod.audit(completed_study.out).passed


def test_trials_share_task_and_equal_single_run(completed_study, train_run):
    det, head = (
        fsod.read_record(next(completed_study.out.glob(f"runs/*-k2-{strategy}-*"))) for strategy in ("det", "head")
    )
    assert det.task.support == head.task.support
    assert train_run(completed_study.data, 2, epochs=2, imgsz=64).modules == head.modules


@pytest.fixture
def moved_data(completed_study, tmp_path):
    return Path(shutil.copytree(completed_study.data, tmp_path / completed_study.data.name))


def test_moved_dataset_resumes(completed_study, moved_data, pretrained_run):
    assert not fsod.study(moved_data, completed_study.out, weights=pretrained_run, dry_run=True, **STUDY_GRID).pending


def test_changed_inputs_are_rejected(completed_study, moved_data, trained_run):
    (moved_data / "train/train-029.txt").write_text("")
    with pytest.raises(
        InputError, match=r"(?s)dataset .* has changed.*weights have changed.*imgsz has changed from 64 to 96"
    ):
        fsod.study(moved_data, completed_study.out, weights=trained_run, **STUDY_GRID | {"imgsz": 96})


def test_failed_trials_set_exit_status(completed_study, pretrained_run, run_cli):
    result = run_cli(
        "study",
        completed_study.data,
        *STUDY_FLAGS,
        "--shots",
        "1,99",
        "--weights",
        pretrained_run,
        "--out",
        completed_study.out,
    )
    assert result.status == 1
    assert "2 finished, 0 to run, 2 invalid" in result.stderr


def test_dry_run_writes_nothing(run_cli, shapes, tmp_path):
    result = run_cli("study", shapes, "--weights", "none", "--out", tmp_path / "out", "--dry-run")
    assert result.status == 0
    assert "108 in total" in result.stderr
    assert not any(tmp_path.iterdir())


def test_user_module_does_not_shadow_package_in_worker(shapes, pretrained_run, tmp_path, monkeypatch):
    (tmp_path / "energy.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    assert fsod.study(
        shapes, "study", weights=pretrained_run, **STUDY_GRID | {"shots": [1], "strategies": ["det"]}
    ).finished


@pytest.fixture(scope="module")
def worker():
    with Worker() as instance:
        yield instance


@pytest.fixture
def task(shapes_copy):
    return sample_task(fsod.read_dataset(shapes_copy), 1)


@pytest.fixture
def job(task, shapes_copy, tmp_path):
    """A job with a wrong checksum for its weights."""
    settings = Settings.parse_values(data=shapes_copy, shots=1, weights="none")
    return TrialJob(
        settings=settings,
        task_sha256=ContentHasher().hash_task(task),
        weights_sha256="wrong",
        run_directory=tmp_path / "run",
    )


@pytest.mark.parametrize(("suffix", "addition"), [(".jpg", b"\0"), (".txt", b"\n0 0.5 0.5 0.3 0.3\n")])
def test_worker_rejects_changed_data(worker, job, task, suffix, addition):
    path = Path(task.query[0].path).with_suffix(suffix)
    path.write_bytes(path.read_bytes() + addition)
    assert "the dataset at" in worker.run_trial(job)


def test_worker_waits_for_host_lock(worker, job):
    with ThreadPoolExecutor() as pool:
        with lock_host():
            future, inode = pool.submit(worker.run_trial, job), os.stat(os.environ["FSOD_HOST_LOCK"]).st_ino
            wait_until(
                lambda: any(
                    "->" in line and f":{inode} " in line for line in Path("/proc/locks").read_text().splitlines()
                )
            )
            assert not future.done()
        assert "the weights at" in future.result()


@pytest.mark.parametrize(("contended_count", "expected"), [(1, [False, False]), (9, [False, False, True])])
def test_contended_trial_is_retried_up_to_limit(job, monkeypatch, contended_count, expected):
    attempts = []

    def send_job(_, job):
        attempts.append(job.allow_contention)
        return _Reply(is_contended=len(attempts) <= contended_count and not job.allow_contention)

    monkeypatch.setattr(Worker, "_send_job", send_job)
    assert Worker().run_trial(job) is None
    assert attempts == expected


@contextmanager
def start_dask(*arguments):
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(
        [sys.executable, "-m", "dask", *map(str, arguments), *options], stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@require_package("distributed")
def test_cluster_study_survives_killed_worker(completed_study, pretrained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    scheduler_file = tmp_path / "scheduler.json"
    with start_dask("scheduler", "--port", 0, "--scheduler-file", scheduler_file):
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().strip().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        worker_arguments = ("worker", address, "--nthreads", 1, "--no-nanny")
        with start_dask(*worker_arguments):
            flags = [*STUDY_FLAGS, "--weights", pretrained_run, "--scheduler", address, "--out", tmp_path / "out"]
            process = subprocess.Popen([*FSOD_COMMAND, "study", completed_study.data, *flags])
            wait_until(lambda: any(tmp_path.glob("tmp*/.run.partial")))
        with start_dask(*worker_arguments), start_dask(*worker_arguments):
            assert process.wait(timeout=200) == 0
    for name in completed_study.result.finished:
        assert (
            fsod.read_record(tmp_path / "out/runs" / name).modules
            == fsod.read_record(completed_study.out / "runs" / name).modules
        )
    assert fsod.audit(tmp_path / "out/runs" / name).passed


def test_study_audit_prints_one_row_per_run(completed_study, run_cli):
    lines = run_cli("audit", completed_study.out).stdout.splitlines()
    table = lines[[line.split() for line in lines].index(["run", "passed", "skipped", "failed"]) + 1 : -1]
    assert sorted(line.split()[0] for line in table) == sorted(completed_study.result.finished)
