"""Starts a crowd of workers as forks of one clean interpreter, which has no threads and no simulator.

Forks share their code and objects, so dozens of them start at once and stay in the processor's caches.
The launcher tells the parent each one's id and exit status through that worker's shared slots.
"""

import contextlib
import gc
import mmap
import os
import signal
import subprocess
import time

import numpy as np

SLOTS = 4
AT_WORK, _PROCESS_ID, _STATUS, _ENDED = range(SLOTS)


def fork_workers(descriptor_lists: list[list[int]]) -> list[int] | None:
    """In each fork, return its own descriptors. In the launcher, return None once all have ended."""
    everyones = {descriptor for descriptors in descriptor_lists for descriptor in descriptors}
    slots_by_id = {}
    gc.freeze()  # a collection would write to every shared page
    for descriptors in descriptor_lists:
        if (process_id := os.fork()) == 0:
            os.setpgid(0, 0)
            for descriptor in everyones - set(descriptors):
                os.close(descriptor)
            np.random.seed()
            return descriptors
        os.setpgid(process_id, process_id)
        slots_by_id[process_id] = descriptors[-1]
    slots = {key: memoryview(mmap.mmap(file, 0)).cast("q") for key, file in slots_by_id.items()}
    for process_id, own in slots.items():
        own[_PROCESS_ID] = process_id
    for descriptor in everyones:
        os.close(descriptor)
    for _ in slots:
        process_id, status = os.wait()
        with contextlib.suppress(OSError):
            os.killpg(process_id, signal.SIGKILL)
        slots[process_id][_STATUS] = os.waitstatus_to_exitcode(status)
        slots[process_id][_ENDED] = 1
    return None


class ForkedProcess:
    """The part of `Popen` that the parent needs, for a worker that is the launcher's child."""

    def __init__(self, launcher: subprocess.Popen[bytes], slots: memoryview) -> None:
        self._launcher, self._slots = launcher, slots
        while not slots[_PROCESS_ID] and launcher.poll() is None:
            time.sleep(0.002)
        self.pid = slots[_PROCESS_ID] or launcher.pid

    def poll(self) -> int | None:
        launcher_status = self._launcher.poll()
        return self._slots[_STATUS] if self._slots[_ENDED] else launcher_status

    def wait(self, timeout: float = 10) -> int | None:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return status
