"""Leaves out the parts of an observation that have no fixed size, such as text, sequences and graphs."""

from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import VectorWrapper

from corral.core.spaces import LeafSpace, Space, set_spaces
from corral.envs.adapters.foreign import as_gymnasium_class


class Unsized(spaces.Space[Any]):
    """Stands for a part of a foreign space that is no array of numbers with a fixed shape."""

    def __repr__(self) -> str:
        return "Unsized"


def without_unsized(env: Any) -> Any:
    """The env, under a wrapper if its observation has such parts beside others.

    Only the space changes, because the engine copies just those parts of an observation that the space names.
    """
    batched = hasattr(env, "single_observation_space")
    left_out: list[str] = []
    kept = _prune(env.single_observation_space if batched else env.observation_space, (), left_out)
    if kept is None or not left_out:  # with nothing left, `Layout` names the space that it cannot take
        return env
    wrapper: Any = (_SizedBatch if batched else _Sized)(as_gymnasium_class(env), kept)
    line = f"left out of the observation, as it has no fixed size: {', '.join(left_out)}"
    wrapper.metadata = {**wrapper.metadata, "plan": [*wrapper.metadata.get("plan", ()), line]}
    return wrapper


def _prune(space: Space, path: tuple[Any, ...], left_out: list[str]) -> Space | None:
    if isinstance(space, spaces.Dict):
        children = [(key, _prune(child, (*path, key), left_out)) for key, child in space.spaces.items()]
        kept = [(key, child) for key, child in children if child is not None]
        return spaces.Dict(kept) if kept else None
    if isinstance(space, spaces.Tuple):
        parts = [_prune(child, (*path, position), left_out) for position, child in enumerate(space.spaces)]
        if all(part is None for part in parts):
            return None
        # An empty space keeps the other parts in their positions.
        return spaces.Tuple(spaces.Tuple(()) if part is None else part for part in parts)
    if isinstance(space, LeafSpace):
        return space
    left_out.append(f"{'.'.join(map(str, path))} ({type(space).__name__})")
    return None


class _Sized(gymnasium.Wrapper[Any, Any, Any, Any]):
    stateless = True

    def __init__(self, env: Any, space: Space) -> None:
        super().__init__(env)
        self.observation_space = space


class _SizedBatch(VectorWrapper):
    stateless = True

    def __init__(self, env: Any, space: Space) -> None:
        super().__init__(env)
        set_spaces(self, space, env.single_action_space)
