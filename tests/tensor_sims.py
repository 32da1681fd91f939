"""Small simulators with the conventions of Isaac Lab and rsl_rl, and the means to test rollouts on their device."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper

from tests.tasks import trainer_for, weights


class Clocks(gymnasium.Env):
    """Each step pays the episode's age. Odd envs terminate at age 3, and even ones run into the limit of 5.

    It returns the same tensors in every step, and refuses to be built while another is open.
    """

    max_episode_length, open_copies, builds = 5, 0, 0

    def __init__(self, num_envs=4, device="cpu", finals=False, finite_horizon=False, camera=False, choices=0):
        if Clocks.open_copies:
            raise RuntimeError("A simulation context exists already.")
        Clocks.open_copies, Clocks.builds = 1, Clocks.builds + 1
        self.num_envs, self.device, self.finals, self.nan_at = num_envs, device, finals, None
        self.cfg = SimpleNamespace(is_finite_horizon=finite_horizon)
        groups = {
            name: spaces.Box(-np.inf, np.inf, (size,)) for name, size in (("policy", 2), ("critic", 1), ("teacher", 1))
        }
        self.groups = {name: torch.zeros(num_envs, *box.shape, device=device) for name, box in groups.items()}
        if camera:
            groups["camera"] = spaces.Box(0, 255, (16, 16, 3), np.uint8)
            self.groups["camera"] = torch.zeros(num_envs, 16, 16, 3, dtype=torch.uint8, device=device)
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = spaces.Discrete(choices) if choices else spaces.Box(-np.inf, np.inf, (1,))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.rewards, self.position, self.summary = torch.zeros(3, num_envs, device=device)
        self.is_odd, self.steps, self.extras = torch.arange(num_envs, device=device) % 2 == 1, 0, {}

    def _observe(self):
        self.groups["policy"][:, 0], self.groups["policy"][:, 1] = self.episode_length_buf, self.position
        self.groups["critic"][:, 0] = self.is_odd
        if "camera" in self.groups:
            self.groups["camera"][:, :8] = 40 * self.episode_length_buf[:, None, None, None]
        return self.groups

    def reset(self, seed=None, options=None):
        self.episode_length_buf.zero_(), self.position.zero_()
        return self._observe(), self.extras

    def step(self, actions):
        ages, self.steps = self.episode_length_buf, self.steps + 1
        self.position += actions.to(self.device).reshape(self.num_envs)
        self.rewards[:] = ages.add_(1)
        terminated, truncated = self.is_odd & (ages >= 3), ages >= self.max_episode_length
        if self.finals == "overwritten":
            self.extras["final_obs"] = self._observe()
        elif self.finals == "none":
            self.extras["final_obs"] = None
        elif self.finals:
            self.extras["final_obs"] = {name: group.clone() for name, group in self._observe().items()}
        self.extras |= {"log": {"Episode_Reward/age": self.summary.fill_(7)[0]}, "age": self.rewards}
        ages *= ~(terminated | truncated)
        self.position *= ages > 0
        if self.steps == self.nan_at:
            self.position[2] = torch.nan
        return self._observe(), self.rewards, terminated, truncated, self.extras

    def get_state(self):
        return {"ages": self.episode_length_buf, "position": self.position}

    def set_state(self, state):
        self.episode_length_buf.copy_(state["ages"]), self.position.copy_(state["position"])

    def close(self):
        Clocks.open_copies = 0


class RslRlClocks:
    """The same as a `VecEnv`, which need have no reset. `old` gives the form of rsl_rl 2."""

    num_actions, max_episode_length = 1, 5

    def __init__(self, num_envs=4, old=False, **kwargs):
        self.sim, self.num_envs, self.old = Clocks(num_envs, **kwargs), num_envs, old
        self.episode_length_buf, self.close = self.sim.episode_length_buf, self.sim.close

    def get_observations(self):
        groups = self.sim._observe()
        return (groups["policy"], {"observations": groups}) if self.old else groups

    def step(self, actions):
        groups, rewards, terminated, truncated, extras = self.sim.step(actions)
        extras = extras | ({} if self.sim.cfg.is_finite_horizon else {"time_outs": truncated & ~terminated})
        extras |= {"observations": groups} if self.old else {}
        return groups["policy"] if self.old else groups, rewards, (terminated | truncated).long(), extras


DEVICE_CASES = {
    "hidden finals": (Clocks, {}, {"novelty": 0.1}),
    "finals and memory": (Clocks, {"finals": True}, {"memory": "gru", "memory_size": 8, "frame_stack": 2}),
    "camera": (
        Clocks,
        {"camera": True, "choices": 3, "finals": True},
        {"obs_keys": ["policy", "camera"], "normalize_images": True, "encoder": {"camera": "mlp"}, "frame_stack": 2},
    ),
    "rsl_rl": (RslRlClocks, {}, {"algo": "a2c", "n_epochs": 1}),
}


def device_trainer(case, device="cpu", **more):
    env, kwargs, settings = DEVICE_CASES[case]
    settings = {"n_steps": 8, "kernels": False, "device": device} | settings | more
    return trainer_for(env, env_kwargs=kwargs | {"device": device}, **settings)


def outcome(case, device, on_device, **more):
    """All that three rollouts and their updates leave behind. A wrapper sends every step through the host."""
    with device_trainer(case, device, wrappers=[] if on_device else [VectorWrapper], **more) as trainer:
        assert ("stay on the simulator's device" in trainer.plan) == on_device
        trainer.learn(96)
        algorithm, episodes = trainer._agent.algorithm, list(trainer.progress.recent)
        tensors = [algorithm.source.targets[..., :5], algorithm.rollout.actions, *algorithm.rollout.frames]
        return [torch.as_tensor(x).cpu() for x in (*tensors, weights(trainer))], episodes
