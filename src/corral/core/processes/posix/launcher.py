"""Starts many children as forks of a launcher: one clean interpreter, which has no threads and no simulator.

Forks share their code and objects, so dozens of them start at once and stay in the processor's caches. Each has a
guarded group of its own, like any child. The launcher reports their ids and exit statuses through a pipe.
"""

import gc
import importlib
import os
import select
import signal
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from corral.core.processes.children import ChildProcess, python_command, start_process
from corral.core.processes.descendants import signal_group

assert sys.platform != "win32"

from corral.core.processes.posix.groups import GuardedGroup
from corral.core.processes.posix.signals import outlast_ending_signals

_REPORT = struct.Struct("<qq")  # a fork's index, with its id in the first report and its exit status in the second
_SECONDS_TO_REPORT = 10


def start_forks(
    function: str,
    argument_lists: list[list[Any]],
    descriptor_lists: list[list[int]],
    *,
    grace_seconds: float,
    variables: Mapping[str, str],
    preload: str,
) -> list[ChildProcess]:
    """See `start_functions`. The launcher ends with the last of them."""
    with ExitStack() as on_failure:
        groups = []
        for _ in descriptor_lists:
            groups.append(GuardedGroup(grace_seconds, needs_sigterm=False))
            on_failure.callback(groups[-1].close)
        reader, writer = os.pipe()
        on_failure.callback(os.close, reader)
        arguments = function, argument_lists, descriptor_lists, [group.id for group in groups], writer
        try:
            process = start_process(
                python_command(f"{__name__}:launch", *arguments, preload=preload),
                grace_seconds=grace_seconds,
                descriptors=[writer, *(descriptor for own in descriptor_lists for descriptor in own)],
                variables=variables,
            )
        finally:
            os.close(writer)
        on_failure.callback(process.kill)
        launcher = _Launcher(process, reader, len(groups))
        children = [ChildProcess(_Fork(launcher, index), group, grace_seconds) for index, group in enumerate(groups)]
        on_failure.pop_all()
    return children


class _Launcher:
    """The parent's view of the launcher."""

    def __init__(self, process: ChildProcess, reader: int, count: int) -> None:
        self.process, self._reader = process, reader
        self.ids: dict[int, int] = {}
        self.statuses: dict[int, int] = {}
        self._unreleased = set(range(count))
        self._poller = select.poll()
        self._poller.register(reader, select.POLLIN)
        while len(self.ids) < count and process.poll() is None:
            self.read_reports(0.1)

    def read_reports(self, seconds: float = 0) -> None:
        if self._unreleased and self._poller.poll(1000 * seconds):
            for index, value in _REPORT.iter_unpack(os.read(self._reader, 4096 * _REPORT.size)):
                (self.statuses if index in self.ids else self.ids)[index] = value

    def release(self, index: int) -> None:
        if self._unreleased == {index}:
            self.process.kill()
            os.close(self._reader)
        self._unreleased.discard(index)


class _Fork:
    """Stands in for `Popen`, which can wait only for this process's own children."""

    def __init__(self, launcher: _Launcher, index: int) -> None:
        self._launcher, self._index = launcher, index
        self.pid = launcher.ids.get(index, launcher.process.pid)

    def poll(self) -> int | None:
        launcher_status = self._launcher.process.poll()
        self._launcher.read_reports()
        return self._launcher.statuses.get(self._index, launcher_status)

    def wait(self) -> int | None:
        deadline = time.monotonic() + _SECONDS_TO_REPORT
        while (status := self.poll()) is None and time.monotonic() < deadline:
            self._launcher.read_reports(0.1)
        return status

    def kill(self) -> None:
        """Its group has just been killed."""
        self.wait()
        self._launcher.release(self._index)


def launch(
    function: str, argument_lists: list[list[Any]], descriptor_lists: list[list[int]], groups: list[int], writer: int
) -> None:
    """The launcher's program."""
    outlast_ending_signals()
    module, name = function.split(":")
    main = getattr(importlib.import_module(module), name)
    everyones = {descriptor for own in descriptor_lists for descriptor in own}
    indices = {}

    def report(index: int, value: int) -> None:
        with suppress(BrokenPipeError):  # the parent has died
            os.write(writer, _REPORT.pack(index, value))

    gc.freeze()  # a collection would write to every shared page
    for index, own in enumerate(descriptor_lists):
        if (process_id := os.fork()) == 0:
            os.setpgid(0, groups[index])
            for descriptor in {writer, *everyones} - set(own):
                os.close(descriptor)
            np.random.seed()
            main(*argument_lists[index])
            return
        os.setpgid(process_id, groups[index])  # so that it is in its group before the parent hears of it
        indices[process_id] = index
        report(index, process_id)
    for descriptor in everyones:
        os.close(descriptor)
    for _ in indices:
        process_id, status = os.wait()
        signal_group(groups[indices[process_id]], signal.SIGKILL)
        report(indices[process_id], os.waitstatus_to_exitcode(status))
