"""The processes that run trials side by side, each on its share of the cores."""

import contextlib
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from corral.core.cores import available_cores, worker_environment
from corral.core.errors import how_it_ended
from corral.core.processes.affinity import pin_to_share
from corral.core.processes.channel import READABLE, Channel
from corral.core.processes.children import close_processes, python_command, start_process
from corral.core.processes.system import Poller, close_descriptor, open_link
from corral.runs.config import Config
from corral.tuning.trials import Point, Result

# A trial counts as hung after twice its time limit and this long, which is for start-up, compiling and evaluation.
GRACE_SECONDS = 120.0
_POLL_SECONDS = 0.2
_SECONDS_TO_CLOSE = 2


@dataclass
class Job:
    """One training.

    Attributes:
        settings: Those of the trainer.
        on_result: Called when it has ended.
        may_go_on: Given the evaluations so far, whether to go on. Without it, there is none before the end.
        checks: Those evaluations.
    """

    settings: dict[str, Any]
    on_result: Callable[[Result], None]
    may_go_on: Callable[[list[Point]], bool] | None = None
    checks: list[Point] = field(default_factory=list)


class _Process:
    def __init__(self, cores: int, log: IO[bytes]) -> None:
        self.job: Job | None = None
        self.deadline = math.inf
        ours, theirs = open_link()
        self.channel, self._is_listening = Channel(ours), True
        try:
            self.child = start_process(
                python_command("corral.tuning.training:main", theirs, unbuffered=True),
                grace_seconds=_SECONDS_TO_CLOSE,
                needs_sigterm=True,
                stdout=log,
                stderr=log,
                descriptors=theirs,
                variables=worker_environment(cores),
            )
        finally:
            for descriptor in theirs:
                close_descriptor(descriptor)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the next `receive` tells how it died
            self.channel.send(0, pickle.dumps(message))

    def receive(self) -> Point | Result | str | None:
        """Text says why this process is of no more use."""
        status = self.child.poll()
        try:
            if self.channel.wait(0):
                message: Point | Result | str = pickle.loads(self.channel.receive()[1])
                return message
        except (EOFError, OSError):
            self.close()
            status = self.child.poll()
        if status is None:
            return (
                "The trial hung, and was ended long after its time limit." if time.monotonic() > self.deadline else None
            )
        return f"The trial's process {how_it_ended(status)}."

    def hang_up(self) -> None:
        if self._is_listening:
            self._is_listening = False
            self.channel.close()
        if self.job:
            self.child.terminate()

    def close(self) -> None:
        self.hang_up()
        self.child.close()


class TrialPool:
    """Processes that start when they are first needed, and are replaced when they die.

    Args:
        size: How many jobs run at once.
        log: The file that gets their output.
        trust: As for `Trainer`.
    """

    def __init__(self, size: int, log: Path, trust: bool) -> None:
        self.cores_each = max(1, available_cores() // size)
        self._trust = trust
        self._log = log.open("ab")  # once: on Windows, children append only if they share a position in the file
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
            if self.cores_each > 1:  # or the engines would pin their workers to the same cores
                pin_to_share(process.child.pid, place, len(self._processes))
        limit = Config.parse(job.settings).time_limit or math.inf
        process.job, process.deadline = job, time.monotonic() + 2 * limit + GRACE_SECONDS
        process.send((job.settings, self._trust, job.may_go_on is not None))

    def serve(self) -> None:
        """Wait a moment for the running jobs, and pass on what they say."""
        poller = Poller()
        for process in self._processes:
            if process and process.job:
                poller.register(process.channel.reader, READABLE)
        poller.poll(1000 * _POLL_SECONDS)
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
        with self._log:
            self._close(lambda process: True)

    def _close(self, is_meant: Callable[[_Process], bool]) -> None:
        meant = {place: process for place, process in enumerate(self._processes) if process and is_meant(process)}
        for place, process in meant.items():
            process.hang_up()
            self._processes[place] = None
        close_processes([process.child for process in meant.values()])
