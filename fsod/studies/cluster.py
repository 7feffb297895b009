"""Running trials on a Dask cluster. Results are returned as bytes, so they need no shared file system."""

import logging
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from fsod.errors import InputError, RunError
from fsod.records.run import RUN_FILES
from fsod.studies.worker import TrialJob, Worker
from fsod.utils.atomic import write_atomically
from fsod.utils.optional_imports import import_optional

_worker, _worker_lock = Worker(), threading.Lock()


def run_remote_trial(job: TrialJob) -> str | dict[str, bytes]:
    """On a Dask worker, return the run's files by name, or an error message."""
    with _worker_lock, tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        error = _worker.run_trial(job.model_copy(update={"run_directory": run_directory}))
        return error or {name: (run_directory / name).read_bytes() for name in RUN_FILES}


def run_on_cluster(address: str, jobs: dict[str, TrialJob]) -> Iterator[tuple[str, str | None]]:
    """Yield each trial's name and error message as it finishes. Dask resubmits the trial of a lost worker."""
    distributed = import_optional("distributed")
    try:
        client = distributed.Client(address, timeout=20, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot connect to --scheduler {address}: {error}") from error
    with client:
        if not client.nthreads():
            logging.getLogger("fsod").info("The scheduler has no workers; waiting for one to join")
        names = {
            client.submit(run_remote_trial, job, pure=False, priority=-index): name
            for index, (name, job) in enumerate(jobs.items())
        }
        for future in distributed.as_completed(list(names), loop=client.loop):
            name = names.pop(future)
            try:
                result = future.result()
            except Exception as error:  # Dask re-raises any exception of a worker
                if future.cancelled():
                    raise RunError("the scheduler connection was lost; repeat the command to resume") from error
                result = repr(error)
            future.release()
            if not isinstance(result, str):
                with write_atomically(jobs[name].run_directory, is_directory=True) as staging_directory:
                    for file_name in RUN_FILES:
                        (staging_directory / file_name).write_bytes(result[file_name])
            yield name, result if isinstance(result, str) else None
