"""Shares jobs among threads. Each takes the next when it is free, and none spins, so a busy machine costs little."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def share(work: Callable[[Job], Result], jobs: Sequence[Job], threads: int) -> list[Result]:
    """`work(job)` for each, in order. The caller is one of the threads."""
    helpers = min(threads, len(jobs)) - 1
    if helpers < 1:
        return [work(job) for job in jobs]
    waiting = iter(list(enumerate(jobs)))

    def take_jobs() -> dict[int, Result]:
        return {index: work(job) for index, job in waiting}

    with ThreadPoolExecutor(helpers, "corral-cnn") as pool:
        futures = [pool.submit(take_jobs) for _ in range(helpers)]
        results = take_jobs()
    for future in futures:
        results |= future.result()
    return [results[index] for index in range(len(jobs))]
