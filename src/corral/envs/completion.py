"""Supplies what an env leaves out of Gymnasium's interface: `reset`'s two arguments, and `close`.

The methods are set on the env object itself, since the wrappers that call them may be in place already.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from corral.core.errors import InputError
from corral.envs.engine.wrapper_chains import wrapper_chain

_RESET_ARGUMENTS = frozenset({"seed", "options"})
_UNSEEDED = "this env's reset takes no seed, so the run's seed does not reach a generator that the env creates"


def complete(env: Any) -> None:
    """Make every layer of a single or batched env take `reset(seed=, options=)` and `close()`."""
    for layer in wrapper_chain(env):
        if not hasattr(layer, "__dict__"):
            continue
        if not hasattr(layer, "close"):
            layer.close = _nothing_to_close
        if isinstance(own := vars(layer).get("reset"), _FullReset) and own.layer is not layer:
            del layer.reset  # the layer is a copy, and this would reset the original
        if (taken := _taken_by(layer.reset)) != _RESET_ARGUMENTS:
            layer.reset = _FullReset(layer, taken)
            if "seed" not in taken and _inner(layer) is None and not callable(getattr(layer, "seed", None)):
                metadata = getattr(layer, "metadata", None) or {}
                layer.metadata = {**metadata, "plan": [*metadata.get("plan", ()), _UNSEEDED]}
        for member in layer.envs if isinstance(layer, SyncVectorEnv) else ():
            complete(member)


def _nothing_to_close() -> None:
    pass


def _taken_by(reset: Any) -> frozenset[str]:
    try:
        parameters = inspect.signature(reset).parameters
    except (TypeError, ValueError):  # native code may have no signature
        return _RESET_ARGUMENTS
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return _RESET_ARGUMENTS if takes_any else _RESET_ARGUMENTS.intersection(parameters)


def _inner(layer: Any) -> Any | None:
    chain = wrapper_chain(layer)
    return chain[1] if len(chain) > 1 else None


class _FullReset:
    """Calls the layer's own `reset` with the arguments that it takes, and seeds it by other means if it must."""

    def __init__(self, layer: Any, taken: frozenset[str]) -> None:
        self.layer, self._reset, self._taken = layer, layer.reset, taken

    def __call__(self, seed: Any = None, options: Mapping[str, Any] | None = None, **others: Any) -> Any:
        if options and "options" not in self._taken:
            raise InputError(f"{type(self.layer).__name__}.reset takes no options, but got {', '.join(options)}.")
        if seed is not None and "seed" not in self._taken:
            self._seed(seed)
        given = {"seed": seed, "options": options}
        return self._reset(**{name: given[name] for name in self._taken}, **others)

    def _seed(self, seed: Any) -> None:
        layer = self.layer
        if (inner := _inner(layer)) is not None:  # the wrapper's own reset then goes on from this seed
            inner.reset(seed=seed)
            return
        first = int(next(one for one in np.ravel(seed) if one is not None))
        if isinstance(layer, gymnasium.Env | VectorEnv):
            layer.np_random = np.random.default_rng(first)
        if callable(getattr(layer, "seed", None)):
            layer.seed(first)
