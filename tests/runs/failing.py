"""A simulator that fails in a chosen way. Workers import this module, so it stays light."""

import ctypes
import os
import sys
import time

from tests.envs import Counter


def deadlock(library):
    """No signal interrupts this. `PyDLL` keeps the GIL meanwhile, and `CDLL` releases it."""
    mutex = ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(mutex)
    print("stuck", flush=True)
    library.pthread_mutex_lock(mutex)


FAULTS = {
    "sleep": lambda: time.sleep(600),
    "deadlock": lambda: deadlock(ctypes.CDLL(None)),
    "deadlock with the GIL": lambda: deadlock(ctypes.PyDLL(None)),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "sys.exit": lambda: sys.exit(0),
    "os._exit": lambda: os._exit(0),
    "C's exit": lambda: ctypes.CDLL(None).exit(0),
}


class Failing(Counter):
    """Fails at its `after`th call of `method`."""

    def __init__(self, fault="sleep", method="step", after=40):
        super().__init__()
        self.fault, self.method, self.calls_left = fault, method, after

    def count_call(self, method):
        self.calls_left -= method == self.method
        if not self.calls_left:
            self.calls_left = -1
            FAULTS[self.fault]()

    def step(self, action):
        self.count_call("step")
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        self.count_call("reset")
        return super().reset(seed=seed)
