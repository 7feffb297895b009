"""Live sources: a reader thread, of whose frames the consumer takes only the newest."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from fsod.errors import InputError
from fsod.media.frame import Frame


def live(arrays: Iterable[np.ndarray]) -> Iterator[Frame]:
    """Return frames for `Model.stream` from (H, W, 3) uint8 RGB arrays. Frames are dropped while the model is busy."""
    start = time.monotonic()

    def to_frame(index: int, rgb: np.ndarray) -> Frame:
        if rgb.dtype != np.uint8 or rgb.shape[2:] != (3,):
            raise InputError(f"expected a uint8 array of shape (H, W, 3), got {rgb.dtype} {rgb.shape}")
        pixels = rgb.copy()  # camera libraries reuse their buffers
        return Frame(lambda _: pixels, None, index, round(time.monotonic() - start, 4))

    return drop_stale_frames(itertools.starmap(to_frame, enumerate(arrays)))


def drop_stale_frames(frames: Iterator[Frame], timeout_seconds: float | None = None) -> Iterator[Frame]:
    """Yield the latest frame, or raise `TimeoutError`. A thread reads continuously, to drain the source's buffer."""
    latest: list[Frame] = []
    changed, stop_event = threading.Condition(), threading.Event()

    def read_frames() -> None:
        for frame in itertools.takewhile(lambda _: not stop_event.is_set(), frames):
            with changed:
                latest[:] = [frame]
                changed.notify()

    def notify_consumer(_: Future[None]) -> None:
        with changed:
            changed.notify()

    reader = run_in_daemon_thread(read_frames)
    reader.add_done_callback(notify_consumer)
    try:
        for yielded_count in itertools.count():
            with changed:
                if not changed.wait_for(lambda: latest or reader.done(), timeout_seconds):
                    raise TimeoutError
                if not latest:
                    break
                frame = latest.pop()
            yield replace(frame, dropped_count=frame.index - yielded_count)
    finally:
        stop_event.set()
        with changed:
            changed.wait_for(reader.done, 1)
    reader.result()


def run_in_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start a call that may block in native code, where it would prevent signal handlers and the interpreter's exit."""
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # raised again by `future.result`
            future.set_exception(error)

    threading.Thread(target=run_function, name="fsod-frames", daemon=True).start()
    return future
