"""Which simulator call a thread is in. It is read from the thread's stack, so that stepping pays nothing for it."""

import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import corral.envs.engine

_ENGINE = str(Path(corral.envs.engine.__file__).parent)
_CONSTRUCTOR = "its constructor"
# A thread that is in one of these modules is compiling or at a breakpoint, and so is not stuck.
_COMPILERS_AND_DEBUGGERS = frozenset(
    {"numba.core.dispatcher", "jax._src.compiler", "torch._dynamo.convert_frame", "torch.utils.cpp_extension", "bdb"}
)


class SimulatorCall(NamedTuple):
    """Equal for as long as the same env is in the same call."""

    frame: FrameType  # where the thread entered the engine
    env: str
    method: str
    is_first: bool = True  # no step has returned yet, so the simulator may still be loading

    @property
    def is_building(self) -> bool:
        return self.method == _CONSTRUCTOR


def current_call(thread: int, name: str) -> SimulatorCall | None:
    """The call that this thread is in, if any. `name` stands for an env that is not built yet."""
    frame, entry, spare = sys._current_frames().get(thread), None, None
    simulator = None  # the outermost step() or reset() of the simulator's own
    while frame is not None:
        if frame.f_globals.get("__name__") in _COMPILERS_AND_DEBUGGERS and entry is None:
            return None
        is_step_or_reset = frame.f_code.co_name in ("step", "reset")
        if frame.f_code.co_filename.startswith(_ENGINE):
            entry = frame
            if is_step_or_reset:
                spare = frame
        elif is_step_or_reset and entry is None:
            simulator = frame
        frame = frame.f_back
    if entry is None:
        return None
    method = entry.f_code.co_name.removesuffix("_in_place").removesuffix("_extras")
    method = "step" if method in ("send", "receive", "step_except") else method
    if method == "__init__":
        if simulator is None or spare is None:  # a constructor may reset its own env
            return SimulatorCall(entry, name, _CONSTRUCTOR)
        # While the engine opens, it times a few steps of a spare env.
        has_stepped = bool(getattr(spare.f_locals.get("self"), "walls", None))
        return SimulatorCall(simulator, name, f"{simulator.f_code.co_name}()", not has_stepped)
    try:
        engine = entry.f_locals["self"].engine
        env, _, inner = engine.waiting_for().rpartition(" in ")
    except (AttributeError, LookupError):
        return SimulatorCall(entry, name, f"{method}()", is_first=False)
    is_first = not getattr(engine, "has_stepped", True)
    if env and (inner.endswith("()") or inner == _CONSTRUCTOR):
        return SimulatorCall(entry, env, inner, is_first)
    return SimulatorCall(entry, f"{env} in {inner}" if env else inner, f"{method}()", is_first)
