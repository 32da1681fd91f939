"""Moves an action mask into the observation, from an env's `action_masks()` method or its info."""

from collections.abc import Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from corral.core.errors import InputError
from corral.core.spaces import Array, Space, set_spaces
from corral.envs.engine.block import Info
from corral.envs.engine.infos import row_of
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain

_METHOD, _KEY = "action_masks", "action_mask"


class ExposeActionMasks(VectorWrapper):
    """`ExposeActionMask` for a batched env. The method may be the batch's own, or that of the envs inside it."""

    stateless = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.size = _checked_size(env.single_action_space)
        self._flat = partial(_flat_mask, env.single_action_space, self.size)
        set_spaces(self, _with_mask(env.single_observation_space, self.size), env.single_action_space)
        self._core = core = wrapper_chain(env)[-1]
        self._get_masks = getattr(owner_of(env, _METHOD), _METHOD, None)
        if self._get_masks is None and _members_have_masks(core):
            self._get_masks = self._get_member_masks

    def _get_member_masks(self) -> Any:
        if hasattr(self._core, "call_envs"):
            return self._core.call_envs(list(range(self.num_envs)), _METHOD)
        return self._core.call(_METHOD)

    def _masks(self, info: Info, unread: Array) -> Array:
        """One mask for each env. No action is chosen for the rows in `unread`, so they may lack a mask."""
        masks = self._get_masks() if self._get_masks else info.get(_KEY)
        if isinstance(masks, np.ndarray) and masks.shape == (self.num_envs, self.size) and masks.dtype != object:
            given = True if self._get_masks else info.get(f"_{_KEY}", True)
            if np.all(given):
                return np.asarray(masks != 0, np.int8)
        rows: Any = masks if self._get_masks else [self._in_info(info, row) for row in range(self.num_envs)]
        if len(rows) != self.num_envs:
            raise InputError(f"{_METHOD}() gave {len(rows)} masks for {self.num_envs} envs.")
        return np.array([self._flat(mask, skip) for mask, skip in zip(rows, unread, strict=True)])

    def _in_info(self, info: Info, row: int) -> Any:
        return row_of({key: info[key] for key in (_KEY, f"_{_KEY}") if key in info}, row, self.num_envs).get(_KEY)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        unread = ~(options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        observations, info = self.env.reset(seed=seed, options=options)
        return {_KEY: self._masks(info, unread), "observation": observations}, info

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        ended = np.logical_or(terminated, truncated)
        masks, last_info = self._masks(info, ended), info.get("final_info")
        reset_infos = getattr(getattr(getattr(self._core, "foreign", None), "unwrapped", None), "reset_infos", None)
        if reset_infos and not self._get_masks:  # SB3 gives the last step's info beside the next episode's observation
            last_info = info
            for row in ended.nonzero()[0]:
                masks[row] = self._flat(reset_infos[row].get(_KEY), False)
        for key in ("final_obs", "final_observation"):
            if key in info:
                info = {**info, key: self._masked_finals(info[key], last_info if isinstance(last_info, dict) else {})}
        return {_KEY: masks, "observation": observations}, rewards, terminated, truncated, info

    def _masked_finals(self, finals: Any, last_info: Info) -> list[Any]:
        """The env has begun its next episode, so only the last step's info can still hold the mask."""
        if not (isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)):
            finals = iterate(self.env.observation_space, finals)
        return [
            None if final is None else {_KEY: self._flat(self._in_info(last_info, row), True), "observation": final}
            for row, final in enumerate(finals)
        ]


class ExposeActionMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes `{"observation": ..., "action_mask": ...}`, from `action_masks()` or `info["action_mask"]`."""

    stateless = True
    for_batches = ExposeActionMasks

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._get_mask = env.get_wrapper_attr(_METHOD) if env.has_wrapper_attr(_METHOD) else None
        self.size = _checked_size(env.action_space)
        self._flat = partial(_flat_mask, env.action_space, self.size)
        self.observation_space = _with_mask(env.observation_space, self.size)

    def _masked(self, observation: Any, info: Info, ended: bool = False) -> dict[str, Any]:
        return {
            _KEY: self._flat(self._get_mask() if self._get_mask else info.get(_KEY), ended),
            "observation": observation,
        }

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._masked(observation, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._masked(observation, info, terminated or truncated), reward, terminated, truncated, info


def _members_have_masks(batch: Any) -> bool:
    if isinstance(batch, SyncVectorEnv | AsyncVectorEnv):
        return all(batch.call("has_wrapper_attr", _METHOD))
    has_attr = getattr(getattr(batch, "foreign", None), "has_attr", None)  # SB3's
    return bool(has_attr and has_attr(_METHOD))


def _with_mask(observations: Space, size: int) -> Space:
    return spaces.Dict(action_mask=spaces.MultiBinary(size), observation=observations)


def _flat_mask(actions: Space, size: int, mask: Any, may_lack: bool) -> Array:
    """One env's mask as `size` flags. With `may_lack`, a missing mask allows every action."""
    if mask is None and may_lack:
        return np.ones(size, np.int8)
    if mask is None:
        raise InputError('action_mask=env needs an action_masks() method or info["action_mask"].')
    allowed = _join_parts(mask, actions)
    if allowed.size != size:
        raise InputError(f"The env's action mask has {allowed.size} entries, and its actions need {size}.")
    return np.asarray(allowed != 0, np.int8)


def _join_parts(mask: Any, actions: Space | None) -> Array:
    """A mask may be nested like its action space, as Gymnasium's `sample(mask=...)` takes it."""
    if isinstance(mask, np.ndarray):
        return mask.ravel()
    if isinstance(mask, Mapping):
        masked = (
            {key: part for key, part in actions.items() if _mask_size(part)} if isinstance(actions, spaces.Dict) else {}
        )
        if not masked or masked.keys() - mask.keys():
            raise InputError(f"The env's action mask has the keys {list(mask)}, and its actions need {list(masked)}.")
        return np.concatenate([_join_parts(mask[key], part) for key, part in masked.items()])
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        parts = actions.spaces if isinstance(actions, spaces.Tuple) else ()
        return np.concatenate(
            [_join_parts(own, part) for own, part in zip(mask, chain(parts, repeat(None)), strict=False)]
        )
    return np.ravel(mask)


def _checked_size(actions: Space) -> int:
    if not (size := _mask_size(actions)):
        raise InputError("action_mask=env needs discrete actions, and this env has none.")
    return size


def _mask_size(space: Space) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_mask_size, space.values() if isinstance(space, spaces.Dict) else space.spaces))
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))
