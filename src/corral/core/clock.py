"""The clock that time budgets follow. It stands still while kernels compile, which only a machine's first run does."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_pauses = 0  # under way; they nest
_paused_at = _paused_seconds = 0.0


def now() -> float:
    """Seconds since some moment in the past. On Windows, `time.monotonic` would advance only 64 times a second."""
    with _lock:
        return (_paused_at if _pauses else time.perf_counter()) - _paused_seconds


def pause() -> None:
    global _pauses, _paused_at
    with _lock:
        if not _pauses:
            _paused_at = time.perf_counter()
        _pauses += 1


def resume() -> None:
    global _pauses, _paused_seconds
    with _lock:
        _pauses -= 1
        if not _pauses:
            _paused_seconds += time.perf_counter() - _paused_at


@contextmanager
def paused() -> Iterator[None]:
    pause()
    try:
        yield
    finally:
        resume()
