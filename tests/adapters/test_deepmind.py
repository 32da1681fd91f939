from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.core.errors import InputError
from corral.envs.adapters.deepmind import convert_spec

dm_env, specs = pytest.importorskip("dm_env"), pytest.importorskip("dm_env.specs")

from tests.adapters.dm_envs import Fork, learner_return  # noqa: E402


class Controls(NamedTuple):
    discount: Any
    gears: Any


class Dial(dm_env.Environment):
    """Lasts three steps. Each step's discount is the action's."""

    def __init__(self):
        self.count, self.generator = 0, np.random.default_rng()

    def observation_spec(self):
        return {"count": specs.Array((), np.int32), "noise": [specs.BoundedArray((2,), np.float64, 0, 1)]}

    def action_spec(self):
        return Controls(specs.DiscreteArray(2), specs.BoundedArray((2,), np.int8, -1, [1, 3]))

    def observe(self):
        return {"count": np.int32(self.count), "noise": [self.generator.random(2)]}

    def reset(self):
        self.count = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        for spec, value in zip(self.action_spec(), action, strict=True):
            spec.validate(value)
        self.count += 1
        make_step = dm_env.truncation if self.count == 3 else dm_env.transition
        return make_step(1.0, self.observe(), float(action.discount))


class SeededDial(Dial):
    def seed(self, seed):
        self.generator = np.random.default_rng(seed)


def test_the_last_discount_tells_termination_from_truncation():
    with corral.make(Dial, 2, backend="inline") as envs:
        envs.reset()
        steps = [envs.step((discounts, [[-1, 3], [0, 0]])) for discounts in ([1, 1], [1, 1], [0, 1])]
        assert not any(step[2].any() or step[3].any() for step in steps[:2])
        observations, _, terminated, truncated, info = steps[2]
        assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, True])
        assert (observations["count"][1], info["final_obs"][1]["count"]) == (0, 3)
        assert envs.single_action_space[1] == spaces.MultiDiscrete([3, 5], start=[-1, -1])
        assert "no seed method" in envs.plan[1]


def test_a_seed_method_is_used():
    with corral.make(SeededDial()) as envs:
        assert np.array_equal(envs.reset(seed=3)[0]["noise"][0][0], np.random.default_rng(3).random(2))


def test_a_factory_that_takes_a_seed_is_called_again():
    def build(seed=None):
        env = Dial()
        env.generator = np.random.default_rng(seed)
        return env

    with corral.make(build) as envs:
        assert np.array_equal(envs.reset(seed=3)[0]["noise"][0][0], np.random.default_rng(3).random(2))


def test_images_stay_boxes_and_text_is_refused():
    assert convert_spec(specs.Array((8, 8, 3), np.uint8), False) == spaces.Box(0, 255, (8, 8, 3), np.uint8)
    with pytest.raises(InputError, match="arrays of numbers"):
        convert_spec(specs.StringArray(()), False)


def test_it_trains():
    with corral.Trainer(Dial, n_envs=2, n_steps=16, batch_size=16, verbose=False) as trainer:
        assert trainer.learn(32).evaluate(episodes=2).returns == [3, 3]


@pytest.mark.parametrize(("discount", "expected"), [(0, 0), (1, 10), (0.3, 3), ({"a": 0.0, "b": np.zeros(2)}, 0)])
def test_a_discount_scales_what_follows_and_the_whole_episode_is_logged(discount, expected):
    with corral.make(partial(Fork, discount), seed=0) as envs:
        assert learner_return(envs, 500) == pytest.approx(expected, abs=0.5)
    with corral.make(partial(Fork, discount), evaluation=True) as envs:
        assert learner_return(envs, 3) == 10


@pytest.mark.parametrize(
    ("discount", "ends"), [({"a": 0.0, "b": (0.0,)}, True), ({"a": 0, "b": 1}, False), (None, True)]
)
def test_a_last_step_terminates_if_all_of_its_discounts_are_0(discount, ends):
    with corral.make(partial(Fork, last_discount=discount)) as envs:
        envs.reset()
        assert [flag[0] for flag in envs.step([0])[2:4]] == [ends, not ends]


def test_a_reset_or_a_time_limit_after_a_discount_of_0_ends_the_whole_episode():
    with corral.make(Fork) as envs:
        envs.reset()
        assert (envs.step([1])[0]["place"], envs.reset()[0]["place"]) == (1, 0)
    with corral.make(Fork, wrappers=[{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 1}}]) as envs:
        envs.reset()
        assert (envs.step([1])[0]["place"], len(envs.pop_episodes())) == (0, 1)


@pytest.mark.parametrize(("discount", "best"), [(0, 1), (0.5, 10)])
@pytest.mark.parametrize("settings", [{"n_steps": 64}, {"algo": "dqn", "learning_starts": 200, "learning_rate": 3e-3}])
def test_learners_go_by_the_discounted_return(discount, best, settings):
    with corral.Trainer(
        partial(Fork, discount), n_envs=4, backend="inline", seed=0, verbose=False, **settings
    ) as trainer:
        assert trainer.learn(4096).evaluate(episodes=2).returns == [best] * 2


def test_a_seed_that_the_user_fixed_or_that_is_no_number_is_left_alone():
    def build(seed):
        env = Dial()
        env.kept = seed
        return env

    for factory, kept in ((partial(build, seed=5), 5), (lambda seed="wheat": build(seed), "wheat")):
        with corral.make(factory) as envs:
            envs.reset(seed=3)
            assert envs.get_attr("kept") == (kept,)


def test_control_suite_tasks_open_by_name_with_seeds_and_arguments():
    pytest.importorskip("dm_control")
    starts = []
    for name, seed in (
        ("dm_control:cartpole-swingup", 1),
        ("dm_control/cartpole-swingup-v0", 1),
        ("dm_control:cartpole/swingup", 2),
    ):
        with corral.make(name, env_kwargs={"time_limit": 0.02}) as envs:
            starts.append(envs.reset(seed=seed)[0]["position"].tolist())
            assert [envs.step([[0.0]])[3][0] for _ in range(2)] == [False, True]
    assert starts[0] == starts[1] != starts[2]
    with pytest.raises(InputError, match="Did you mean 'cartpole-swingup'"):
        corral.make("dm_control:cartpole-swingupp")
