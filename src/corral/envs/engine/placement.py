"""Which process steps which envs. This changes speed and what survives a crash, never the results."""

import itertools
import math
from dataclasses import dataclass

import psutil

from corral.core.load import spare_cores
from corral.envs.engine.probe import MIN_WAIT_SECONDS, StepCost

_MIN_SHARE_SECONDS = 40e-6  # less work than this does not pay for handing it to a worker
_MIN_BRIEF_SHARE_SECONDS = 200e-6  # the same, where few steps must also pay for starting the worker
_MIN_BUSY_SHARE_SECONDS = 1e-3  # the same, where the worker must first win a core from another program
_LONG_SHARE_SECONDS = 10e-3  # from here a worker does better than the parent, who can then serve envs as they fall due
_MAX_WAITING_WORKERS = 64
_WORKER_BYTES = 200e6  # a cautious guess, for workers that outnumber the cores


@dataclass(frozen=True)
class Placement:
    workers: int
    parent_steps: bool
    reason: str = ""
    needs_idle_cores: bool = False  # the shares are so small that on a busy machine the parent had better step them
    step_wait: float = 0.0  # seconds of a step in which the env does not compute, if that is most of it

    def shares(self, count: int) -> list[range]:
        """The rows of each process, the parent's first. It starts soonest, so it takes any odd env."""
        parts = self.workers + self.parent_steps
        edges = [-(-count * part // parts) for part in range(parts + 1)]
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]

    def __str__(self) -> str:
        workers = f"{self.workers} worker process{'' if self.workers == 1 else 'es'}"
        where = f"this process and {workers}" if self.parent_steps else workers
        return (f"stepped by {where}" if self.workers else "stepped inline") + (
            f" ({self.reason})" if self.reason else ""
        )


def choose_placement(cost: StepCost | None, count: int, cores: int, isolate: bool, is_brief: bool = False) -> Placement:
    """`isolate` keeps every env out of the parent, so that a crash or a hang can be survived."""
    if cost is None:
        return Placement(min(count, cores), False) if isolate else Placement(0, True)
    reason = f"a step takes {_duration(cost.seconds)}"
    if cost.seconds > MIN_WAIT_SECONDS and cost.seconds > 2 * cost.cpu_seconds:
        to_fill_cores = math.ceil(2 * cores * cost.seconds / max(cost.cpu_seconds, 1e-6))
        workers = waiting_workers(count, cores, to_fill_cores)
        return Placement(workers, False, f"{reason}, mostly waiting", step_wait=cost.seconds - cost.cpu_seconds)
    if_idle, if_busy = (
        max(1, min(count, cores, int(count * cost.seconds / share)))
        for share in (_MIN_BRIEF_SHARE_SECONDS if is_brief else _MIN_SHARE_SECONDS, _MIN_BUSY_SHARE_SECONDS)
    )
    most = max(if_busy, spare_cores(if_idle, must_be_recent=True)) if if_busy < if_idle else if_idle
    if (processes := _fewest(count, most)) < _fewest(count, if_idle):
        reason += ", and the machine is busy"
    if isolate or (processes > 1 and count / processes * cost.seconds >= _LONG_SHARE_SECONDS):
        return Placement(processes, False, reason)
    return Placement(processes - 1, True, reason, needs_idle_cores=if_busy < processes)


def waiting_workers(count: int, cores: int, most: int) -> int:
    """For envs that wait: one each if memory allows, so that no env waits behind another."""
    affordable = min(_MAX_WAITING_WORKERS, int(psutil.virtual_memory().available / _WORKER_BYTES))
    return _fewest(count, min(count, most, max(cores, affordable)))


def _fewest(count: int, processes: int) -> int:
    """The largest share sets the pace, so use no more processes than that share needs."""
    return math.ceil(count / math.ceil(count / processes))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} microseconds" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
