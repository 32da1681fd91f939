"""Runs the seeds of a group side by side, each in a process with its share of the cores."""

import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from corral.cli.exits import ERROR_PREFIX, run_and_exit
from corral.core import clock
from corral.core.cores import available_cores, worker_environment
from corral.core.errors import TrainingError, how_it_ended
from corral.core.processes.affinity import pin_to_share
from corral.core.processes.children import PIPE, WITH_STDOUT, close_processes, python_command, start_process
from corral.core.processes.system import obey_terminate

SeedJob = Callable[[float], int]  # takes the moment at which its process began, and returns 1 if its time was too short
_SECONDS_TO_SAVE = 30  # after the parent's death
_POLL_SECONDS = 0.05
_printing = threading.Lock()


def main() -> None:
    """The program of a seed's process. Its job comes through a pipe, since arguments would show its credentials."""
    started = clock.now()
    obey_terminate()
    run_and_exit(lambda: _do(pickle.load(sys.stdin.buffer), started))


def _do(job: SeedJob, started: float) -> None:
    if job(started):  # a status alone would tell the group nothing
        raise TrainingError("The time was too short to learn anything. Give more with --time.")


class _SeedProcess:
    def __init__(self, seed: int, job: SeedJob, cores: int) -> None:
        self.seed, self.error = seed, ""
        self.child = start_process(
            python_command(f"{__name__}:main", unbuffered=True),
            grace_seconds=_SECONDS_TO_SAVE,
            needs_sigterm=True,
            stdin=PIPE,
            stdout=PIPE,
            stderr=WITH_STDOUT,
            variables=worker_environment(cores) | {"PYTHONIOENCODING": "utf-8"},
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()
        with suppress(OSError), self.child.stdin as pipe:  # its exit status tells if it has died
            pipe.write(pickle.dumps(job))

    def _relay(self) -> None:
        """Its error is held back, since every seed may have the same."""
        with self.child.stdout as output:
            for line in (raw.decode(errors="replace").rstrip("\r\n") for raw in output):
                if self.error or line.startswith(ERROR_PREFIX):
                    self.error = f"{self.error}\n{line}".strip().removeprefix(ERROR_PREFIX)
                else:
                    with _printing, suppress(OSError):
                        print(f"seed {self.seed} | {line}", flush=True)

    def finish(self) -> str:
        """What went wrong, if anything."""
        self.child.kill()
        self._reader.join(1)
        status = self.child.poll()
        return (self.error or f"Its process {how_it_ended(status)}.") if status else ""


class SeedPool:
    """
    Args:
        size: How many run at once.
        may_crowd: Whether the last few may share the cores, so that none is left idle while one seed finishes.
    """

    def __init__(self, size: int, may_crowd: bool) -> None:
        self.size, self.cores_each = size, max(available_cores() // size, 1)
        self._most = size + (min(size - 1, 2) if may_crowd and self.cores_each == 1 else 0)
        self._running: dict[int, _SeedProcess] = {}  # by place
        self.is_stopping = False

    def stop(self) -> None:
        """The running seeds save and end, and no other starts."""
        self.is_stopping = True

    def run(self, jobs: dict[int, SeedJob], on_error: Callable[[int, str], None]) -> None:
        waiting, running = list(jobs.items()), self._running
        try:
            while running or (waiting and not self.is_stopping):
                for place, process in list(running.items()):
                    if self.is_stopping:
                        process.child.terminate()
                    if process.child.poll() is not None:
                        del running[place]
                        if (error := process.finish()) and not self.is_stopping:
                            on_error(process.seed, error)
                has_room = len(running) < self.size or len(running) + len(waiting) <= self._most
                if waiting and has_room and not self.is_stopping:
                    self._start(*waiting.pop(0))
                else:
                    time.sleep(_POLL_SECONDS)
        finally:
            for process in running.values():
                process.child.grace_seconds = 0
            close_processes([process.child for process in running.values()])

    def _start(self, seed: int, job: SeedJob) -> None:
        place = min(set(range(self._most)) - self._running.keys())
        process = self._running[place] = _SeedProcess(seed, job, self.cores_each)
        if self.cores_each > 1:  # or the engines would pin their workers to the same cores
            pin_to_share(process.child.pid, place, self.size)
