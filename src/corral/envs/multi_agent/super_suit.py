"""SuperSuit's vector envs, with a row for each agent. They have Gymnasium's base class, but follow SB3's rules."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.spaces import set_spaces
from corral.envs.adapters.foreign import descends_from
from corral.envs.engine.block import Info
from corral.envs.engine.infos import batch_infos


def is_super_suit_batch(env: Any) -> bool:
    return descends_from(env, "supersuit") and hasattr(env, "num_envs")


class SuperSuitBatch(VectorEnv):
    def __init__(self, env: Any) -> None:
        # Its wrapper for SB3 takes no seed, and reports a time limit as a termination.
        self.foreign = env.venv if type(env).__name__ == "SB3VecEnvWrapper" else env
        self.num_envs, self.render_mode = env.num_envs, getattr(env, "render_mode", None)
        set_spaces(self, env.observation_space, env.action_space)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        first_seed = seed[0] if isinstance(seed, list) else seed
        return self.foreign.reset(seed=first_seed, options=options)[0], {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        observations, rewards, terminated, truncated, infos = self.foreign.step(actions)
        own = {row: dict(info) for row, info in enumerate(infos)}
        finals = {row: info.pop("terminal_observation") for row, info in own.items() if "terminal_observation" in info}
        info = batch_infos(own, self.num_envs)
        if finals:
            info["final_info"] = dict(info)
            info["final_obs"], info["_final_obs"] = np.full(self.num_envs, None, object), np.zeros(self.num_envs, bool)
            for row, final in finals.items():
                info["final_obs"][row], info["_final_obs"][row] = final, True
        return observations, rewards, np.asarray(terminated, bool), np.asarray(truncated, bool), info

    def render_envs(self, indices: Any) -> list[Any]:
        """It draws only its first game."""
        return [self.foreign.render()] * len(indices)

    def close_extras(self, **_: Any) -> None:
        self.foreign.close()
