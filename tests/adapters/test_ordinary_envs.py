"""Envs as people write them, which depart from Gymnasium's interface in small ways."""

import gc
import subprocess
import sys
import textwrap
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector

import corral
from corral.core.errors import InputError, SimulatorError
from corral.envs.normalizers import without_normalizers
from tests.conftest import REPOSITORY
from tests.engine.toys import BatchedCounter
from tests.envs import Counter, RandomWalk
from tests.tasks import trainer_for


class Bandit(Counter):
    def __init__(self, num=3):
        super().__init__()
        self.action_space = spaces.Discrete(num)


class Mixture(Bandit):
    def __init__(self, num_envs=3):
        super().__init__(num_envs)


@pytest.mark.parametrize(
    "env",
    [
        Bandit,
        Mixture,
        lambda num=3: Bandit(num),
        partial(Mixture, num_envs=3),
        lambda num=None: Bandit([3, 4][num or 0]),
    ],
)
def test_a_single_env_keeps_its_own_num(env):
    with corral.make(env, 5, backend="inline") as envs:
        assert [space.n for space in envs.get_attr("action_space")] == [3] * 5


def test_only_a_batch_gets_the_count():
    with corral.make(lambda num=1: SyncVectorEnv([Counter] * num), 5) as envs:
        assert envs.num_envs == 5
    with pytest.raises(InputError, match="needs 'num'"):
        corral.make(lambda num: Bandit(num), 5, backend="inline")


class NoOptions(RandomWalk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoSeed(RandomWalk):
    def reset(self, options=None):
        return super().reset()


class PlainReset(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()


class NoBaseClass:
    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)

    def seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def reset(self):
        return self.generator.random(1), {}

    def step(self, action):
        return self.generator.random(1), 0.0, False, True, {}


@pytest.mark.legacy
@pytest.mark.filterwarnings("ignore:.*reset")
@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        (NoOptions, []),
        (NoSeed, [gymnasium.wrappers.RecordEpisodeStatistics]),
        (RandomWalk, [PlainReset, gymnasium.wrappers.FlattenObservation]),
        (lambda: gymnasium.make(gymnasium.envs.registration.EnvSpec("Plain-v0", NoOptions, max_episode_steps=9)), []),
        (lambda num_envs: SyncVectorEnv([NoOptions] * num_envs), []),
        (NoBaseClass, []),
        (NoBaseClass, [gymnasium.wrappers.FlattenObservation]),
    ],
)
def test_reset_need_not_take_a_seed_or_options_and_is_seeded_all_the_same(env, wrappers):
    with corral.make(env, 2, wrappers=wrappers, backend="inline") as envs:
        first, again, other = (envs.reset(seed=seed)[0].tolist() for seed in (1, 1, 5))
        assert first == again != other
        for _ in range(30):
            envs.step([1, 1])
        assert envs.pop_episodes()


def test_options_that_reset_cannot_take_are_an_error():
    with corral.make(NoOptions) as envs, pytest.raises(SimulatorError, match="takes no options, but got level"):
        envs.reset(options={"level": 2})


def test_a_batch_with_a_plain_reset_trains():
    class Plain(BatchedCounter):
        def reset(self):
            return super().reset()

    with trainer_for(partial(Plain, rule="SameStep"), n_steps=16) as trainer:
        assert trainer.learn(64).evaluate(episodes=2).returns == [3, 3]


def test_workers_find_the_ids_that_a_script_registered():
    script = """
        import functools, threading, gymnasium as gym, corral
        from tests.envs import Counter
        class Mine(Counter): pass
        forms = [Counter, Mine, "__main__:Mine", "tests.envs:Counter", functools.partial(Counter), lambda: Mine()]
        forms.append("gymnasium.envs.classic_control:CartPoleEnv")
        for index, form in enumerate(forms):
            gym.register(f"Mine{index}-v0", form, max_episode_steps=2)
        gym.register("CartPole-v1", Mine, max_episode_steps=2)
        gym.register("Stuck-v0", Counter, kwargs={"lock": threading.Lock()})
        def build():
            others = [gym.make(f"Mine{index}-v0") for index in range(7)]
            assert all(env.spec.max_episode_steps == 2 for env in others)
            return gym.make("CartPole-v1")
        with corral.make(build, backend="process") as envs:
            print(envs.get_attr("limit"))
    """
    ran = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert ran.stdout == "(3,)\n", ran.stderr


class Talker(Counter):
    def __init__(self):
        super().__init__()
        told = spaces.Tuple([spaces.Text(9), self.observation_space])
        self.observation_space = spaces.Dict(told=told, seen=spaces.Sequence(spaces.Discrete(2)))

    def reset(self, *, seed=None, options=None):
        return {"told": ("start", super().reset(seed=seed)[0]), "seen": ()}, {}

    def step(self, action):
        count, *outcome = super().step(action)
        return {"told": ("more", count), "seen": (1,) * self.count}, *outcome


@pytest.mark.parametrize("env", [Talker, lambda num_envs: SyncVectorEnv([Talker] * num_envs)])
def test_parts_of_no_fixed_size_are_left_out(env):
    with trainer_for(env, n_steps=16) as trainer:
        assert all(part in "".join(trainer.envs.plan) for part in ("left out", "seen (Sequence)", "told.0 (Text)"))
        assert trainer.learn(64).evaluate(episodes=2).returns == [3, 3]
        assert trainer.policy.predict(Talker().reset()[0])[0] in (0, 1)


def test_an_observation_of_text_alone_is_refused():
    env = Counter()
    env.observation_space = spaces.Dict(mission=spaces.Text(9))
    with pytest.raises(InputError, match="Text space at 'mission' has no fixed size"):
        corral.make(env)


@pytest.mark.parametrize("name", ["minigrid:MiniGrid-Empty-5x5-v0", "minatar:MinAtar/Breakout-v1"])
def test_small_benchmarks_train_by_name_and_act_on_raw_observations(name):
    package, env_id = name.split(":")
    pytest.importorskip(package)
    with trainer_for(name, n_steps=16, kernels=False) as trainer:
        raw = gymnasium.make(env_id)
        assert trainer.learn(64).policy.predict(raw.reset(seed=0)[0])[0] in raw.action_space


@pytest.mark.parametrize(
    "wrapper", [gymnasium.wrappers.FlattenObservation, partial(gymnasium.wrappers.FrameStackObservation, stack_size=2)]
)
def test_a_wrapper_that_cannot_take_text_gets_the_other_parts(wrapper):
    pytest.importorskip("minigrid")
    with corral.make("minigrid:MiniGrid-Empty-5x5-v0", wrappers=[wrapper], backend="inline") as envs:
        envs.reset()
        assert envs.step([0])[0] in envs.observation_space
        assert "mission" in str(envs.engine.description.plan)


@pytest.mark.legacy
@pytest.mark.parametrize("wrappers", [[], [vector.NormalizeReward, without_normalizers, vector.FlattenObservation]])
def test_wrappers_on_a_live_batch_do_not_close_it_when_they_are_collected(wrappers):
    live = vector.NormalizeObservation(SyncVectorEnv([Counter] * 2))
    corral.make(live, wrappers=[*wrappers, without_normalizers]).close()
    gc.collect()
    assert not live.closed


@pytest.mark.legacy
def test_a_wrapper_that_first_refuses_same_step_resets_leaves_the_batch_open():
    live = same_step_counters(2)
    with corral.make(live, wrappers=[vector.NormalizeObservation]):
        gc.collect()
        assert not live.closed


def same_step_counters(num_envs):
    return SyncVectorEnv([partial(Counter, 2 + index) for index in range(num_envs)], autoreset_mode="SameStep")


@pytest.mark.legacy
@pytest.mark.parametrize(
    "wrappers",
    [
        [partial(vector.TransformObservation, func=lambda batch: batch * 10)],
        [lambda env: vector.FlattenObservation(vector.TransformObservation(env, lambda batch: batch * 10))],
        [
            partial(
                vector.VectorizeTransformObservation,
                wrapper=gymnasium.wrappers.TransformObservation,
                func=lambda x: x * 5,
                observation_space=None,
            ),
            vector.RecordEpisodeStatistics,
            partial(vector.TransformObservation, func=lambda batch: batch * 2),
            vector.DictInfoToList,
        ],
    ],
)
def test_vector_wrappers_transform_final_observations_once(wrappers):
    with corral.make(same_step_counters, 2, wrappers=wrappers) as envs:
        envs.reset()
        envs.step([0, 0])
        observations, *_, info = envs.step([0, 0])
        assert (observations.tolist(), info["final_obs"][0]) == ([[0], [20]], 20)


@pytest.mark.parametrize("wrapper", ["FlattenObservation", "NormalizeObservation", "ClipAction", "NormalizeReward"])
def test_the_racer_takes_gymnasiums_vector_wrappers(wrapper):
    wrappers, kwargs = [f"gymnasium.wrappers.vector.{wrapper}"], {"max_steps": 5}
    with trainer_for("corral/Racer-v0", wrappers=wrappers, env_kwargs=kwargs, n_steps=16) as trainer:
        assert trainer.learn(64).evaluate(episodes=2).lengths == [5, 5]


def test_a_wrapper_for_batches_is_refused_on_a_single_env():
    with pytest.raises(InputError, match="wraps batched ones"):
        corral.make(Counter, wrappers=[vector.FlattenObservation])


def test_a_normaliser_that_is_taken_out_leaves_first_and_final_observations_raw():
    for env, wrappers in (
        (same_step_counters, [vector.NormalizeObservation]),
        (partial(Counter, 2), [gymnasium.wrappers.NormalizeObservation, PlainReset]),
    ):
        with corral.make(env, 1, wrappers=[*wrappers, without_normalizers]) as envs:
            for _ in range(2):
                assert envs.reset()[0] == 0
                envs.step([0])
                observations, *_, info = envs.step([0])
                assert (observations[0], info["final_obs"][0]) == (0, 2)
