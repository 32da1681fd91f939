"""The processes that run trials side by side, each on its share of the cores."""

import contextlib
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from corral.core.cores import available_cores, worker_environment
from corral.core.errors import how_it_ended
from corral.envs.engine.processes import kill_descendants
from corral.runs.config import Config
from corral.tuning.trials import Point, Result

# A trial counts as hung after twice its time limit and this long, which is for start-up, compiling and evaluation.
GRACE_SECONDS = 120.0
_POLL_SECONDS = 0.2
_SECONDS_TO_CLOSE = 2
_BOOT = (
    "import json, sys; descriptor, sys.path[:] = json.loads(sys.argv.pop());"
    "from corral.tuning.training import main; main(descriptor)"
)
# A shell in the trial's process group ends that group once the search is gone, however it went.
_GUARD = f"trap '' HUP INT TERM; read line; kill -s TERM 0; sleep {_SECONDS_TO_CLOSE}; kill -s KILL 0"


@dataclass
class Job:
    settings: dict[str, Any]
    on_result: Callable[[Result], None]
    may_go_on: Callable[[list[Point]], bool] | None = None
    checks: list[Point] = field(default_factory=list)


class _Process:
    def __init__(self, cores: int, log: Path) -> None:
        self.job: Job | None = None
        self.deadline = math.inf
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("ab") as output:
            self.child = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOT, json.dumps([theirs.fileno(), list(map(str, sys.path))])],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | worker_environment(cores),
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        quiet = subprocess.DEVNULL
        self.guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=self.child.pid
        )

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the next `receive` tells how it died
            self.connection.send(message)

    def receive(self) -> Point | Result | str | None:
        """Text says why this process is of no more use."""
        status = self.child.poll()
        try:
            if self.connection.poll():
                message: Point | Result | str = self.connection.recv()
                return message
        except (EOFError, OSError):
            self.close()
            status = self.child.returncode
        if status is None:
            return (
                "The trial hung, and was ended long after its time limit." if time.monotonic() > self.deadline else None
            )
        return f"The trial's process {how_it_ended(status)}."

    def hang_up(self) -> None:
        self.connection.close()
        if self.job:
            self.child.terminate()

    def close(self) -> None:
        if self.guard.returncode is not None:
            return
        self.hang_up()
        try:
            self.child.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            kill_descendants(self.child.pid)
        with contextlib.suppress(OSError):
            os.killpg(self.child.pid, signal.SIGKILL)  # the guard keeps the group's id in use until now
        self.child.wait()
        self.guard.communicate()


class TrialPool:
    def __init__(self, size: int, log: Path, trust: bool) -> None:
        self.cores_each = max(1, available_cores() // size)
        self._log, self._trust = log, trust
        self._processes: list[_Process | None] = [None] * size

    @property
    def jobs(self) -> list[Job]:
        return [process.job for process in self._processes if process and process.job]

    @property
    def has_room(self) -> bool:
        return len(self.jobs) < len(self._processes)

    def start(self, job: Job) -> None:
        place, process = next(pair for pair in enumerate(self._processes) if not (pair[1] and pair[1].job))
        if process and process.child.poll() is not None:
            process.close()
            process = None
        if process is None:
            process = self._processes[place] = _Process(self.cores_each, self._log)
            if self.cores_each > 1 and sys.platform == "linux":  # or the engines would pin workers to the same cores
                with contextlib.suppress(OSError):
                    share = sorted(os.sched_getaffinity(0))[place :: len(self._processes)]
                    os.sched_setaffinity(process.child.pid, share)
        limit = Config.parse(job.settings).time_limit or math.inf
        process.job, process.deadline = job, time.monotonic() + 2 * limit + GRACE_SECONDS
        process.send((job.settings, self._trust, job.may_go_on is not None))

    def serve(self) -> None:
        """Wait a moment for the running jobs, and pass on what they say."""
        wait([process.connection for process in self._processes if process and process.job], _POLL_SECONDS)
        for place, process in enumerate(self._processes):
            if not (process and (job := process.job) and (message := process.receive())):
                continue
            if isinstance(message, Point):
                job.checks.append(message)
                process.send(job.may_go_on is None or job.may_go_on(job.checks))
                continue
            if isinstance(message, str):
                process.close()
                self._processes[place], message = None, Result(outcome="failed", checks=job.checks, error=message)
            process.job = None
            job.on_result(message)

    def abandon_jobs(self) -> None:
        self._close(lambda process: process.job is not None)

    def close(self) -> None:
        self._close(lambda process: True)

    def _close(self, is_meant: Callable[[_Process], bool]) -> None:
        meant = {place: process for place, process in enumerate(self._processes) if process and is_meant(process)}
        for process in meant.values():
            process.hang_up()
        for place, process in meant.items():
            process.close()
            self._processes[place] = None
