"""What the adapters share: recognising an object without importing its package, and forwarding its attributes."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from corral.core.spaces import set_spaces

# A saved state would lack the foreign generator, so a resume from it would not be exact.
_NOT_PASSED_ON = ("foreign", "get_state", "set_state")


def descends_from(thing: Any, package: str, name: str | None = None) -> bool:
    """Whether one of its classes comes from this package, and has this name."""
    return any(
        str(kind.__module__).partition(".")[0] == package and name in (None, kind.__name__)
        for kind in type(thing).__mro__
    )


class ForeignEnv(gymnasium.Env[Any, Any]):
    """A single env of another API. Attributes that the adapter lacks are read and set on `foreign`."""

    foreign: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _NOT_PASSED_ON:
            raise AttributeError(name)
        return getattr(self.foreign, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "foreign" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
            return
        layer = self.foreign  # gym's wrappers pass reads inward, but not writes
        while name not in vars(layer) and "env" in vars(layer):
            layer = layer.env
        setattr(layer, name, value)

    def close(self) -> None:
        if hasattr(self.foreign, "close"):
            self.foreign.close()


def as_gymnasium_class(env: Any) -> Any:
    """Wrap an env that lacks Gymnasium's base class in one that has it, as Gymnasium's wrappers require."""
    if hasattr(env, "single_observation_space"):
        return env if isinstance(env, VectorEnv) else _PlainBatch(env)
    return env if isinstance(env, gymnasium.Env) else _PlainEnv(env)


class _Plain:
    """Passes everything on to an env that has Gymnasium's interface but not its base class."""

    stateless = True
    env: Any

    def _adopt(self, env: Any) -> None:
        vars(self).update(
            env=env, metadata=getattr(env, "metadata", None) or {}, render_mode=getattr(env, "render_mode", None)
        )

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, **kwargs: Any) -> Any:
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return self.env.render()

    def close(self, **kwargs: Any) -> None:
        self.env.close()


class _PlainEnv(_Plain, gymnasium.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self._adopt(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.env, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.env, name)


class _PlainBatch(_Plain, VectorEnv):
    def __init__(self, env: Any) -> None:
        self._adopt(env)
        self.num_envs = env.num_envs
        set_spaces(self, env.single_observation_space, env.single_action_space)
