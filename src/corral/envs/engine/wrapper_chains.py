"""Looking through the wrappers around an env."""

import sys
from collections.abc import Iterable
from typing import Any


def wrapper_chain(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    chain = [env]
    while chain[-1] is not getattr(env, "unwrapped", env) and hasattr(chain[-1], "env"):
        chain.append(chain[-1].env)
    return chain


def files_of(layers: Iterable[Any]) -> tuple[str, ...]:
    """The files that define their classes, apart from the user's script and the bases that all envs have."""
    names = {kind.__module__: None for layer in layers for kind in type(layer).__mro__}
    own = (name for name in names if name not in ("__main__", "gymnasium.core", "gymnasium.utils.ezpickle"))
    return tuple(filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in own)))


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute; where none has, the env itself."""
    chain = wrapper_chain(env)
    return next((layer for layer in chain if hasattr(layer, name)), chain[-1])
