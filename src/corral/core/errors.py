"""Errors that name their cause. The command prints them without a traceback."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from corral.core.credentials import scrubbed

_CRASHES = {0xC0000005: "an access violation,", 0xC00000FD: "a stack overflow,", 0xC0000409: "an abort,"}


class CorralError(Exception):
    """A problem that the user can fix. The message is one or two lines."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*(scrubbed(one) if isinstance(one, str) else one for one in arguments))


class InputError(CorralError, ValueError):
    """A setting, argument, space or file that Corral cannot take."""


class SimulatorError(CorralError, RuntimeError):
    """The simulator raised, crashed, hung or returned something unusable.

    Its own traceback, where there is one, follows the first line of the message.
    """


class TrainingError(CorralError, RuntimeError):
    """Training cannot go on, for instance because the loss is no longer finite."""


class StorageError(CorralError, OSError):
    """A file could not be written, most often because the disk is full."""


class ExportError(CorralError):
    """The policy has no ONNX form, or that form acts differently."""


class MissingExtraError(CorralError, ImportError):
    """An optional dependency is not installed."""


class Terminated(SystemExit):
    """A signal asked the process to end. Any other `SystemExit` in a simulator is the simulator's own."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)  # the status that a shell reports for that signal


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space; empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def how_it_ended(status: int) -> str:
    """What a process with this `returncode` did."""
    if status >= 0xC0000000:  # Windows' codes for a crash
        return f"crashed with {_CRASHES.get(status, 'the code')} 0x{status:X}"
    if status >= 0:
        return f"exited with status {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtraError(
            f'{error.name} is not installed. In Corral\'s source folder, run: pip install ".[{extra}]"'
        ) from None
