"""Which simulator call a thread is in. It is read from the thread's stack, so that stepping pays nothing for it."""

import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import corral.envs.engine

_ENGINE = str(Path(corral.envs.engine.__file__).parent)
_EXCUSED = ("numba.core.dispatcher", "bdb")  # a thread that is compiling or in a debugger is not stuck


class Call(NamedTuple):
    """Equal for as long as the same env is in the same call."""

    frame: FrameType  # where the thread entered the engine
    env: str
    method: str

    @property
    def is_building(self) -> bool:
        return self.method == "its constructor"


def current_call(thread: int, name: str) -> Call | None:
    """`name` stands for an env that is not built yet."""
    frame, entry, trial = sys._current_frames().get(thread), None, None
    while frame is not None:
        if frame.f_globals.get("__name__") in _EXCUSED and entry is None:
            return None
        if frame.f_code.co_filename.startswith(_ENGINE):
            entry = frame
        if frame.f_code.co_name in ("step", "reset") and entry is None:
            trial = frame
        frame = frame.f_back
    if entry is None:
        return None
    method = entry.f_code.co_name.removesuffix("_in_place").removesuffix("_extras")
    if method == "__init__":
        # The engine tries a spare env out while it opens.
        return Call(trial, name, f"{trial.f_code.co_name}()") if trial else Call(entry, name, "its constructor")
    try:
        env, _, inner = entry.f_locals["self"].engine.waiting_for().rpartition(" in ")
    except (AttributeError, LookupError):
        return Call(entry, name, f"{method}()")
    is_call = bool(env) and (inner.endswith("()") or inner == "its constructor")
    return Call(entry, env, inner) if is_call else Call(entry, f"{env} in {inner}" if env else inner, f"{method}()")
