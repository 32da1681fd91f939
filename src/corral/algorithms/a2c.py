"""Advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783).

It is PPO with one RMSprop step on each short rollout, in which no ratio has moved far enough to be clipped
(Huang et al. 2022, arXiv:2205.09123).
"""

from typing import Any

from corral.algorithms.base import Task
from corral.algorithms.ppo import PPO

_ROLLOUT_STEPS = 5


class A2C(PPO):
    defaults = {
        "n_epochs": 1,
        "learning_rate": 7e-4,
        "gae_lambda": 1.0,
        "normalize_advantage": False,
        "optimizer": "rmsprop",
    }
    search_space = {
        **{name: PPO.search_space[name] for name in ("learning_rate", "gamma", "ent_coef", "net_arch", "activation")},
        "gae_lambda": [0.9, 0.95, 0.98, 1.0],
        "n_steps": [5, 8, 16, 32],
        "normalize_advantage": [False, True],
    }
    search_space_with = {"continuous actions": PPO.search_space_with["continuous actions"]}

    @classmethod
    def default_settings(cls, task: Task) -> dict[str, Any]:
        rollout = task.given.get("n_steps", _ROLLOUT_STEPS) * (task.n_envs or 1)
        return super().default_settings(task) | {"n_steps": _ROLLOUT_STEPS, "batch_size": rollout}
