"""Natively batched sources, under each reset rule."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import corral
from corral.core.errors import InputError
from tests.engine.test_envs import plain, step_in_place, walk
from tests.engine.toys import BatchedCounter
from tests.envs import Counter

pytestmark = pytest.mark.legacy


def stored_pairs(envs, steps):
    """What a learner would keep of env 0: (observation, next observation), or None for a hidden one."""
    buffers, pairs = envs.buffers, []
    envs.reset_in_place([1] * envs.num_envs)
    for _ in range(steps):
        before = buffers.observations[0].item(0)
        envs.step_in_place()
        after = buffers.final_observations if buffers.truncated[0] else buffers.observations
        if buffers.valid[0]:
            pairs.append((before, after[0].item(0) if buffers.has_final[0] else None))
    return pairs


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_pair_crosses_an_episode_boundary(mode):
    with corral.make(SyncVectorEnv([Counter] * 2, autoreset_mode=mode)) as envs:
        assert stored_pairs(envs, 6) == [(0, 1), (1, 2), (2, 3)] * 2


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_filler_steps_are_not_valid_and_count_for_nothing(backend):
    with corral.make(BatchedCounter, 2, env_kwargs={"rule": "NextStep"}, backend=backend) as envs:
        assert stored_pairs(envs, 8) == [(0, 1), (1, 2), (2, 3)] * 2
        assert envs.pop_episodes() == [(0, 3.0, 3, {"laps": 2.0}, {}), (1, 3.0, 3, {}, {})] * 2
        assert envs.get_attr("track_length") == (12.5, 12.5)


def test_no_declared_rule_and_no_final_observation():
    with corral.make(BatchedCounter, 2) as envs:
        assert "same-step assumed" in envs.plan[1]
        assert stored_pairs(envs, 6) == [(0, 1), (1, 2), (2, None)] * 2
        assert envs.track_length == 12.5
        info = [envs.step(np.zeros((2, 1))) for _ in range(3)][-1][4]
        assert info["final_obs"][0] == 2  # the last that was seen
        with pytest.raises(InputError, match="all of its envs at once"):
            envs.reset_in_place(mask=np.array([True, False]))


def test_the_users_word_on_the_rule_counts():
    source = BatchedCounter(2, "NextStep")
    source.metadata = {}
    with corral.make(source, source_autoreset="next_step") as envs:
        assert stored_pairs(envs, 8) == [(0, 1), (1, 2), (2, 3)] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_batch_of_single_envs_equals_the_single_envs(mode):
    source = SyncVectorEnv([walk] * 3, autoreset_mode=mode)
    with corral.make(source, seed=0) as batched, corral.make(walk, 3, seed=0, backend="inline") as singles:
        assert plain(batched.reset()) == plain(singles.reset())
        for _ in range(30):
            actions = singles.action_space.sample()
            assert plain(batched.step(actions)) == plain(singles.step(actions))
        assert step_in_place(batched, 30) == step_in_place(singles, 30)


@pytest.mark.parametrize("mode", [*AutoresetMode, None])
def test_next_step_resets_from_any_source(mode):
    source = SyncVectorEnv([Counter] * 2, autoreset_mode=mode) if mode else BatchedCounter(2, "NextStep")
    with corral.make(source, autoreset="next_step") as envs:
        envs.reset()
        steps = [envs.step(envs.action_space.sample()) for _ in range(8)]
        assert [(step[0][0, 0], step[1][0]) for step in steps] == [(1, 1), (2, 1), (3, 1), (0, 0)] * 2
        assert [episode[1:3] for episode in envs.pop_episodes()] == [(3, 3)] * 4


def test_gymnasiums_native_cartpole_which_ignores_reset_masks():
    reference = gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")
    with corral.make("CartPole-v1", 4, vector_entry_point=True, autoreset="next_step") as envs:
        assert plain(envs.reset(seed=3)[0]) == plain(reference.reset(seed=3)[0])
        for _ in range(40):
            assert plain(envs.step(np.ones(4, int))[:4]) == plain(reference.step(np.ones(4, int))[:4])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_attributes_reach_chosen_envs_inside_gymnasiums_vector_envs(kind):
    source = kind([Counter] * 2)
    with corral.make(source) as envs:
        envs.set_attr("limit", 5, indices=1)
        with pytest.raises(AttributeError):
            envs.get_attr("nothing")
        assert envs.get_attr("limit") == (3, 5)
    source.close()


def test_a_source_that_fills_the_buffers_and_reports_whole_games():
    class InPlace(BatchedCounter):
        def __init__(self, num_envs):
            super().__init__(num_envs, "SameStep")

        def step_into(self, buffers):
            buffers.rewards[:], buffers.terminated[:] = 2, [False, True]
            return {"lap": np.array([1.0, 7.0]), "crash": np.array([1.0, np.nan])}

    class Lives(Counter):
        metadata = {"reports_episodes": True, "plan": ["two lives"]}

        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"episode": {"r": 60, "l": 6}} if len(self.resets) % 2 == 0 else {}

    with corral.make(InPlace, 2) as envs, corral.make(Lives) as game:
        envs.reset()
        game.reset()
        assert step_in_place(envs, 1)[1] == [(1, 2.0, 1, {"lap": 7.0}, {})]
        assert step_in_place(game, 9)[1] == [(0, 60.0, 6, {}, {})]
        assert "two lives" in game.plan
