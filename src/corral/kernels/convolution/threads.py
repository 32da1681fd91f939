"""Shares jobs among threads. Each takes the next when it is free, and none spins, so a busy machine costs little."""

from collections.abc import Callable, Sequence
from threading import Thread
from typing import TypeVar

from corral.core.load import spare_cores

Job = TypeVar("Job")
Result = TypeVar("Result")


def share(work: Callable[[Job], Result], jobs: Sequence[Job], threads: int) -> list[Result]:
    """`work(job)` for each, in order. The caller is one of the threads."""
    helpers = spare_cores(min(threads, len(jobs))) - 1
    if helpers < 1:
        return [work(job) for job in jobs]
    waiting = iter(list(enumerate(jobs)))
    results: dict[int, Result] = {}
    failures: list[BaseException] = []

    def take_jobs() -> None:
        try:
            for index, job in waiting:
                results[index] = work(job)
        except BaseException as error:
            failures.append(error)

    # Not an executor, which refuses work once the main thread has ended. A run may be on another.
    started = [Thread(target=take_jobs, name="corral-cnn") for _ in range(helpers)]
    for thread in started:
        thread.start()
    take_jobs()
    for thread in started:
        thread.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(jobs))]
