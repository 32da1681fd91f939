"""Turning whatever a simulator raises into an error that names the env and the call."""

import signal
import traceback
from pathlib import Path
from typing import Any

from corral.core.errors import SimulatorError, Terminated

_OWN_FILES = (*(str(Path(__file__).parents[2] / name) for name in ("envs", "integrations")), "<frozen importlib")


class FaultError(SimulatorError):
    """A simulator raised, crashed or hung. `rows` are the envs that are lost with it."""

    def __init__(self, message: str, rows: range = range(0)) -> None:
        super().__init__(message)
        self.rows = rows


class UnusableError(Exception):
    """The simulator returned something that does not fit its spaces. The message says what."""


def name_envs(name: str, rows: range) -> str:
    if len(rows) > 1:
        return f"{name} (envs {rows[0]} to {rows[-1]})"
    return f"{name} (env {rows[0]})" if rows else name


def fault_from(error: BaseException, name: str, rows: range, call: str) -> FaultError:
    """One line that names the env, the call and the error, and then the simulator's own frames.

    An interruption by a signal is not the fault of the simulator that happened to be running, so it is raised again.

    Args:
        error: What the simulator raised.
        name: The env's name.
        rows: The envs that are lost with it.
        call: What it was doing, such as "step()" or "its constructor".
    """
    if is_interruption(error):
        raise error
    if isinstance(error, FaultError):
        return error
    if isinstance(error, UnusableError):
        return FaultError(f"{name_envs(name, rows)} returned {error}, in {call}.", rows)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_FILES)]
    first_line, _, rest = str(error).partition("\n")
    lines = [f"{name_envs(name, rows)} raised {type(error).__name__} in {call}: {first_line}", rest]
    if isinstance(error, SystemExit):
        how = f"status {error.code or 0}" if isinstance(error.code, int | None) else f"the message {first_line!r}"
        lines = [f"{name_envs(name, rows)} was lost in {call}: it called sys.exit with {how}."]
    if frames:
        lines.append("The simulator's traceback:\n" + "".join(traceback.format_list(frames)).rstrip())
    fault = FaultError("\n".join(filter(None, lines)), rows)
    fault.__cause__ = error
    return fault


def is_interruption(error: BaseException) -> bool:
    """Whether this is Ctrl-C, or an exit from a signal's handler, be it Corral's or the program's own."""
    if isinstance(error, Exception):
        return False
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    in_handler = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
    return in_handler or isinstance(error, KeyboardInterrupt | Terminated)


def close_simulator(env: Any, name: str, rows: range) -> None:
    try:
        env.close()
    except SystemExit as error:
        raise fault_from(error, name, rows, "close()") from error


def discard(env: Any) -> None:
    """Close an env that is broken already, or that was only a spare."""
    try:
        env.close()
    except BaseException as error:
        if is_interruption(error):
            raise
