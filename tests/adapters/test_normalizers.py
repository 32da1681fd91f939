"""Envs whose wrappers keep running statistics."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import corral
from corral.envs.normalizers import Replaced, without_normalizers
from tests.tasks import Seeing, Sign, sign_score, sign_trainer, trainer_for


def raw():
    return Sign(offset=100, scale=5)


def cleanrl():
    env = wrappers.NormalizeObservation(raw())
    env = wrappers.TransformObservation(env, lambda seen: np.clip(seen, -5, 5), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -7, 7))


def vec_normalize(**options):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    return vec_env.VecNormalize(vec_env.DummyVecEnv([raw] * 4), **options)


def squashed():
    env = wrappers.TransformObservation(cleanrl(), np.tanh, spaces.Box(-1, 1, (1,)))
    return wrappers.TransformReward(env, lambda reward: reward / 10)


class OwnNormalizer(gymnasium.Wrapper):
    def __init__(self, env, bonus=0):
        super().__init__(env)
        self.count, self.mean, self.squares, self.bonus = 0, 0.0, 0.0, bonus

    def normalize(self, seen):
        self.count += 1
        before, self.mean = self.mean, self.mean + (seen - self.mean) / self.count
        self.squares += (seen - before) * (seen - self.mean)
        return (seen - self.mean) / np.sqrt(self.squares / self.count + 1e-8)

    def reset(self, **arguments):
        seen, info = self.env.reset(**arguments)
        return self.normalize(seen), info

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return self.normalize(seen), reward + self.bonus, *rest


class FixedScale(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.std = 100, 5

    def observation(self, seen):
        return (seen - self.mean) / self.std


ENVS = {
    "under a squashing and a scale": lambda: (squashed, {}),
    "the user's own": lambda: (lambda: OwnNormalizer(raw()), {}),
    "VecNormalize": lambda: (vec_normalize(), {}),
    "normalize turned off for it": lambda: (vec_normalize(), {"normalize": False}),
    "wrappers": lambda: (raw, {"wrappers": ["gymnasium.wrappers.NormalizeObservation", wrappers.NormalizeReward]}),
    "CleanRL's in a worker": lambda: (cleanrl, {"backend": "process", "workers": 1}),
    "CleanRL's in a batch": lambda: (SyncVectorEnv([cleanrl] * 4), {}),
    "vector": lambda: (
        lambda num_envs: wrappers.vector.NormalizeReward(
            wrappers.vector.NormalizeObservation(SyncVectorEnv([raw] * num_envs))
        ),
        {},
    ),
}


@pytest.mark.legacy
@pytest.mark.parametrize("name", ENVS)
def test_the_policy_file_acts_on_the_raw_env_and_scores_are_raw(name, tmp_path):
    env, settings = ENVS[name]()
    with sign_trainer(env, **settings) as trainer:
        assert "normalises observations is left out" in trainer.plan
        assert 18 < trainer.evaluate().mean <= 20
        policy = corral.load(trainer.save(tmp_path / "policy.safetensors"), trust=True)
    assert sign_score(policy, raw()) > 18
    assert 18 < corral.evaluate(policy, cleanrl).mean <= 20


def test_the_users_wrapper_is_left_as_it_was_and_its_limits_are_taken():
    env = vec_normalize(clip_obs=4)
    with sign_trainer(env, "dqn", n_envs=4) as trainer:
        assert (trainer.config.clip_obs, trainer.config.normalize) == (4, True)
    assert (env.norm_obs, env.obs_rms.count) == (True, 1e-4)
    assert abs(env.reset()).max() < 4


def test_a_frame_stack_above_it_stays():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    with sign_trainer(vec_env.VecFrameStack(vec_normalize(), 2)) as trainer:
        assert trainer.policy.predict([[100, 97], [100, 103]])[0].tolist() == [0, 1]


def test_a_resume_keeps_the_statistics(tmp_path):
    sign_trainer(cleanrl, out=tmp_path).close()
    with corral.Trainer.resume(tmp_path, cleanrl, verbose=False) as trainer:
        assert (trainer.config.clip_obs, trainer.config.clip_reward) == (5, 7)
        assert trainer.evaluate().mean > 18


def test_normalised_images_are_normalised_by_the_policy():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    for env in (
        lambda: wrappers.NormalizeObservation(Seeing()),
        vec_env.VecNormalize(vec_env.DummyVecEnv([Seeing] * 4)),
    ):
        with trainer_for(env) as trainer:
            policy = trainer.learn(64).policy
        assert policy.preprocessor.images[0].moments.mean.max() > 10
        assert policy.predict(Seeing().reset()[0])[0] in (0, 1)
        assert len(corral.evaluate(policy, Seeing, 2).returns) == 2


@pytest.mark.legacy
def test_old_gyms_wrappers_are_replaced_too():
    gym = pytest.importorskip("gym")

    def build():
        return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))

    with trainer_for(build) as trainer:
        seen = trainer.collect(64).observations
    assert np.allclose(np.linalg.norm(seen[..., :2], axis=-1), 1)  # a cosine and a sine


def test_wrappers_that_pass_values_on_stay_in_place():
    env = wrappers.FrameStackObservation(wrappers.TimeAwareObservation(wrappers.TimeLimit(cleanrl(), 9)), 2)
    seen, _ = without_normalizers(wrappers.FlattenObservation(env)).reset(seed=0)
    assert seen.tolist() == [raw().reset(seed=0)[0][0], 0] * 2
    plain = raw()
    assert without_normalizers(plain) is plain


def test_the_wrappers_stay_where_a_policy_learned_from_their_output():
    with trainer_for(cleanrl, replace_normalizers=False) as trainer:
        assert abs(trainer.collect(64).observations).max() <= 5


class OwnRewardScale(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics = wrappers.utils.RunningMeanStd()

    def reward(self, reward):
        self.statistics.update(np.array([reward]))
        return reward / np.sqrt(self.statistics.var)


def test_a_users_own_reward_normaliser_is_replaced():
    env = without_normalizers(OwnRewardScale(raw()))
    env.reset(seed=0)
    assert {env.step(0)[1] for _ in range(19)} == {0, 1}
    assert Replaced.of(env) == Replaced(rewards=True)


@pytest.mark.parametrize("wrapper", [FixedScale, lambda env: OwnNormalizer(env, bonus=1)])
def test_a_wrapper_stays_unless_it_only_normalises_by_running_statistics(wrapper):
    env = wrapper(raw())
    before = dict(vars(env))
    assert without_normalizers(env) is env
    assert vars(env) == before


def subprocess_batch(kind, build):
    if kind == "AsyncVectorEnv":
        return AsyncVectorEnv([build] * 2, context="fork")
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    batch = vec_env.SubprocVecEnv([raw if kind == "VecNormalize" else build] * 2, "fork")
    return vec_env.VecNormalize(batch, clip_obs=5) if kind == "VecNormalize" else batch


@pytest.mark.legacy
@pytest.mark.parametrize("kind", ["AsyncVectorEnv", "SubprocVecEnv", "VecNormalize"])
def test_normalisers_in_and_above_subprocesses_are_replaced(kind):
    with contextlib.closing(subprocess_batch(kind, cleanrl)) as envs:
        for _ in range(2):  # a second trainer on the same envs must know of them too
            with trainer_for(envs, n_envs=2, normalize=False) as trainer:
                assert (trainer.config.normalize, trainer.config.clip_obs) == (True, 5)
                batch = trainer.collect(64)
            assert batch.observations.min() > 70
            assert set(batch.rewards.ravel().tolist()) == {0, 1}


def test_statistics_that_cannot_be_replaced_are_refused():
    def folded():
        return wrappers.TransformObservation(cleanrl(), np.abs, None)

    with pytest.raises(corral.CorralError, match="TransformObservation changes observations"):
        trainer_for(folded)
    with corral.make(cleanrl, 4, backend="inline") as envs, pytest.raises(corral.InputError, match=r"corral\.make"):
        trainer_for(envs)
    with contextlib.closing(subprocess_batch("AsyncVectorEnv", folded)) as envs:
        with pytest.raises(corral.CorralError, match="TransformObservation changes observations"):
            trainer_for(envs, n_envs=2)
        assert envs.reset()[0].max() <= 5
