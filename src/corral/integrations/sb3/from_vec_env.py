"""Adapts a Stable-Baselines3 `VecEnv` to Gymnasium's vector interface."""

from importlib import import_module
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.spaces import Array, set_spaces
from corral.envs.adapters.legacy_gym import convert_space
from corral.envs.engine.infos import batch_infos


class FromVecEnv(VectorEnv):
    """Under one of SB3's monitors, the logged scores are the monitor's, whatever wrappers change rewards."""

    def __init__(self, env: Any) -> None:
        self.foreign, self.num_envs, self.render_mode = env, env.num_envs, getattr(env, "render_mode", None)
        set_spaces(self, convert_space(env.observation_space), convert_space(env.action_space))
        vec_env, monitor = (import_module(f"stable_baselines3.common.{name}") for name in ("vec_env", "monitor"))
        monitored = vec_env.is_vecenv_wrapped(env, vec_env.VecMonitor) or all(env.env_is_wrapped(monitor.Monitor))
        self._has_lives = env.has_attr("was_real_done")  # SB3's EpisodicLifeEnv
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_modes": [self.render_mode] if self.render_mode else [],
            "render_fps": getattr(env.unwrapped, "metadata", {}).get("render_fps"),
            "reports_episodes": monitored,
        }

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        env = self.foreign
        if isinstance(seed, list):
            env.seed(next(one for one in seed if one is not None))
            env.unwrapped._seeds = seed  # `seed` can only give env i the seed plus i
        elif seed is not None:
            env.seed(seed)
        if options:
            env.set_options(options)
        if self._has_lives:  # otherwise the old game would go on after the reset
            env.env_method("set_wrapper_attr", "was_real_done", True)
        return env.reset(), batch_infos(dict(enumerate(env.unwrapped.reset_infos)), self.num_envs)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        observations, rewards, dones, infos = self.foreign.step(actions)
        infos, dones = [dict(info) for info in infos], np.asarray(dones, bool)
        truncated = dones & np.array([info.pop("TimeLimit.truncated", False) for info in infos], bool)
        finals = [info.pop("terminal_observation", None) for info in infos]
        info = batch_infos(dict(enumerate(infos)), self.num_envs)
        if dones.any():
            info["final_obs"] = finals
        return observations, rewards, dones & ~truncated, truncated, info

    def render_envs(self, indices: list[int]) -> list[Any]:
        frames = self.foreign.get_images()
        return [frames[index] for index in indices]

    def get_envs_attr(self, indices: list[int], name: str) -> Any:
        if not self.foreign.has_attr(name):  # an error would end SubprocVecEnv's workers
            raise AttributeError(f"The envs have no attribute {name!r}")
        return self.foreign.get_attr(name, indices)

    def set_envs_attr(self, indices: list[int], name: str, values: list[Any]) -> None:
        through_wrappers = self.foreign.has_attr("set_wrapper_attr")  # `set_attr` stops at the outermost
        for index, value in zip(indices, values, strict=True):
            if through_wrappers:
                self.foreign.env_method("set_wrapper_attr", name, value, indices=[index])
            else:
                self.foreign.set_attr(name, value, [index])

    def call_envs(self, indices: list[int], name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self.foreign.has_attr(name):
            raise AttributeError(f"The envs have no method {name!r}")
        return self.foreign.env_method(name, *args, indices=indices, **kwargs)

    def close_extras(self, **kwargs: Any) -> None:
        self.foreign.close()
