"""What Windows does differently from Linux and macOS, under one set of names.

A *descriptor* is a number that a child can be given: a file descriptor, or on Windows a socket's handle.
"""

import os
import sys
from collections.abc import Callable

if sys.platform == "win32":
    from corral.core.processes.windows.command_lines import quote, split_words
    from corral.core.processes.windows.jobs import JobObject as Group
    from corral.core.processes.windows.jobs import open_monitor
    from corral.core.processes.windows.links import SocketLink as Link
    from corral.core.processes.windows.links import SocketPoller as Poller
    from corral.core.processes.windows.links import (
        close_descriptor,
        inherited,
        make_room_for_links,
        open_link,
        socket_pair,
    )
    from corral.core.processes.windows.signals import (
        SPARE_SIGNAL,
        leave_signals_to_parent,
        mute_lost_terminal,
        obey_terminate,
        signal_main_thread,
    )
else:
    from os import close as close_descriptor
    from select import poll as Poller  # noqa: N812
    from shlex import quote
    from shlex import split as split_words
    from socket import socketpair as socket_pair

    from corral.core.processes.posix.groups import GuardedGroup as Group
    from corral.core.processes.posix.groups import open_monitor
    from corral.core.processes.posix.links import PipeLink as Link
    from corral.core.processes.posix.links import inherited, make_room_for_links, open_link
    from corral.core.processes.posix.signals import (
        SPARE_SIGNAL,
        leave_signals_to_parent,
        mute_lost_terminal,
        obey_terminate,
        signal_main_thread,
    )

CPU_TICK = 1 / 64 if sys.platform == "win32" else 0.0  # the seconds by which `time.process_time` advances

__all__ = [
    "CPU_TICK",
    "SPARE_SIGNAL",
    "Group",
    "Link",
    "Poller",
    "after_fork",
    "close_descriptor",
    "inherited",
    "leave_signals_to_parent",
    "make_room_for_links",
    "mute_lost_terminal",
    "obey_terminate",
    "open_link",
    "open_monitor",
    "quote",
    "signal_main_thread",
    "socket_pair",
    "split_words",
]


def after_fork(function: Callable[[], None]) -> None:
    """Run `function` in every later fork of this process, such as one that a simulator makes."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)
