"""Signals between the threads of a process, and what a child does about those from outside."""

import os
import select
import signal
import sys
import threading
from functools import partial

assert sys.platform != "win32"

SPARE_SIGNAL = signal.SIGVTALRM  # which hardly anybody uses


def signal_main_thread(number: int) -> None:
    """Have the main thread run that signal's handler. It also cuts a sleep, a read or a wait for a lock short."""
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def obey_terminate() -> None:
    """`ChildProcess.terminate` is SIGTERM already."""


def _do_nothing(*_: object) -> None:
    """Unlike `SIG_IGN`, a handler is not inherited by the programs that this process starts."""


def outlast_ending_signals() -> None:
    """Slurm and systemd signal every process of a job. The parent saves first, and then ends its children itself."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
            continue
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # native code may not expect a read to be cut short


def leave_signals_to_parent() -> None:
    """For a worker. A simulator ends its own forks with SIGTERM, perhaps at once, so that waits until they obey it."""
    outlast_ending_signals()
    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    release = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])

    def obey() -> None:
        if signal.getsignal(signal.SIGTERM) is _do_nothing:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=obey)


def mute_lost_terminal() -> None:
    """After SIGHUP, every write to a closed terminal or pipe fails, and would cut the saving short."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in outputs.poll(0):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, descriptor)
        if nowhere != descriptor:
            os.close(nowhere)
