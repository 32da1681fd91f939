"""The thread on which updates run while the training thread steps the simulators."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

_SIGNAL_SECONDS = 0.2  # a signal that comes just as a wait begins does not end it, and is handled only after this


class _Cancelled(BaseException):
    """Raised in a job that is no longer wanted."""


class _Outcome(NamedTuple):
    value: Any
    error: BaseException | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class LearnerThread:
    """Runs one job at a time. A simulator may be tied to its thread, so the job's calls to one are handed back."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._messages: SimpleQueue[Callable[[], Any] | _Outcome | None] = SimpleQueue()
        self._answers: SimpleQueue[_Outcome] = SimpleQueue()
        self._outcome: _Outcome | None = None
        self._thread = threading.Thread(target=self._serve, name="corral-learner", daemon=True)
        self.is_busy = False
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def _serve(self) -> None:
        with suppress(_Cancelled):
            while job := self._jobs.get():
                try:
                    self._messages.put(_Outcome(job()))
                except BaseException as error:
                    self._messages.put(_Outcome(None, error))

    def hand_back(self, call: Callable[[], Any]) -> Any:
        """In a job: make a call on the thread that submitted it, the next time that one waits."""
        self._messages.put(call)
        return self._answers.get().result()

    def release_caller(self) -> None:
        """In a job: end `answer_calls`."""
        self._messages.put(None)

    def submit(self, job: Callable[[], Any]) -> None:
        self.is_busy, self._outcome = True, None
        self._jobs.put(job)

    def _next_message(self) -> Callable[[], Any] | _Outcome | None:
        while True:
            with suppress(Empty):
                return self._messages.get(timeout=_SIGNAL_SECONDS)

    def answer_calls(self) -> None:
        """Make the calls that the job hands back, until it ends or releases this thread."""
        while self._outcome is None and (message := self._next_message()) is not None:
            if isinstance(message, _Outcome):
                self._outcome = message
                continue
            try:
                self._answers.put(_Outcome(message()))
            except BaseException as error:
                self._answers.put(_Outcome(None, error))
                if not isinstance(error, Exception):
                    raise

    def result(self) -> Any:
        """Wait for the job, and return what it returned or raise what it raised."""
        while self._outcome is None:
            self.answer_calls()
        self.is_busy = False
        return self._outcome.result()

    def close(self) -> None:
        """A job that is still running is interrupted as Ctrl-C would interrupt it: once it is out of native code."""
        if self.is_busy:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Cancelled)
            )
            self._answers.put(_Outcome(None, _Cancelled()))
        self._jobs.put(None)
        self._thread.join()
