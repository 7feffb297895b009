"""A parallel map, and process-wide settings that concurrent calls share."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

import cv2


class SharedContext:
    """A reference-counted context manager: the first thread to enter applies it, and the last to exit reverts it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context, self._count, self._lock, self._stack = create_context, 0, threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._count:
                self._stack.enter_context(self._create_context())
            self._count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._count -= 1
            if not self._count:
                self._stack.close()


@SharedContext
@contextmanager
def single_threaded_opencv() -> Iterator[None]:
    """Disable OpenCV's thread pool, which would oversubscribe the cores."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_count)


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` in order, from a thread pool that reads only a few items ahead."""
    with single_threaded_opencv, ThreadPoolExecutor(threads, initializer=initializer) as pool:
        yield from pool.map(function, items, buffersize=2 * threads)
