"""Catches `os._exit` and C's `exit`, by which a simulator could end the process in silence and with status 0."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

end_process = os._exit


@contextmanager
def before_exit(hook: Callable[[], None]) -> Iterator[None]:
    """`hook` runs first, and may end the process in its own way. Forks exit as usual."""
    owner, python_exit, is_active = os.getpid(), os._exit, True

    def run_hook(_: Any = None) -> None:
        if is_active and os.getpid() == owner:
            hook()

    def hooked_exit(status: int) -> Any:
        run_hook()
        python_exit(status)

    # A handler can be taken off C's list only by running it, as when a library is unloaded. Not every libc does that.
    libc = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run_hook)
    if libc:
        libc["__cxa_atexit"](handler, None, handler)
    os._exit = hooked_exit
    try:
        yield
    finally:
        is_active, os._exit = False, python_exit
        if libc:
            libc["__cxa_finalize"](handler)
