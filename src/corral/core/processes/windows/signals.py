"""Signals between the threads of a process, and an event that stands in for SIGTERM, which Windows cannot send."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

assert sys.platform == "win32"

from corral.core.processes.windows import kernel32

SPARE_SIGNAL = signal.SIGABRT  # of the few that Windows has. `abort` ends the process whatever the handler does.

_MAY_SET_EVENT = 0x2


def signal_main_thread(number: int) -> None:
    """Have the main thread run that signal's handler. It cuts a sleep short, but not a read or a wait for a lock."""
    signal.raise_signal(number)
    with suppress(AttributeError):  # `time.sleep` wakes only for the event of Ctrl-C, which has no public name
        ctrl_c_event = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("_PyOS_SigintEvent", ctypes.pythonapi))
        kernel32.set_event(ctrl_c_event())


def _event_name(process_id: int) -> str:
    return f"corral-terminate-{process_id}"


def obey_terminate() -> None:
    """From now on, `ChildProcess.terminate` reaches this process as SIGTERM. Until then it ends it at once."""
    event = kernel32.create_event(None, False, False, _event_name(os.getpid()))

    def relay() -> None:
        kernel32.wait_for(event)
        signal_main_thread(signal.SIGTERM)

    threading.Thread(target=relay, name="corral-terminate", daemon=True).start()


def send_sigterm(process_id: int) -> bool:
    """Whether that process has called `obey_terminate`, and so gets it."""
    try:
        event = kernel32.open_event(_MAY_SET_EVENT, False, _event_name(process_id))
    except FileNotFoundError:
        return False
    kernel32.set_event(event)
    kernel32.close_handle(event)
    return True


def leave_signals_to_parent() -> None:
    """A child's process group keeps Ctrl-C from it already. A simulator may undo that, as some libraries do."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def mute_lost_terminal() -> None:
    """Windows ends a process whose console closes."""
