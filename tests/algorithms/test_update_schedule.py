"""`train_freq` in episodes and `use_sde_at_warmup`, against Stable-Baselines3."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.core.errors import InputError
from corral.runs.config import Config
from tests.tasks import replaying


class Still(gymnasium.Env):
    """It always shows the same, so its actions change only with the noise. Episodes last 5, 7, 9... steps."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.actions, self.length = [], 3

    def reset(self, *, seed=None, options=None):
        self.steps, self.length = 0, 5 if seed is not None else self.length + 2
        return np.ones(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.actions.append(float(action[0]))
        return np.ones(2, np.float32), 0.0, False, self.steps == self.length, {}

    def get_state(self):
        return {"counts": np.array([self.steps, self.length])}

    def set_state(self, state):
        self.steps, self.length = state["counts"].tolist()


def changes(env):
    return np.flatnonzero(np.diff(env.actions)).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"train_freq": (1, "episode"), "gradient_steps": -1, "use_sde_at_warmup": True, "sde_sample_freq": 3},
        {"train_freq": (2, "episode"), "gradient_steps": 3, "use_sde_at_warmup": True},
        {"train_freq": (1, "episode"), "gradient_steps": 2, "learning_starts": 12},
        {"train_freq": (4, "step"), "gradient_steps": 1, "use_sde_at_warmup": True},
    ],
)
def test_updates_and_new_noise_come_at_the_steps_at_which_they_do_in_sb3(settings):
    sb3 = pytest.importorskip("stable_baselines3")
    settings = {"use_sde": True, "learning_starts": 10, "batch_size": 8, "buffer_size": 100, **settings}
    theirs, ours = Still(), Still()
    model = sb3.SAC("MlpPolicy", theirs, seed=0, policy_kwargs={"net_arch": [16]}, **settings).learn(32)
    with replaying(ours, "sac", n_envs=1, normalize=False, **settings) as trainer:
        assert trainer.learn(32)._agent.algorithm.updates == model._n_updates
    assert changes(ours) == changes(theirs)


def test_a_resume_in_mid_episode_keeps_the_count_and_the_noise(tmp_path):
    settings = {"train_freq": [2, "episode"], "gradient_steps": -1, "use_sde": True, "n_envs": 1, "total_steps": 40}
    settings["normalize"] = False  # or the warm-up's actions would be recorded too
    with replaying(Still, "sac", **settings) as whole, replaying(Still, "sac", out=tmp_path, **settings) as first:
        assert "1 minibatch of 8 for every step, after every 2 episodes" in whole.plan
        actions = whole.learn(40).envs.get_attr("actions")[0]
        first.learn(20)
    with corral.Trainer.resume(tmp_path, Still, verbose=False) as second:
        assert second.learn(20).envs.get_attr("actions")[0] == actions[20:]
        assert second._agent.algorithm.updates == 32


def test_episodes_count_over_all_envs():
    settings = {"train_freq": [2, "episode"], "gradient_steps": -1, "normalize": False}
    with replaying(Still, "dqn", action_grid=2, n_envs=3, **settings) as trainer:
        assert trainer.learn(3 * 14)._agent.algorithm.updates == 3 * 12


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "often", [1], [0, "episode"], [1, "hour"], [None, "step"], np.inf])
def test_a_bad_train_freq_is_refused(value):
    with pytest.raises(InputError, match="train_freq"):
        Config.parse({"train_freq": value})
