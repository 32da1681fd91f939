"""How `overlap=auto` decides: it times the run's own first updates, which take turns with stepping in any case.

The choice changes the run's result, so it should not change with the machine's load. Time spent queueing for a core
is left out, and a simulator must be far slower than the common cheap ones before the gain is even considered.
"""

import math
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from corral.core.cores import available_cores, read_or_empty
from corral.core.processes.descendants import descendant_ids

_LEAST_WAIT = 0.5e-3  # seconds of a step in which nothing computes
_LEAST_COMPUTING = 2e-3  # CPU seconds in one env's step; MuJoCo's and Atari's take under half of this
_LEAST_SPEEDUP = 1.2  # below this, the time that is saved may not make up for acting with older weights
_CLOSE_SPEEDUP = 1.1  # from here, an update that takes twice as long, as it may under load, would tip the choice


class TimeSpent(NamedTuple):
    """Seconds, either of a stretch of time or since some fixed moment."""

    wall: float  # less the time for which the training thread queued for a core
    cpu: float  # of this process and its descendants
    queueing: float  # of the descendants


class TimedRound(NamedTuple):
    collection: TimeSpent
    update: TimeSpent
    env_share: float  # of the collection's time
    tail: float = 0.0  # seconds of it in which envs wait for the last one, and could begin the next rollout


class OverlapVerdict(NamedTuple):
    pays: bool
    reason: str = ""
    is_close: bool = False  # whether it nearly pays


def _queueing_seconds(task: int | str) -> float:
    """How long a thread has been ready to run without a core. Only Linux says."""
    fields = read_or_empty(Path(f"/proc/{task}/schedstat")).split()
    return int(fields[1]) / 1e9 if fields else 0.0


def _descendants_usage() -> tuple[float, float]:
    cpu = queueing = 0.0
    for process in descendant_ids():
        with suppress(psutil.Error):
            cpu += sum(psutil.Process(process).cpu_times()[:2])
            queueing += _queueing_seconds(process)
    return cpu, queueing


class _Stopwatch:
    """Leaves out its own readings of other processes, which take longer than a small update."""

    def __init__(self, counts_descendants: bool) -> None:
        self._read_descendants = _descendants_usage if counts_descendants else lambda: (0.0, 0.0)
        self._descendants = self._read_descendants()
        self._own, self.started = self._read_own(), time.perf_counter()

    def _read_own(self) -> tuple[float, float]:
        return time.perf_counter() - _queueing_seconds("thread-self"), time.process_time()

    def lap(self) -> TimeSpent:
        (wall, cpu), (others_cpu, queueing) = self._read_own(), self._read_descendants()
        others_cpu_since = max(others_cpu - self._descendants[0], 0)
        usage = TimeSpent(wall - self._own[0], cpu - self._own[1] + others_cpu_since, queueing - self._descendants[1])
        self._descendants, self._own = (others_cpu, queueing), self._read_own()
        return usage


class OverlapTrial:
    """Call the three `after_` and `before_` methods in each round, until there is a verdict.

    Args:
        steps: That each env takes in a rollout.
        envs: How many envs there are.
        remote_workers: How many workers on other machines share them, or 0 if they step on this one.
        step_wait: The seconds for which a spare env's step waited without computing, or 0 if none was timed.
    """

    def __init__(self, steps: int, envs: int, remote_workers: int, step_wait: float) -> None:
        self.steps, self.envs, self.remote_workers, self.step_wait = steps, envs, remote_workers, step_wait
        self.rounds: list[TimedRound] = []
        self._least_env_seconds = math.inf
        self._is_learning = False
        self._stopwatch: _Stopwatch | None = None

    @property
    def envs_are_cheap(self) -> bool:
        """Known from the first rollout on, so that cheap envs pay for no further timing."""
        return self._least_env_seconds < _LEAST_WAIT * self.steps

    def before_collection(self) -> None:
        # The first update compiles and allocates, so timing starts after it.
        self._stopwatch = _Stopwatch(not self.remote_workers) if self._is_learning else None

    def after_collection(self, env_seconds: float, tail: float = 0.0) -> None:
        self._least_env_seconds = min(self._least_env_seconds, env_seconds)
        if self._stopwatch:
            self._env_share = min(env_seconds / (time.perf_counter() - self._stopwatch.started), 1.0)
            self._collection, self._tail = self._stopwatch.lap(), tail

    def after_update(self) -> None:
        """Only after one that took gradient steps."""
        if self._stopwatch:
            self.rounds.append(TimedRound(self._collection, self._stopwatch.lap(), self._env_share, self._tail))
        self._is_learning = True

    def verdict(self) -> OverlapVerdict:
        collections, updates, env_shares, tails = zip(*self.rounds, strict=True)
        collection, update, env_share = _typical(collections), _typical(updates), statistics.median(env_shares)
        if self.remote_workers:  # whether those wait or compute cannot be seen from here, and makes no difference
            waiting, computing = 0.0, self._least_env_seconds * self.remote_workers
        else:
            waiting, computing = collection.wall - collection.cpu - collection.queueing, env_share * collection.cpu
        # Many workers that queue for a core at once add up to more than the rollout took, and so hide their waits.
        waiting = max(waiting, self.step_wait * self.steps)
        is_slow = waiting >= _LEAST_WAIT * self.steps or computing >= _LEAST_COMPUTING * self.steps * self.envs
        tail = min(statistics.mean(tails), collection.wall)
        together = max(collection.wall - tail, update.wall, (collection.cpu + update.cpu) / available_cores())
        reason = f"a rollout takes {_duration(collection.wall)} and an update {_duration(update.wall)}"
        if tail > update.wall:
            reason += f", and envs wait {_duration(tail)} for the last"
        speedup = (collection.wall + update.wall) / together if is_slow else 0.0
        return OverlapVerdict(speedup >= _LEAST_SPEEDUP, reason, _CLOSE_SPEEDUP <= speedup < _LEAST_SPEEDUP)


def _typical(laps: tuple[TimeSpent, ...]) -> TimeSpent:
    """The median time, with the usual shares of it. CPU time comes in ticks, which are too coarse for a median."""
    totals, wall = TimeSpent(*map(sum, zip(*laps, strict=True))), statistics.median(lap.wall for lap in laps)
    return TimeSpent(*(total * wall / max(totals.wall, 1e-9) for total in totals))


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
