"""Advisory file locks, which the kernel releases when the holder is killed."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path


@contextmanager
def lock_path(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[int]:
    """Hold an exclusive lock on a file or directory, and yield its descriptor.

    If another process holds it, call `on_wait` and block. Without `on_wait`, raise `BlockingIOError`.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait is None:
                raise
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def lock_host() -> AbstractContextManager[int]:
    """Return the lock that allows one study at a time to use this host's CPU."""
    path = Path(os.environ.get("FSOD_HOST_LOCK", "/tmp/fsod-energy.lock"))  # TMPDIR differs between users
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)  # readable by every user, whatever the umask
    return lock_path(path, lambda: logging.getLogger("fsod").info("Waiting for another study's run on this host"))
