"""Discounts that an env gives step by step, as in dm_env and dm_env_rpc.

A discount d says that what follows is worth d times as much. The learner sees a termination with probability 1 - d,
which gives the same expected return, and is exact for 0 and 1. The env's own episode goes on, and is logged whole.

An env that has such discounts sets `metadata["discounts"]`, and its `pop_discount()` returns the product of those of
its steps since the last call.
"""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from corral.envs.engine.block import Info


class TerminateByDiscount(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Turns discounts into random terminations.

    The reset that directly follows such a termination lets the env's episode go on. Any other starts a new one.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, "reports_episodes": True}
        self._pop_discount = env.get_wrapper_attr("pop_discount")
        self._generator = np.random.default_rng()
        self._paused: tuple[Any, Info] | None = None
        self._return, self._length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        paused, self._paused = self._paused, None
        if paused and seed is None and not options:
            return paused
        if seed is not None:  # the env may seed a generator with the same number, and must not share its draws
            self._generator = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
        self._return, self._length = 0.0, 0
        first = self.env.reset(seed=seed, options=options)
        self._pop_discount()
        return first

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return += np.asarray(reward, float).item()
        self._length += 1
        discount = self._pop_discount()
        cut = discount < 1 and self._generator.random() >= discount
        if terminated or truncated:
            info = {**info, "episode": {"r": self._return, "l": self._length}}
        elif cut:
            self._paused = observation, info
        return observation, reward, terminated or cut, truncated, info
