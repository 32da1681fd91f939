"""Batched envs that declare no reset rule."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import corral
from corral.core.errors import SimulatorError
from tests.engine.test_batched import stored_pairs
from tests.engine.test_envs import step_in_place
from tests.envs import Counter


class Undeclared:
    """Gymnasium's vector env with its rule and its final observations hidden."""

    def __init__(self, factory, count, mode, heeds_masks=True):
        self.batch = SyncVectorEnv([factory] * count, autoreset_mode=mode)
        self.num_envs, self.mode, self.heeds_masks = count, mode, heeds_masks
        self.single_observation_space = self.batch.single_observation_space
        self.single_action_space = self.batch.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.batch.reset(seed=seed, options=options if self.heeds_masks else None)

    def step(self, actions):
        if self.mode is AutoresetMode.DISABLED:
            self.batch._autoreset_envs[:] = False  # it would refuse to step past an end
        return *self.batch.step(actions)[:4], {}

    def close(self):
        self.batch.close()


class Sign(Counter):
    """Its observations tell nothing about where an episode starts."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def step(self, action):
        _, _, *rest = super().step(action)
        return self.np_random.normal(size=1), float(self.np_random.random() < 0.5), *rest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        gymnasium.Env.reset(self, seed=seed)
        return self.np_random.normal(size=1), {}


def sparse(factory):
    return lambda: gymnasium.wrappers.TransformReward(factory(), lambda _: 0.0)


def cart_pole():
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize("count", [1, 4])
def test_a_next_step_counter_has_no_false_transition(count):
    with corral.make(Undeclared(Counter, count, AutoresetMode.NEXT_STEP)) as envs:
        assert stored_pairs(envs, 12) == [(0, 1), (1, 2), (2, 3)] * 3
        assert {episode[1:3] for episode in envs.pop_episodes()} == {(3, 3)}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(
    ("factory", "count"),
    [(Counter, 1), (sparse(Counter), 1), (lambda: Counter(1), 3), (Sign, 16), (cart_pole, 4), (sparse(cart_pole), 4)],
)
def test_episodes_are_those_of_the_single_envs(factory, count, mode):
    def lengths(source, **options):
        with corral.make(source, seed=0, **options) as envs:
            envs.reset_in_place()
            for _ in range(80):
                envs.step_in_place()
            episodes = envs.pop_episodes()
        return [[episode.length for episode in episodes if episode.env == env][:5] for env in range(count)]

    assert lengths(Undeclared(factory, count, mode)) == lengths(factory, n_envs=count, backend="inline")


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_inference_ends_though_no_step_ever_pays(mode):
    with corral.make(Undeclared(sparse(Counter), 64, mode)) as envs:
        envs.reset_in_place()
        _, episodes = step_in_place(envs, 36)
        assert envs.engine.blocks.local._inference.is_settled
        each = 12 if mode is AutoresetMode.SAME_STEP else 9
        assert [episode.length for episode in episodes] == [3] * 64 * each


def test_an_env_that_never_resets_is_reset_or_refused():
    with corral.make(Undeclared(Counter, 2, AutoresetMode.DISABLED)) as envs:
        assert stored_pairs(envs, 20) == [(0, 1), (1, 2), (2, 3)] * 4
        assert {episode[1:3] for episode in envs.pop_episodes()} == {(3, 3)}
    limits = iter([3, 50])
    with corral.make(Undeclared(lambda: Counter(next(limits)), 2, AutoresetMode.DISABLED, False)) as envs:
        envs.reset()
        with pytest.raises(SimulatorError, match="never resets itself"):
            step_in_place(envs, 20)


def test_what_was_inferred_is_saved():
    class Saving(Undeclared):
        def get_state(self):
            return {"ended": self.batch._autoreset_envs, "counts": [env.get_state() for env in self.batch.envs]}

        def set_state(self, state):
            self.batch._autoreset_envs = state["ended"]
            for env, own in zip(self.batch.envs, state["counts"], strict=True):
                env.set_state(own)

    class SavingCounter(Counter):
        def get_state(self):
            return {"count": self.count}

        def set_state(self, state):
            self.count = state["count"]

    first, second = (corral.make(Saving(SavingCounter, 2, AutoresetMode.NEXT_STEP)) for _ in range(2))
    first.reset()
    step_in_place(first, 3)
    second.set_state(first.get_state())
    assert step_in_place(second, 9) == step_in_place(first, 9)
