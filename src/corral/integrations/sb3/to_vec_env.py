"""Corral's envs for Stable-Baselines3's learners."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from corral.core.errors import CorralError, import_extra
from corral.core.spaces import Array
from corral.envs.engine.infos import split_info
from corral.envs.make import make
from corral.envs.unbatching import cannot_unbatch, unbatched

try:
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError:  # importing must work, so that `to_sb3` can say what to install
    VecEnv = object  # type: ignore[assignment,misc]

_FILLER = "spends a step on each reset, which SB3 would learn from"
Indices = int | Iterable[int] | None


def to_sb3(envs: Any) -> "CorralVecEnv":
    """The envs from `corral.make` as an SB3 `VecEnv`. Closing it closes them.

    Like the envs of SB3's `make_vec_env`, it is monitored: an episode's last info has its raw score.

    Args:
        envs: The result of `corral.make`. If it is a batch that spends a step on each reset, which SB3 would learn
            from, it is closed and each of its envs is opened alone.
    """
    import_extra("stable_baselines3", "sb3")
    return CorralVecEnv(envs)


class CorralVecEnv(VecEnv):
    """What `to_sb3` returns. `corral_envs` are the envs that it steps."""

    def __init__(self, envs: Any) -> None:
        self._given = envs
        self.corral_envs = envs = make(envs)  # a view with same-step resets
        if envs.engine.description.has_filler_steps and not self._unbatch():
            raise cannot_unbatch(envs, _FILLER)
        self._may_have_filler = envs.engine.description.has_filler_steps is None  # it declares no reset rule
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        if envs.render_fps:
            self.metadata["render_fps"] = envs.render_fps
        self._actions: Any = None
        self._start = time.time()

    def _unbatch(self) -> bool:
        separate = unbatched(self.corral_envs)
        self.corral_envs = separate or self.corral_envs
        return separate is not None

    def _restart_unbatched(self, observations: Any, dones: Array, infos: list[dict[str, Any]]) -> Any:
        """Move to separate envs before the first filler step. The episodes under way end there, as truncated."""
        layout, self._may_have_filler = self.corral_envs.observation_layout, False
        if not self._unbatch():
            return observations
        for index in (~dones).nonzero()[0]:
            last = layout.unflatten([leaf[index] for leaf in layout.flatten(observations)])
            infos[index] |= {"terminal_observation": last, "TimeLimit.truncated": True}
        dones[:] = True
        observations, info = self.corral_envs.reset()
        self.reset_infos = split_info(info, self.num_envs)
        return observations

    def reset(self) -> Any:
        envs, seeds, options = self.corral_envs, self._seeds, self._options
        if all(own is options[0] or not (own or options[0]) for own in options):
            observations, info = envs.reset(seed=seeds, options=options[0] or None)
            self.reset_infos = split_info(info, self.num_envs)
        else:
            for index, mask in enumerate(np.eye(self.num_envs, dtype=bool)):
                observations, info = envs.reset(seed=seeds, options={**options[index], "reset_mask": mask})
                self.reset_infos[index] = split_info(info, self.num_envs)[index]
        envs.pop_episodes()  # earlier episodes would be logged with the next step
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        envs = self.corral_envs
        observations, rewards, terminated, truncated, info = envs.step(self._actions)
        dones, infos = terminated | truncated, split_info(info, self.num_envs)
        for index in dones.nonzero()[0]:
            self.reset_infos[index] = own = infos[index]
            infos[index] = {
                **(own.pop("final_info", None) or {}),
                "terminal_observation": own.pop("final_obs"),
            }
        for own, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            own["TimeLimit.truncated"] = timed_out
        for episode in envs.pop_episodes():
            seconds = round(time.time() - self._start, 6)
            infos[episode.env]["episode"] = {"r": episode.total_reward, "l": episode.length, "t": seconds}
        if "valid" in info and (~envs.buffers.valid & ~dones).any():
            raise cannot_unbatch(envs, _FILLER)
        if self._may_have_filler and any(map(envs.buffers.may_await_reset, dones.nonzero()[0].tolist())):
            observations = self._restart_unbatched(observations, dones, infos)
        return observations, rewards.astype(np.float32), dones, infos

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self.corral_envs.render_mode for _ in self._get_indices(indices)]
        return list(self.corral_envs.get_attr(attr_name, indices))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        chosen = list(self._get_indices(indices))
        self.corral_envs.set_attr(attr_name, [value] * len(chosen), chosen)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        if method_name == "render":
            return list(self.corral_envs.render(indices))
        return list(self.corral_envs.call(method_name, *method_args, indices=indices, **method_kwargs))

    def has_attr(self, attr_name: str) -> bool:
        try:  # a worker need not send the value, which may be a method bound to the whole simulator
            return all(self.env_method("has_wrapper_attr", attr_name))
        except (AttributeError, CorralError):  # not a single Gymnasium env
            return super().has_attr(attr_name)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        if wrapper_class is Monitor:
            return [True for _ in self._get_indices(indices)]
        return list(self.corral_envs.is_wrapped(wrapper_class, indices))

    def get_images(self) -> list[Any]:
        return list(self.corral_envs.render())

    def close(self) -> None:
        self.corral_envs.close()
        if hasattr(self._given, "close"):
            self._given.close()
