"""Threads that help with a large batch. They sleep between steps, and the caller never waits for one to wake."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from corral.core.load import spare_cores
from corral.core.spaces import Array

Inbox: TypeAlias = "queue.SimpleQueue[tuple[Array, tuple[Any, ...]] | None]"


class ThreadPool:
    """Up to `size` threads, which start with the first job. Each has working memory of its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._inboxes: list[Inbox] = []
        self._threads: list[threading.Thread] = []
        self._stop_threads = weakref.finalize(self, _stop_threads, self._inboxes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, (self._size,)

    def submit(
        self, work: Callable[..., object], job: Array, new_memory: Callable[[], Array], arguments: tuple[Any, ...]
    ) -> None:
        """Have each thread that has a spare core call `work(job, memory, *arguments)`."""
        helpers = spare_cores(self._size + 1) - 1  # one that lost its core in mid-job would keep the caller waiting
        while len(self._threads) < helpers:
            inbox: Inbox = queue.SimpleQueue()
            self._inboxes.append(inbox)
            thread = threading.Thread(target=_serve, args=(work, new_memory(), inbox), name="corral-sim", daemon=True)
            self._threads.append(thread)
            thread.start()
        for inbox in self._inboxes[:helpers]:
            if inbox.empty():  # otherwise its thread is still waiting for a core, or did not survive a fork
                inbox.put((job, arguments))

    def close(self) -> None:
        """Stop the threads. The caller does all of any later job by itself."""
        self._size = 0
        self._stop_threads()
        self._inboxes.clear()
        for thread in self._threads:
            thread.join()


def _serve(work: Callable[..., object], memory: Array, inbox: Inbox) -> None:
    while (message := inbox.get()) is not None:
        work(message[0], memory, *message[1])


def _stop_threads(inboxes: list[Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
