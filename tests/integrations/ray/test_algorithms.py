"""Algorithms whose acting needs more than the weights, and a worker that hangs."""

import shutil
import sys
import time

import gymnasium
import numpy as np
import pytest
import torch

import corral
from corral.core.errors import SimulatorError
from corral.runs.faults import watchdog
from corral.training import time_budget
from tests.conftest import REPOSITORY
from tests.envs import Counter
from tests.tasks import Sampler, trainer_for, weights

pytestmark = pytest.mark.usefixtures("cluster")
ON_RAY = {"collector": "ray", "ray_workers": 1}
SMALL = {"n_envs": 2, "train_freq": 5, "gradient_steps": 1, "learning_starts": 20, "buffer_size": 200}
SMALL |= {"batch_size": 8, "net_arch": [8], "eval_every": 0, "verbose": False, "backend": "inline"}


def assert_learns_as_locally(env, algo, **settings):
    settings |= SMALL
    with corral.Trainer(env, algo, **settings) as local, corral.Trainer(env, algo, **settings, **ON_RAY) as ray:
        assert torch.allclose(weights(local.learn(60)), weights(ray.learn(60)), rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(ray.collect(8).actions, local.collect(8).actions, atol=1e-5)


@pytest.mark.parametrize("settings", [{"algo": "td3", "noise_type": "ornstein-uhlenbeck"}, {"algo": "tqc"}], ids=str)
def test_noise_with_a_state_and_observations_for_the_critic_alone(settings):
    box = gymnasium.spaces.Box(-1, 1, (2,))
    spaces = {"observation_space": gymnasium.spaces.Dict(seen=box, hidden=box), "action_space": box}
    assert_learns_as_locally(Sampler, **settings, env_kwargs=spaces, critic_obs_keys=["hidden"])


@pytest.mark.parametrize("form", ["file", "class in a script"])
def test_a_users_algorithm_with_its_own_network(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = shutil.copy(REPOSITORY / "examples/own_algorithm.py", tmp_path / "quantiles.py")
    algo = "quantiles.py:QRDQN"
    if form != "file":
        exec(source.read_text().partition("if __name__")[0], script := {"__name__": "__main__"})
        monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
        algo = script["QRDQN"]
    assert_learns_as_locally("CartPole-v1", algo, n_atoms=3)


def test_the_time_limit_ends_a_slow_rollout_quietly_and_a_hang_with_an_error(tmp_path, monkeypatch):
    class Pauses(Counter):
        pause = 0

        def step(self, action):
            time.sleep(self.pause)
            return super().step(action)

    monkeypatch.setattr(time_budget, "SECONDS_TO_FINISH", 0)
    with trainer_for(Pauses, n_envs=2, n_steps=256, time_limit=1, out=tmp_path / "run", **ON_RAY) as trainer:
        trainer.envs.set_attr("pause", 0.05)
        assert trainer.learn(512).steps == 0
        monkeypatch.setattr(watchdog, "STUCK_SECONDS", 1)
        trainer.envs.set_attr("pause", 100)
        with pytest.raises(SimulatorError, match=r"Pauses \(envs 0 to 1\) on Ray worker 0 has not returned from step"):
            trainer.learn(512)
        trainer.envs.engine.ray_workers.close(seconds=0)


def test_several_agents_learn_as_locally():
    pytest.importorskip("pettingzoo")
    game, settings = "pettingzoo.classic.tictactoe_v3", {"sides": [["player_1"], ["player_2"]], "n_steps": 8}
    settings |= {"n_envs": 2, "eval_every": 0, "verbose": False, "backend": "inline"}
    with corral.Trainer(game, **settings) as local, corral.Trainer(game, **settings, **ON_RAY) as ray:
        assert torch.allclose(weights(local.learn(48)), weights(ray.learn(48)), rtol=1e-4, atol=1e-5)
