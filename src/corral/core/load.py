"""How many cores other programs leave to this one, from moment to moment.

Spinning, helper threads and handing small jobs to workers all pay only on a core that is otherwise idle. Whatever does
one of these asks `spare_cores` first. The answer varies from run to run, so no result may depend on it.
"""

import math
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from corral.core.cores import CGROUP_ROOT, OWN_CGROUPS, cgroup_folders, cgroup_quota, read_or_empty
from corral.core.processes.affinity import allowed_cores
from corral.core.processes.descendants import descendant_ids

_INTERVAL = 0.2  # seconds between readings; the system counts CPU time in hundredths of a second
_INTERVAL_PER_COST = 200  # so that readings take at most half a percent of the time
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 30.0  # between two readings that tell the present load
_TOLERATED = 0.4  # of a core, which others may use without its counting as taken
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class CoreUsage(NamedTuple):
    """Some cores that this process shares with others, and the CPU seconds that all have used on them so far."""

    cores: float
    seconds: float


class Reading(NamedTuple):
    time: float
    shared: dict[str, CoreUsage]  # the cores in the affinity mask, and each cgroup that has a quota
    own: dict[int, float]  # the CPU seconds of this process and of each descendant, by process id


def cores_left(before: Reading, after: Reading) -> float:
    """The cores that other programs did not use between two readings."""
    own = sum(seconds - before.own.get(process, 0.0) for process, seconds in after.own.items())
    left = math.inf
    for name in before.shared.keys() & after.shared.keys():
        others = after.shared[name].seconds - before.shared[name].seconds - own
        left = min(left, after.shared[name].cores - max(others, 0.0) / max(after.time - before.time, 1e-3))
    return left


def take_reading() -> Reading:
    own = {os.getpid(): time.process_time()}
    for process in descendant_ids():
        with suppress(psutil.Error):
            times = psutil.Process(process).cpu_times()
            own[process] = times.user + times.system
    return Reading(time.monotonic(), _machine_usage() | cgroup_usages(), own)


def _machine_usage() -> dict[str, CoreUsage]:
    """Work under `nice` counts too, since Linux shares the cores evenly between sessions whatever their niceness."""
    if hasattr(os, "nice") and os.nice(0) < 0:  # this process has been told to go ahead of the others
        return {}
    try:
        times = psutil.cpu_times(percpu=True)
    except (OSError, psutil.Error):
        return {}
    # Only online cores are listed, so their places are their numbers only if none is offline.
    mask = allowed_cores()
    ours = [times[core] for core in mask] if max(mask) < len(times) else times
    seconds = sum(core.user + core.system + getattr(core, "nice", 0.0) for core in ours)
    return {f"cores {mask}": CoreUsage(len(ours), seconds)}


def cgroup_usages(root: Path = CGROUP_ROOT, membership: Path = OWN_CGROUPS) -> dict[str, CoreUsage]:
    """In a container, programs compete for its quota even where the machine has idle cores."""
    usages = {}
    for folder in cgroup_folders("cpu", root, membership):
        if quota := cgroup_quota(folder):
            words = read_or_empty(folder / "cpu.stat").split()
            if "usage_usec" in words:
                usages[str(folder)] = CoreUsage(quota, int(words[words.index("usage_usec") + 1]) / 1e6)
            elif nanoseconds := read_or_empty(folder / "cpuacct.usage"):  # version 1
                usages[str(folder)] = CoreUsage(quota, int(nanoseconds) / 1e9)
    return usages


class LoadMeter:
    """Takes a reading when it is asked and the last one is old. It has no thread of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reading = take_reading()
        self._due = self._reading.time + _SHORTEST_INTERVAL
        self._spare = self._interval = math.inf  # until there are two readings

    def spare(self, must_be_recent: bool = False) -> float:
        if time.monotonic() >= self._due:
            self._update()
        if must_be_recent and self._interval > _LONGEST_INTERVAL:
            time.sleep(max(self._reading.time + _SHORTEST_INTERVAL - time.monotonic(), 0.0))
            self._update()
        return self._spare

    def _update(self) -> None:
        if not self._lock.acquire(blocking=False):  # another thread is at it
            return
        try:
            started = time.thread_time()
            before, self._reading = self._reading, take_reading()
            self._spare = cores_left(before, self._reading) + _TOLERATED
            self._interval = self._reading.time - before.time
            self._due = self._reading.time + max(_INTERVAL, _INTERVAL_PER_COST * (time.thread_time() - started))
        finally:
            self._lock.release()


meter = LoadMeter()


def spare_cores(wanted: int, must_be_recent: bool = False) -> int:
    """How many of `wanted` cores this process and its descendants can keep busy now without a fight; at least 1.

    It is what other programs left unused since it was last asked, and is cheap enough to ask at every step.
    `must_be_recent` is for a lasting decision: after a long pause, it watches the machine for a tenth of a second.
    """
    return 1 if wanted <= 1 else max(1, int(min(wanted, meter.spare(must_be_recent))))


def starved_seconds() -> float:
    """How long this thread has been ready to run and has had no core. Only Linux tells; elsewhere it is 0."""
    words = read_or_empty(_SCHEDULER_STATISTICS).split() if sys.platform == "linux" else []
    return int(words[1]) / 1e9 if len(words) > 1 else 0.0
