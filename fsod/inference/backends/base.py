"""The `Backend` protocol, and thread management for the ONNX Runtime and OpenVINO backends."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from fsod.utils.threads import parallel_map, single_threaded_opencv


class Backend(Protocol):
    """Runs the network in one runtime."""

    classes: list[str]
    input_wh: tuple[int, int] | None  # None if it accepts any multiples of 32
    precision: str

    def predict_candidates(self, content: Any, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (M, 4) xyxy boxes and (M, K) scores of a tile's anchors that have a score above `min_score`."""

    def use_threads(self) -> AbstractContextManager[None]:
        """Return a context in which each image uses all threads."""

    def map_images[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` in order, with one thread per item."""


class SessionBackend:
    """A base for runtimes that fix their thread count at load time. It keeps one session per thread count."""

    def __init__(self, threads: int) -> None:
        self._threads, self._local, self._lock = threads, threading.local(), threading.Lock()
        self._sessions: dict[int, Any] = {}

    @contextmanager
    def use_threads(self) -> Iterator[None]:
        """Give the calling thread's requests all threads."""
        self._local.threads_per_request = self._threads
        try:
            with single_threaded_opencv:
                yield
        finally:
            self._local.threads_per_request = 1

    def map_images[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` in order, with one thread per item."""
        return parallel_map(function, items, self._threads)

    def _get_session(self) -> Any:
        threads_per_request = getattr(self._local, "threads_per_request", 1)
        with self._lock:
            if threads_per_request not in self._sessions:
                self._sessions[threads_per_request] = self._create_session(threads_per_request)
            return self._sessions[threads_per_request]

    def _create_session(self, threads_per_request: int) -> Any:
        raise NotImplementedError
