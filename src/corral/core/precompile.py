"""Compiles a kernel on another core, ahead of its first call. Numba itself compiles on only one thread at a time.

The clock of time budgets stands still while a run waits for that, or compiles one of Corral's kernels itself.
"""

import functools
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numba
from numba.core import event

from corral.core import clock
from corral.core.cores import available_cores
from corral.core.processes.children import NOWHERE, PIPE, ChildProcess, start_process

_PROGRAM = """
import gc, importlib, pickle, sys
gc.disable()
sys.path[:], module, name = pickle.load(sys.stdin.buffer)
getattr(importlib.import_module(module), name).compile(pickle.load(sys.stdin.buffer))
"""
_waiters: dict[Any, threading.Thread] = {}  # by kernel, so that many trainers share one process


def compile_ahead(kernel: Any, arguments: tuple[Any, ...]) -> Callable[[], None]:
    """Start to fill the disk cache for arguments of these types, and return a function that waits for that.

    If anything goes wrong, the kernel's first call compiles it as usual.
    """
    if kernel in _waiters:
        return functools.partial(_wait_for, _waiters[kernel])
    function, signature = kernel.py_func, tuple(map(numba.typeof, arguments))
    if kernel.signatures or available_cores() < 2 or not kernel._cache.wants(signature, kernel.targetctx):
        return lambda: None
    request = pickle.dumps((sys.path, function.__module__, function.__name__))
    request += pickle.dumps(signature)
    try:
        child = start_process([sys.executable, "-P", "-c", _PROGRAM], stdin=PIPE, stdout=NOWHERE, stderr=NOWHERE)
    except OSError:
        return lambda: None
    waiter = threading.Thread(target=_run, args=(child, request), name="corral-compile", daemon=True)
    waiter.start()
    _waiters[kernel] = waiter
    return functools.partial(_wait_for, waiter)


def _wait_for(waiter: threading.Thread) -> None:
    with clock.paused():
        waiter.join()


def _run(child: ChildProcess, request: bytes) -> None:
    with closing(child):
        with suppress(OSError), child.stdin:
            child.stdin.write(request)
        child.wait()


class _ClockStopper(event.Listener):  # type: ignore[misc]
    def on_start(self, compilation: Any) -> None:
        if _is_ours(compilation):
            clock.pause()

    def on_end(self, compilation: Any) -> None:
        if _is_ours(compilation):
            clock.resume()


def _is_ours(compilation: Any) -> bool:
    return str(compilation.data["dispatcher"].py_func.__module__).startswith("corral.")


event.register("numba:compile", _ClockStopper())
