from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import corral
from corral.core.errors import InputError
from corral.envs.masks import ExposeActionMask
from tests.envs import Counter, RandomWalk
from tests.tasks import BitFlipping, replaying, trainer_for, weights


def masked(actions, mask):
    env = Counter(1)
    env.action_space, env.action_masks = actions, lambda: mask
    return ExposeActionMask(env)


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 1], [[0, 1], [1, 0, 1]], ([False, True], [0.5, 0, 256])])
def test_a_mask_may_be_flat_or_have_a_part_for_each_choice(mask):
    assert masked(spaces.MultiDiscrete([2, 3]), mask).reset()[0]["action_mask"].tolist() == [0, 1, 1, 0, 1]


def test_a_mask_may_be_nested_like_its_actions():
    actions = spaces.Dict([("move", spaces.Discrete(3)), ("arms", spaces.Tuple([spaces.MultiDiscrete([2, 1])]))])
    mask = {"arms": ((np.int8([1, 0]), np.int8([1])),), "move": [0, 0, 1]}
    assert masked(actions, mask).reset()[0]["action_mask"].tolist() == [0, 0, 1, 1, 0, 1]
    with pytest.raises(InputError, match=r"keys \['move'\]"):
        masked(actions, {"move": [0, 0, 1]}).reset()


def test_a_mask_that_does_not_fit_the_actions_is_refused():
    with pytest.raises(InputError, match=r"1 entries.*need 3"):
        masked(spaces.Discrete(3), [1]).reset()
    with pytest.raises(InputError, match="discrete actions"):
        masked(spaces.Box(0, 1, (1,)), [1])


def test_an_episodes_last_step_needs_no_mask():
    env = masked(spaces.Discrete(2), None)
    env.unwrapped.reset()
    assert env.step(0)[0]["action_mask"].all()


class Parity(Counter):
    """Allows only the action that equals its count's parity, which it tells in the info."""

    def __init__(self, limit=3):
        super().__init__(limit)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": np.array([1, 0])}

    def step(self, action):
        assert action == self.count % 2
        return *super().step(action)[:4], {"action_mask": np.arange(2) == self.count % 2}


class ParityByMethod(Counter):
    def action_masks(self):
        return np.arange(2) == self.count % 2


def sb3_batch(envs):
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv(envs)


@pytest.mark.parametrize("env", [Parity, ParityByMethod])
@pytest.mark.parametrize("batch", [SyncVectorEnv, partial(SyncVectorEnv, autoreset_mode="SameStep"), sb3_batch])
def test_a_batched_env_shows_each_envs_mask(batch, env):
    with corral.make(batch([partial(env, 3), partial(env, 2)]), wrappers=[ExposeActionMask]) as envs:
        seen = envs.reset()[0]
        for _ in range(7):
            assert (seen["action_mask"].argmax(1) == seen["observation"][:, 0] % 2).all()
            seen, _, _, truncated, info = envs.step(seen["action_mask"].argmax(1))
            if truncated[0]:
                assert info["final_obs"][0]["observation"] == 3
                assert info["final_obs"][0]["action_mask"][1]


class MaskedWalk(RandomWalk):
    def action_masks(self):
        return [True, self.position[1] > 0]


def test_a_masked_run_resumes_exactly(tmp_path):
    settings = {"action_mask": "env", "n_steps": 32, "total_steps": 512}
    with trainer_for(MaskedWalk, **settings) as straight, trainer_for(MaskedWalk, out=tmp_path, **settings) as half:
        straight.learn(512), half.learn(256)
    with corral.Trainer.resume(tmp_path, env=MaskedWalk, verbose=False) as resumed:
        assert np.array_equal(weights(resumed.learn(256)), weights(straight))


class MaskedBits(BitFlipping):
    def action_masks(self):
        return np.arange(self.action_space.n) > 0

    def step(self, action):
        assert action > 0
        return super().step(action)


def test_hindsight_learns_under_a_mask():
    with replaying(MaskedBits, "dqn", action_mask="env", hindsight="future", learning_starts=100) as trainer:
        before = weights(trainer).clone()
        assert not np.array_equal(weights(trainer.learn(400)), before)
