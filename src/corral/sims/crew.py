"""Threads that help with a large batch. They sleep between steps, and a late one costs nothing."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from corral.core.spaces import Array

Inbox: TypeAlias = "queue.SimpleQueue[tuple[Array, tuple[Any, ...]] | None]"


class Crew:
    """Has one thread for each piece of working memory call `work(job, memory, *arguments)`."""

    def __init__(self, work: Callable[..., object], memories: list[Array]) -> None:
        self._inboxes: list[Inbox] = [queue.SimpleQueue() for _ in memories]
        self._threads = [
            threading.Thread(target=_serve, args=(work, memory, inbox), name="corral-sim", daemon=True)
            for memory, inbox in zip(memories, self._inboxes, strict=True)
        ]
        self._dismiss = weakref.finalize(self, _dismiss, self._inboxes)
        for thread in self._threads:
            thread.start()

    def offer(self, job: Array, arguments: tuple[Any, ...]) -> None:
        for inbox in self._inboxes:
            if inbox.empty():  # else its thread has no core, or was left behind by a fork
                inbox.put((job, arguments))

    def close(self) -> None:
        self._dismiss()
        for thread in self._threads:
            thread.join()


def _serve(work: Callable[..., object], memory: Array, inbox: Inbox) -> None:
    while (message := inbox.get()) is not None:
        work(message[0], memory, *message[1])


def _dismiss(inboxes: list[Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
