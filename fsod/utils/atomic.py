"""Atomic output: a file or directory is written in a hidden staging directory, and then renamed."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fsod.errors import InputError, RunError
from fsod.utils.locks import lock_path


@contextmanager
def write_atomically(path: Path, *, is_directory: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, or an empty directory, that becomes `path` if the block succeeds.

    `path` must not exist, except as an empty directory. With `overwrite`, an existing file is replaced, and an existing
    directory receives the new files and retains its other files.
    """
    path = path.resolve() if is_directory else path
    with ExitStack() as stack:
        try:
            if overwrite:
                (parent := path if is_directory else path.parent).mkdir(parents=True, exist_ok=True)
                staging_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=parent)))
            else:
                staging_directory = stack.enter_context(_claim_staging_directory(path, is_directory))
        except BlockingIOError:
            raise InputError(f"another process is writing {path}; set --out to another path") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

        temporary_path = staging_directory if is_directory else staging_directory / path.name
        try:
            yield temporary_path
            staged_files = list(filter(Path.is_file, staging_directory.iterdir()))
            for staged_file in staged_files:
                with staged_file.open("rb") as file:
                    os.fsync(file.fileno())
            if overwrite:
                for staged_file in staged_files:
                    staged_file.replace(parent / staged_file.name)
            elif _is_available(path, is_directory):
                temporary_path.rename(path)
            else:
                fallback_path = temporary_path.rename(find_free_path(path))
                raise RunError(f"{path} was created by another process; the result is in {fallback_path}")
        except OSError as error:
            raise RunError(f"{path} was not written: {error}") from error


def find_free_path(path: Path) -> Path:
    """Return the first of `path`, `path-2`, `path-3` and so on that does not exist and is not being written."""
    suffix = path.suffix if path.is_file() else ""
    numbered = (path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}") for number in itertools.count(2))
    candidates = itertools.chain([path], numbered)
    return next(name for name in candidates if not (os.path.lexists(name) or _is_being_written(name)))


@contextmanager
def _claim_staging_directory(path: Path, is_directory: bool) -> Iterator[Path]:
    """Yield the locked, empty staging directory of `path`, or raise `BlockingIOError` if it has an owner."""
    staging_directory = _get_staging_directory(path)

    def is_still_linked(descriptor: int) -> bool:
        return staging_directory.exists() and os.path.samestat(os.fstat(descriptor), staging_directory.stat())

    _require_available(path, is_directory)
    staging_directory.mkdir(parents=True, exist_ok=True)
    with lock_path(staging_directory) as descriptor:
        if not is_still_linked(descriptor):  # its owner renamed it before the lock was acquired
            raise BlockingIOError
        try:
            _require_available(path, is_directory)
            for stale_path in staging_directory.iterdir():  # written by a process that was killed
                (shutil.rmtree if stale_path.is_dir() else os.unlink)(stale_path)
            yield staging_directory
        finally:
            if is_still_linked(descriptor):
                shutil.rmtree(staging_directory, ignore_errors=True)


def _get_staging_directory(path: Path) -> Path:
    return path.parent / f".{path.name}.partial"


def _is_being_written(path: Path) -> bool:
    try:
        with lock_path(_get_staging_directory(path)):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)


def _is_available(path: Path, is_directory: bool) -> bool:
    return not os.path.lexists(path) or (is_directory and path.is_dir() and not any(path.iterdir()))


def _require_available(path: Path, is_directory: bool) -> None:
    if not _is_available(path, is_directory):
        raise InputError(f"{path} already exists and is never overwritten; use another output path")
    if path == Path.cwd() or os.path.ismount(path):
        raise InputError(f"--out {path} is the working directory or a mount point; use a subdirectory")
