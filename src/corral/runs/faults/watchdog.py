"""A thread that watches the one which steps the simulators, and acts when that one is stuck."""

import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from corral.core.credentials import scrubbed
from corral.core.errors import SimulatorError
from corral.core.notices import notice
from corral.core.processes.system import SPARE_SIGNAL, signal_main_thread
from corral.runs.faults import signals
from corral.runs.faults.calls import SimulatorCall, current_call
from corral.runs.faults.exits import before_exit, end_process
from corral.runs.faults.guard import CrashGuard
from corral.runs.faults.host_program import has_ide_debugger, is_in_notebook

STUCK_SECONDS = 20.0  # a call counts as stuck after this long, and after several times the longest one before it
_TIMES_THE_LONGEST = 5
_TIMES_FOR_A_FIRST_CALL = 2  # which may load or compile
_BUILDING_SECONDS = 300.0
_SECONDS_TO_RESPOND = 2.0  # to a signal or an exception; native code never does
_TICK = 0.25
_SHOW_CURSOR = "\x1b[?25h\n"  # the progress bar hides it
_watched: set[int] = set()  # threads


class BreakOff(BaseException):
    """Raised in a stuck call. A simulator's `except Exception` lets it pass."""


class Watchdog:
    """Watches one simulator, and keeps what it has learned about its pace from one `watching` block to the next.

    Args:
        name: The env's name, for messages.
        step_timeout: The engine's own limit for a call, before which nothing counts as stuck.
        is_inline: Whether the simulator may run in this process, and so could crash or freeze it.
    """

    def __init__(self, name: str, step_timeout: float | None = None, is_inline: bool = True) -> None:
        self.name, self._is_inline = scrubbed(name), is_inline
        self.save: Callable[[], None] = lambda: None  # from any thread, and without asking the simulators anything
        self.way_on: Callable[[], str] = lambda: ""  # sentences on what is saved, and how to go on from it
        self.was_stuck = False  # when the latest block ended
        # The engine acts on a `step_timeout` itself, and a user who sets a long one expects long calls.
        self._least_patience = 0.0 if step_timeout is None else step_timeout + _SECONDS_TO_RESPOND
        self._longest = self._waited = 0.0
        self._call: SimulatorCall | None = None
        self._has_seen_steps = False
        self._kept_guard: CrashGuard | None = None
        self._keepers = 0

    @contextmanager
    def watching(self, time_limit: float | None = None, patience: float | None = None) -> Iterator[None]:
        """Watch the calling thread. A stuck call saves the run; after `time_limit` seconds it is an error too.

        `patience` replaces the usual seconds after which a call counts as stuck.
        """
        thread = threading.get_ident()
        if thread in _watched:
            yield
            return
        self._thread = thread
        self._deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
        self._fixed_patience, self._verdict = patience, ""
        self._is_in_notebook = is_in_notebook()
        self._signals: list[tuple[int, float]] = []
        self._guard: CrashGuard | None = None
        self._start_over(None)
        with ExitStack() as stack:
            _watched.add(thread)
            stack.callback(_watched.discard, thread)
            self._owns_process = threading.current_thread() is threading.main_thread()
            if self._owns_process:
                self._guard_process(stack)
            done = threading.Event()
            watcher = threading.Thread(target=self._watch, args=(done,), name="corral-watchdog", daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
            try:
                yield
            except BreakOff:
                raise SimulatorError(self._verdict) from None
            finally:
                self.was_stuck = self._waited > _TICK
                self._call = None

    @contextmanager
    def keeping_guard(self) -> Iterator[None]:
        """Let the `watching` blocks within share one guard process, which takes longer to start than a short block."""
        self._keepers += 1
        try:
            yield
        finally:
            self._keepers -= 1
            if self._kept_guard and not self._keepers:
                self._kept_guard.close()

    def _guard_process(self, stack: ExitStack) -> None:
        before = signal.signal(SPARE_SIGNAL, self._raise_break_off)
        stack.callback(signal.signal, SPARE_SIGNAL, before or signal.SIG_DFL)
        stack.enter_context(before_exit(self._on_exit))
        stack.enter_context(self.keeping_guard())
        with suppress(OSError):  # no more processes
            if not (self._kept_guard and self._kept_guard.is_running):
                self._kept_guard = CrashGuard(counts_ctrl_c=not self._is_in_notebook)
            self._guard = self._kept_guard
            stack.enter_context(self._guard.guarding())
            self._report()

    def _start_over(self, call: SimulatorCall | None) -> None:
        self._call, self._waited, self._has_spoken = call, 0.0, False
        self._broken_off_at = math.inf

    def _patience(self) -> float:
        """The seconds after which the current call counts as stuck."""
        if has_ide_debugger():
            return math.inf
        usual = STUCK_SECONDS
        if self._call and self._call.is_building:
            usual = _BUILDING_SECONDS
        elif self._call.is_first if self._call else not self._has_seen_steps:
            usual *= _TIMES_FOR_A_FIRST_CALL
        return self._fixed_patience or max(usual, self._least_patience, _TIMES_THE_LONGEST * self._longest)

    def _report(self) -> None:
        if self._guard:
            may_be_ended = self._is_inline and not self._is_in_notebook
            self._guard.report(
                name=self.name[:300],
                is_inline=self._is_inline,
                way_on=self.way_on(),
                patience=self._patience(),
                signal_patience=signals.PATIENCE_SECONDS,
                longest=self._longest,
                seconds_left=self._deadline - time.monotonic() if may_be_ended else math.inf,
                has_signals=bool(self._signals),
            )

    def _watch(self, done: threading.Event) -> None:
        before = time.monotonic()
        while not done.wait(_TICK):
            call, now = current_call(self._thread, self.name), time.monotonic()
            if call is not None and call == self._call:
                self._waited += _TICK  # not by the clock, which runs on while a scheduler suspends the job
            else:
                if self._call is not None and not self._call.is_building:
                    # A slow call that holds the GIL shows only as a late tick.
                    self._longest = max(self._longest, self._waited, min(now - before - _TICK, self._patience()))
                if not signals.is_holding_one():  # the program's own handler has dealt with any, and has gone on
                    self._signals.clear()
                self._has_seen_steps |= call is not None and not call.is_first
                self._start_over(call)
            self._signals += [(number, now) for number in (self._guard.new_signals() if self._guard else ())]
            self._report()
            if call is not None and self._waited:
                self._act_on(call)
            before = time.monotonic()

    def _act_on(self, call: SimulatorCall) -> None:
        stuck = f"{call.env} has not returned from {call.method} for {self._waited:.0f} s."
        if self._signals and self._waited > _SECONDS_TO_RESPOND / 2:
            self.save()  # a scheduler's SIGKILL may be near
            if self._has_ignored_signals():
                self._end(f"{stuck} {self.way_on()}", 128 + self._signals[0][0])
        if self._waited > self._broken_off_at + _SECONDS_TO_RESPOND:  # it is in native code
            if self._owns_process and not self._is_in_notebook:
                self._end(self._verdict, 1)
            if not self._has_spoken:
                self._has_spoken = True
                notice(f"{self._verdict} The call cannot be broken off.")
        if self._waited <= self._patience() or self._broken_off_at < math.inf:
            return
        self.save()
        if time.monotonic() > self._deadline:
            self._verdict, self._broken_off_at = f"{stuck} {self.way_on()}".strip(), self._waited
            self._has_spoken = False
            self._break_off()
        elif not self._has_spoken:
            self._has_spoken = True
            notice(f"{stuck} Still waiting; Ctrl-C twice ends it. {self.way_on()}".strip())

    def _has_ignored_signals(self) -> bool:
        """Whether the call has outlasted the moment at which a signal handler would have broken it off."""
        first, latest = self._signals[0][1], self._signals[-1][1]
        due = latest if latest - first > signals.ECHO_SECONDS else first + signals.PATIENCE_SECONDS
        return min(time.monotonic() - due, self._waited) > max(_SECONDS_TO_RESPOND, 2 * self._longest)

    def _break_off(self) -> None:
        if self._owns_process:
            signal_main_thread(SPARE_SIGNAL)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(BreakOff))

    def _raise_break_off(self, *_: Any) -> None:
        if self._verdict and current_call(self._thread, self.name):
            raise BreakOff

    def _on_exit(self) -> None:
        call = current_call(self._thread, self.name)
        if call is not None:
            cause = f"{call.env} ended the process in {call.method}."
        elif threading.get_ident() != self._thread:
            cause = f"A thread, probably one of {self.name}, ended the process."
        else:
            return
        # C's `exit` has already destroyed this thread's thread-local state, which PyTorch needs.
        saver = threading.Thread(target=self.save)
        saver.start()
        saver.join()
        self._end(f"{cause} {self.way_on()}", 1)

    def _end(self, message: str, status: int) -> None:
        if self._guard:
            self._guard.dismiss()
        line = f"{_SHOW_CURSOR if os.isatty(2) else ''}error: {scrubbed(message.strip())}\n"
        # The stuck thread may hold the lock of `sys.stderr`, and `os.write` would garble a path in a Windows console.
        with suppress(OSError), open(2, "wb", buffering=0, closefd=False) as errors:
            errors.write(line.encode(errors="replace"))
        end_process(status)
