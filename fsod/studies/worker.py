"""Running trials with comparable energy readings: one at a time per host, each in a fresh process.

The worker imports PyTorch once and forks for each trial, so a trial has no import cost and no warm caches.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fsod.commands.train import execute_run
from fsod.config.settings import Settings
from fsod.data.loader import read_merged_dataset
from fsod.data.task import build_task
from fsod.errors import CpuContentionError, InputError, RunError
from fsod.inference.weights import resolve_weights
from fsod.studies.manifest import ContentHasher
from fsod.utils.files import compute_file_sha256
from fsod.utils.locks import lock_host
from fsod.utils.process import build_module_command

MAX_ATTEMPTS = 3


class TrialJob(BaseModel):
    """What a worker needs to run a trial, and to verify that its copies of the inputs match the study's."""

    settings: Settings
    task_sha256: str
    weights_sha256: str | None
    run_directory: Path
    allow_contention: bool = False


class _Reply(BaseModel):
    error: str | None = None
    is_contended: bool = False


class Worker:
    """A client of the worker process, which it starts on demand."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.communicate()

    def run_trial(self, job: TrialJob) -> str | None:
        """Return an error message, or None. A trial with CPU contention is repeated, and its last attempt is kept."""
        for attempt in range(1, MAX_ATTEMPTS + 1):
            reply = self._send_job(job.model_copy(update={"allow_contention": attempt == MAX_ATTEMPTS}))
            if not reply.is_contended:
                break
            logging.getLogger("fsod").info("Repeating a trial, because %s", reply.error)
        return reply.error

    def _send_job(self, job: TrialJob) -> _Reply:
        if not self._process or self._process.poll() is not None:
            command, pipe = build_module_command("fsod.studies.worker"), subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8", start_new_session=True)
        assert self._process.stdin and self._process.stdout
        print(job.model_dump_json(), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        return _Reply.model_validate_json(line) if line else _Reply(error="the worker process exited")


def _serve_jobs() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a library's output must not reach the replies
    with lock_host():
        import fsod.pipeline  # noqa: F401

    for line in sys.stdin.buffer:
        read_descriptor, write_descriptor = os.pipe()
        if (child_pid := os.fork()) == 0:
            try:
                threading.Thread(target=_exit_with_client, daemon=True).start()
                os.write(write_descriptor, _execute_job(TrialJob.model_validate_json(line)).model_dump_json().encode())
            finally:
                os._exit(0)
        os.close(write_descriptor)
        with os.fdopen(read_descriptor, "rb") as pipe:
            reply = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        reply = reply or _Reply(error=f"the trial's process exited with status {status}").model_dump_json().encode()
        try:
            replies.write(reply + b"\n")
        except BrokenPipeError:
            break
    os._exit(0)


def _exit_with_client() -> None:
    """The client sends nothing during a trial, so this read returns only when the client has exited."""
    os.read(0, 1)
    os._exit(1)


def _execute_job(job: TrialJob) -> _Reply:
    settings = job.settings
    try:
        with lock_host():
            task = build_task(read_merged_dataset(settings.data, unlabelled=settings.unlabelled), settings)
            if ContentHasher().hash_task(task) != job.task_sha256:
                raise InputError(f"the dataset at {settings.data} differs from the study's; copy it again")
            weights = resolve_weights(settings.weights)
            if (weights and compute_file_sha256(weights)) != job.weights_sha256:
                raise InputError(f"the weights at {weights} differ from the study's; copy them again")
            execute_run(settings, job.run_directory, False, job.allow_contention)
    except CpuContentionError as error:
        return _Reply(error=str(error), is_contended=True)
    except Exception as error:  # a failed trial is recorded, and the study continues
        message = str(error) if isinstance(error, InputError | RunError) else repr(error)
        return _Reply(error=f"on {socket.gethostname()}: {message}".encode(errors="backslashreplace").decode())
    return _Reply()


if __name__ == "__main__":
    _serve_jobs()
