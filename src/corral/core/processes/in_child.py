"""What a child does to leave signals to its parent, and to leave no process behind."""

import atexit
import os
import signal
from functools import partial

from corral.core.processes.descendants import ProcessTree


def _do_nothing(*_: object) -> None:
    """Unlike `SIG_IGN`, a handler is not inherited by the programs that this process starts."""


def leave_signals_to_parent() -> None:
    """Slurm and systemd signal every process of a job. The parent saves first, and then ends its children itself."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
            continue
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # native code may not expect a read to be cut short


def let_forks_be_terminated() -> None:
    """A simulator ends its own forks with SIGTERM, perhaps at once, so it is held back until they obey it."""
    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    release = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])

    def obey() -> None:
        if signal.getsignal(signal.SIGTERM) is _do_nothing:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=obey)


def kill_descendants_at_exit() -> None:
    """Once this process has ended, nobody could find those of them that have left its group.

    Exit handlers run in reverse, so call this before any simulator can add its own.
    """

    def kill_descendants() -> None:
        tree = ProcessTree()
        tree.add_descendants(os.getpid())
        tree.kill()

    atexit.register(kill_descendants)
