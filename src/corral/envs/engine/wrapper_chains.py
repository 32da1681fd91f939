"""Looking through the wrappers around an env."""

from typing import Any


def wrapper_chain(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    chain = [env]
    while chain[-1] is not getattr(env, "unwrapped", env) and hasattr(chain[-1], "env"):
        chain.append(chain[-1].env)
    return chain


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute; where none has, the env itself."""
    chain = wrapper_chain(env)
    return next((layer for layer in chain if hasattr(layer, name)), chain[-1])
