from typing import Any, NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.core.errors import InputError
from corral.sources.deepmind import convert_spec

dm_env, specs = pytest.importorskip("dm_env"), pytest.importorskip("dm_env.specs")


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
        steps = [envs.step(([0, 1], [[-1, 3], [0, 0]])) for _ in range(3)]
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
