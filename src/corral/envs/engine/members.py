"""Reaches the attributes and methods of chosen envs inside a batched env."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from corral.core.errors import InputError
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain


def members_of(env: Any, name: str) -> Any | None:
    """An object with the methods of `GymnasiumMembers`. None if the attribute is the batch's own."""
    core = wrapper_chain(env)[-1]
    if hasattr(owner_of(env, name), name):
        return None
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return GymnasiumMembers(core)
    return core if hasattr(core, "call_envs") else None


class GymnasiumMembers:
    """For Gymnasium's own vector envs, whose methods reach all of their envs or none."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def get_envs_attr(self, indices: list[int], name: str) -> list[Any]:
        if isinstance(self._batch, SyncVectorEnv):
            return [self._batch.envs[index].get_wrapper_attr(name) for index in indices]
        if not all(self._batch.call("has_wrapper_attr", name)):  # an error would end its workers
            raise AttributeError(f"The envs have no attribute {name!r}")
        values = self._batch.call("get_wrapper_attr", name)
        return [values[index] for index in indices]

    def set_envs_attr(self, indices: list[int], name: str, values: list[Any]) -> None:
        chosen = dict(zip(indices, values, strict=True))
        others = [index for index in range(self._batch.num_envs) if index not in chosen]
        if others:
            chosen.update(zip(others, self.get_envs_attr(others, name), strict=True))
        self._batch.set_attr(name, [chosen[index] for index in sorted(chosen)])

    def call_envs(self, indices: list[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if isinstance(self._batch, SyncVectorEnv):
            found = self.get_envs_attr(indices, name)
            return [member(*args, **kwargs) if callable(member) else member for member in found]
        if len(set(indices)) < self._batch.num_envs:
            raise InputError("Gymnasium's AsyncVectorEnv can only call all of its envs at once.")
        results = self._batch.call(name, *args, **kwargs)
        return [results[index] for index in indices]
