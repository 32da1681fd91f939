"""Correlated noise, the novelty bonus, and SAC's delayed actor."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.core.errors import InputError
from tests.envs import RandomWalk
from tests.tasks import Sampler, fill, replaying, trainer_for, weights


class Still(gymnasium.Env):
    """Always shows the same, so that actions differ only by their noise."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Corridor(gymnasium.Env):
    """Never pays. A step to the left goes back to the start, so random play stays near that."""

    observation_space, action_space = spaces.Discrete(12), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place, self.steps = min(self.place + 1, 11) * int(action), self.steps + 1
        return self.place, 0.0, False, self.steps == 16, {}


@pytest.mark.parametrize("correlation", [0, 0.8])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_noise_keeps_its_deviation_and_has_the_correlation_that_was_set(algo, correlation):
    settings = {"n_envs": 8, "noise_correlation": correlation, "ortho_init": True, "log_std_init": 0}
    if algo == "ppo":
        with trainer_for(Still, n_steps=300, **settings) as trainer:
            noise = fill(trainer).actions.copy()
    else:  # a rollout is one step, so the noise must outlast it
        with replaying(Still, algo, learning_starts=0, **settings) as trainer:
            noise = np.arctanh([fill(trainer).actions[0].copy() for _ in range(300)])
    assert noise.std() == pytest.approx(1, abs=0.1)
    assert (noise[1:] * noise[:-1]).mean() / noise.var() == pytest.approx(correlation, abs=0.05)
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 0.1  # between envs


@pytest.mark.parametrize(("novelty", "explores"), [(0, False), (0.1, True)])
def test_the_novelty_bonus_leads_where_random_play_does_not_and_stays_out_of_the_logs(novelty, explores):
    with trainer_for(Corridor, novelty=novelty, n_steps=32, n_epochs=4, learning_rate=3e-3, ent_coef=0.01) as trainer:
        far_end = fill(trainer.learn(3000)).frames[0][..., 8:].sum(2).mean()
    assert (far_end > 0.1) == explores
    assert trainer.progress.recent_return == 0


@pytest.mark.parametrize(
    ("make", "env", "settings"),
    [
        (trainer_for, RandomWalk, {"novelty": [0.5, 0.1]}),
        (replaying, "corral/Racer-v0", {"algo": "sac", "noise_correlation": 0.8, "policy_delay": 3}),
    ],
    ids=["counts", "noise"],
)
def test_a_resume_keeps_the_state_of_exploration(make, env, settings, tmp_path):
    with make(env, total_steps=128, **settings) as unbroken:
        unbroken.learn(128)
    with make(env, out=tmp_path, total_steps=128, **settings) as trainer:
        trainer.learn(64)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert weights(trainer.learn(64)).equal(weights(unbroken))


def test_a_resume_may_turn_the_novelty_bonus_on(tmp_path):
    with trainer_for(RandomWalk, out=tmp_path) as trainer:
        trainer.learn(64)
    with corral.Trainer.resume(tmp_path, verbose=False, novelty=0.1) as trainer:
        assert trainer.learn(64)._agent.algorithm.novelty.counts.sum() == 64


@pytest.mark.parametrize(
    ("algo", "given", "delay"), [("sac", {}, 1), ("sac", {"policy_delay": 4}, 4), ("td3", {}, 2)], ids=str
)
def test_the_actor_is_updated_once_in_policy_delay_steps(algo, given, delay):
    with replaying(Still, algo, **given) as trainer:
        optimizers = trainer.learn(24)._agent.algorithm.optimizers
        assert [int(optimizers[f"{name}_optimizer"].state()["steps"].item()) for name in ("critic", "actor")] == [
            8,
            8 // delay,
        ]


def pictures():
    return Sampler(spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (RandomWalk, {"noise_correlation": 0.5}, "needs continuous actions"),
        (Still, {"noise_correlation": 0.5, "use_sde": True}, "Set only one"),
        (Still, {"noise_correlation": 0.5, "algo": "td3"}, "is for algo="),
        (Still, {"novelty": 0.1, "algo": "sac"}, "is for algo="),
        (pictures, {"novelty": 0.1}, "no image"),
    ],
)
def test_exploration_that_would_do_nothing_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        corral.Trainer(env, verbose=False, n_envs=1, **settings)
