"""Saves and restores one simulator, through those of its wrappers whose state is known.

A wrapper that keeps nothing from step to step says so with `stateless = True`. One that does has
`get_wrapper_state()` and `set_wrapper_state(state)`, which cover that wrapper alone.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from corral.envs.engine.block import State
from corral.envs.engine.packing import pack, unpack
from corral.envs.engine.wrapper_chains import wrapper_chain

# Gymnasium's, single or vector. The Transform wrappers are left out, since their functions may keep state.
_STATELESS = frozenset(
    {
        *("OrderEnforcing", "PassiveEnvChecker", "ClipAction", "RescaleAction", "ClipReward", "DtypeObservation"),
        *("FilterObservation", "FlattenObservation", "GrayscaleObservation", "RescaleObservation"),
        *("ReshapeObservation", "ResizeObservation"),
    }
)


def save_simulator(env: Any, prefix: str) -> State | None:
    """The state of an env, its `np_random` and its wrappers. None if any of them cannot be saved."""
    *wrappers, core = wrapper_chain(env)
    if not (hasattr(core, "get_state") and hasattr(core, "set_state")):
        return None
    parts = {f"{prefix}/wrapper{depth}": _wrapper_state(wrapper) for depth, wrapper in enumerate(wrappers)}
    if any(part is None for part in parts.values()):
        return None
    state: State = {}
    for place, part in {**parts, prefix: core.get_state()}.items():
        if not isinstance(part, Mapping):
            return None
        for key, value in part.items():
            if (numbers := _as_numbers(value)) is not None:
                state[f"{place}/own/{key}"] = numbers
            elif (packed := pack(value)) is not None:
                state[f"{place}/packed/{key}"] = packed
            else:
                return None
    # Asking Gymnasium's property would create a generator that the env never had.
    generator = getattr(core, "_np_random" if hasattr(core, "_np_random") else "np_random", None)
    if isinstance(generator, np.random.Generator):
        text = json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
        state[f"{prefix}/np_random"] = np.frombuffer(text.encode(), np.uint8).copy()
    return state


def restore_simulator(env: Any, prefix: str, state: State) -> None:
    *wrappers, core = wrapper_chain(env)
    core.set_state(_values_at(prefix, state))
    if (text := state.get(f"{prefix}/np_random")) is not None:
        core.np_random.bit_generator.state = json.loads(text.tobytes())
    for depth, wrapper in enumerate(wrappers):
        values = _values_at(f"{prefix}/wrapper{depth}", state)
        if type(wrapper) is TimeLimit:
            vars(wrapper)["_elapsed_steps"] = int(values["elapsed"])
        elif hasattr(type(wrapper), "set_wrapper_state"):
            wrapper.set_wrapper_state(values)


def _wrapper_state(wrapper: Any) -> Any:
    kind = type(wrapper)
    if kind is TimeLimit:
        return {"elapsed": wrapper._elapsed_steps or 0}
    if hasattr(kind, "get_wrapper_state"):
        return wrapper.get_wrapper_state()
    is_gymnasiums = kind.__module__.startswith("gymnasium.") and kind.__name__ in _STATELESS
    return {} if is_gymnasiums or getattr(kind, "stateless", False) else None


def _as_numbers(value: Any) -> Any:
    """A copy as an array that a checkpoint holds as it is. None for text, records, ragged lists and the like."""
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.dtype.isnative else None


def _values_at(place: str, state: State) -> dict[str, Any]:
    own, packed = f"{place}/own/", f"{place}/packed/"
    values = {key.removeprefix(own): value.copy() for key, value in state.items() if key.startswith(own)}
    return values | {key.removeprefix(packed): unpack(value) for key, value in state.items() if key.startswith(packed)}
