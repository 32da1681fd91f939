"""What the vector envs of the built-in simulators share: Gymnasium's conventions, and the engine's hooks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, Space, set_spaces
from corral.envs.engine.buffers import StepBuffers
from corral.sims.arguments import checked_seed

Info = dict[str, Any]
Seed = int | Sequence[int | None] | None


class BuiltInVectorEnv(VectorEnv[Array, Array, Array], ABC):
    """It resets in the step that ends an episode. `corral.envs.adapters.contract` describes the hooks."""

    @abstractmethod
    def _frames(self, rows: Iterable[int]) -> list[Array]: ...

    @abstractmethod
    def _load_level(self, rows: Sequence[int], /, level: Any) -> None: ...

    @abstractmethod
    def get_envs_attr(self, indices: Sequence[int], name: str) -> list[Any]: ...

    def _declare(self, observations: Space, actions: Space, metadata: Mapping[str, Any]) -> None:
        """From the spaces and the metadata of a single env."""
        self.metadata = {**metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        set_spaces(self, observations, actions)
        self._layout = Layout(observations)

    def _seeds_and_mask(self, seed: Seed, options: Info | None) -> tuple[list[int | None], Array]:
        """Env i gets `seed + i`, or the list's entry."""
        count = self.num_envs
        if isinstance(seed, Iterable):
            seeds = [checked_seed(entry) for entry in seed]
        else:
            first = checked_seed(seed)
            seeds = [None if first is None else first + index for index in range(count)]
        if len(seeds) != count:
            raise InputError(f"{count} envs need {count} seeds, not {len(seeds)}.")
        mask = np.asarray((options or {}).get("reset_mask", np.ones(count, bool)))
        if mask.shape != (count,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be a boolean array of shape ({count},).")
        return seeds, mask

    def _outcome(
        self, buffers: StepBuffers, info: Info, final_info: Info | None
    ) -> tuple[Array, Array, Array, Array, Info]:
        """What `step` returns. There is a `final_info` if some episode has ended."""
        if final_info is not None:
            ended, finals = buffers.terminated | buffers.truncated, np.full(self.num_envs, None, object)
            for index in np.flatnonzero(ended):
                finals[index] = self._layout.unflatten([leaf[index].copy() for leaf in buffers.final_observations])
            info |= with_masks({"final_obs": finals, "final_info": final_info}, ended)
        observations = self._layout.unflatten([leaf.copy() for leaf in buffers.observations])
        return observations, buffers.rewards.copy(), buffers.terminated.copy(), buffers.truncated.copy(), info

    def call_envs(self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Through this, the engine's `call("load_level", level, indices=...)` reaches some of the envs."""
        if name != "load_level":
            return self.get_envs_attr(indices, name)
        self._load_level(indices, *args, **kwargs)
        return [None] * len(indices)

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._frames(range(self.num_envs))) if self.render_mode else None

    def render_envs(self, indices: Iterable[int]) -> list[Array]:
        """An RGB frame for each of these envs."""
        if self.render_mode is None:
            raise InputError('To render the env, make it with render_mode="rgb_array".')
        return self._frames(indices)


def with_masks(info: Info, present: Array) -> Info:
    """Gymnasium's batched infos have a mask for each key."""
    return info | {f"_{name}": present.copy() for name in info}
