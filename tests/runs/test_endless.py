"""Envs that never end, envs that only take long to, and envs of which there can be no more."""

import math

import pytest
from gymnasium.wrappers import TimeLimit

import corral
from tests.envs import Counter
from tests.runs.test_long_life import column
from tests.runs.test_resume import resume
from tests.tasks import trainer_for


def test_an_endless_env_has_a_curve_and_cheap_scores_that_compare(tmp_path):
    class Endless(Counter):
        steps = 0

        def step(self, action):
            Endless.steps += 1
            return super().step(action)

    with corral.Trainer(lambda: Endless(math.inf), out=tmp_path, backend="inline", verbose=False) as trainer:
        trainer.learn(2048)
    assert Endless.steps < 2.25 * 2048
    with resume(tmp_path, env=lambda: Endless(math.inf)) as trainer:
        trainer.learn(4096)
    assert column(tmp_path, "rollout/reward_per_step") == [1, 1, 1]
    assert column(tmp_path, "eval/mean_reward") == [40, 40]


def test_a_long_episode_with_a_time_limit_is_scored_whole():
    with trainer_for(lambda: TimeLimit(Counter(math.inf), 400), eval_every=64, eval_episodes=2) as trainer:
        assert trainer.learn(64).progress.best == 400


def test_a_long_episode_that_declares_no_limit_is_scored_whole():
    with trainer_for(lambda: Counter(400), n_envs=16, eval_every=1024, eval_episodes=4) as trainer:
        assert trainer.learn(1024).progress.best == 400
        assert trainer._evaluator.envs.num_envs == 4


@pytest.mark.parametrize("sign", [1, -1])
def test_once_an_episode_has_ended_whole_ones_choose_the_best_policy(tmp_path, sign):
    class Long(Counter):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, sign * reward, *rest

    with trainer_for(lambda: Long(70), out=tmp_path, eval_every=128, eval_episodes=2, normalize=False) as trainer:
        trainer.learn(384)
    assert column(tmp_path, "eval/mean_reward") == [sign * 40, sign * 40, sign * 70]
    assert (trainer.progress.best, corral.load(tmp_path).steps) == (sign * 70, 384)


def test_evaluation_borrows_a_simulator_whose_port_is_taken():
    class OnePort(Counter):
        owner = None

        def reset(self, *, seed=None, options=None):
            OnePort.owner = OnePort.owner or self
            if OnePort.owner is not self:
                raise OSError("Address already in use")
            return super().reset(seed=seed)

    with trainer_for(OnePort, n_envs=1, eval_every=16) as trainer:
        assert trainer.learn(32).progress.best == 3
