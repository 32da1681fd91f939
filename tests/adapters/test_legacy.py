"""gym and gym3, which are installed in the second environment only."""

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.core.errors import InputError
from corral.envs.adapters.gym_three import convert_type
from corral.envs.adapters.legacy_gym import convert_space
from corral.envs.checker.check import check

pytestmark = pytest.mark.legacy
gym, gym3 = pytest.importorskip("gym"), pytest.importorskip("gym3")


class OldCounter(gym.Env):
    """The API before gym 0.22. Action 1 ends the episode; otherwise the time limit does."""

    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 12}
    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.limit, self.count, self.seeds = 3, 0, []

    def seed(self, seed=None):
        self.seeds.append(seed)

    def reset(self):
        self.count = 0
        return np.zeros(1, np.float32)

    def step(self, action):
        self.count += 1
        info = {"TimeLimit.truncated": not action} if self.count >= self.limit else {}
        return np.float32([self.count]), 1.0, bool(action or info), info

    def render(self, mode="human"):
        assert mode == "rgb_array"
        return np.full((8, 8, 3), self.count, np.uint8)


def test_four_values_become_terminations_and_truncations():
    with corral.make(OldCounter, 3, backend="inline") as envs:
        envs.reset(seed=[3, 5, 7])
        assert envs.step([0, 0, 1])[2].tolist() == [False, False, True]
        envs.step([0, 0, 0])
        observations, _, terminated, truncated, info = envs.step([0, 1, 0])
        assert (terminated.tolist(), truncated.tolist()) == ([False, True, False], [True, False, False])
        assert (observations[0], info["final_obs"][0]) == (0, 3)
        assert envs.get_attr("seeds") == ([3], [5], [7])
        assert (envs.render(2)[0].max(), envs.render_fps) == (2, 12)


def test_an_attribute_is_set_beneath_gyms_wrappers():
    with corral.make(lambda: gym.Wrapper(OldCounter())) as envs:
        envs.reset()
        envs.set_attr("limit", 1)
        assert envs.step([0])[3][0]


def test_an_observation_that_looks_like_an_observation_and_an_info():
    class Pair(OldCounter):
        observation_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Dict(x=gym.spaces.Discrete(3))])

        def reset(self):
            return 1, {"x": 2}

    with corral.make(Pair) as envs:
        first, second = envs.reset()[0]
        assert (first[0], second["x"][0]) == (1, 2)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_gyms_own_five_value_env_steps_as_it_does_alone(backend):
    plain = gym.make("CartPole-v1", max_episode_steps=5)
    with corral.make("gym:CartPole-v1", backend=backend, env_kwargs={"max_episode_steps": 5}) as envs:
        assert np.array_equal(envs.reset(seed=4)[0][0], plain.reset(seed=4)[0])
        for _ in range(5):
            ours, theirs = envs.step([1]), plain.step(1)
        assert np.array_equal(ours[4]["final_obs"][0], theirs[0])
        assert (ours[2][0], ours[3][0]) == (False, True)


def test_every_fixed_space_converts():
    def nested(kinds):
        leaves = [kinds.Discrete(3, start=-1), kinds.MultiDiscrete([2, 5]), kinds.MultiBinary([2, 2])]
        return kinds.Dict(a=kinds.Box(-1, np.float32([1, 2])), b=kinds.Tuple(leaves))

    assert convert_space(nested(gym.spaces)) == nested(spaces)


def test_what_cannot_be_taken_is_named():
    with pytest.raises(InputError, match="Text"):
        convert_space(gym.spaces.Text(4))
    with pytest.raises(InputError, match="vector"):
        corral.make(gym.vector.SyncVectorEnv([OldCounter]))
    with pytest.raises(InputError, match="CartPole"):
        corral.make("gym:CartPol-v1")


def counters(num):
    return gym3.vectorize_gym(num, OldCounter, use_subproc=False)


def test_gym3_pays_the_last_reward_to_the_episode_that_ended():
    with corral.make(counters, 2) as envs:
        envs.reset()
        steps = [envs.step([0, 0]) for _ in range(6)]
        assert [step[0][0, 0] for step in steps] == [1, 2, 0] * 2
        assert [step[2][0] for step in steps] == [False, False, True] * 2
        assert not envs.buffers.has_final.any()
        assert [(episode.total_reward, episode.length) for episode in envs.pop_episodes()] == [(3, 3)] * 4


def test_gym3_never_logs_an_episode_that_a_reset_found_half_played():
    with corral.make(counters(2)) as envs:
        envs.reset()
        envs.step([0, 1])
        envs.pop_episodes()
        envs.reset(seed=[1, 2])
        for _ in range(5):
            envs.step([0, 0])
        assert [(episode.env, episode.length) for episode in envs.pop_episodes()] == [(1, 3), (0, 3)]


def test_gym3_is_built_again_where_its_factory_takes_a_seed():
    def seeded(num, seed=None):
        return gym3.vectorize_gym(num, OldCounter, use_subproc=False, seed=seed)

    with corral.make(seeded) as envs:
        envs.reset()
        envs.step([0])
        assert envs.reset(seed=7)[0] == 0
        assert envs.foreign.envs[0].gym_env.seeds == [7]


def test_gym3_gets_actions_of_its_own_types(monkeypatch):
    types = gym3.types
    kind = types.DictType(
        key=types.TensorType(types.Discrete(3, "int32"), ()),
        pad=types.TensorType(types.Discrete(2, "uint8"), (2,)),
    )
    monkeypatch.setattr(np, "bool", bool, raising=False)  # gym3's test env is older than NumPy 1.24
    env = gym3.testing.AssertSpacesWrapper(gym3.testing.IdentityEnv(kind, episode_len=4))
    with corral.make(env) as envs:
        observations, _ = envs.reset()
        for _ in range(4):
            observations, rewards, *_ = envs.step(observations)
            assert rewards[0] == 1
    image = types.TensorType(types.Discrete(256, "uint8"), (64, 64, 3))
    assert convert_type(image, is_action=False) == spaces.Box(0, 255, (64, 64, 3), np.uint8)


@pytest.mark.parametrize("env", [OldCounter, counters])
def test_they_pass_the_check(env):
    found = check(env, step_timeout=None, seconds=0.3).findings
    assert not any(finding.is_fault for finding in found)
    assert ("seed" in [finding.name for finding in found]) == (env is counters)


@pytest.mark.parametrize("env", [OldCounter, counters])
def test_they_train_and_evaluate(env):
    with corral.Trainer(env, n_envs=2, n_steps=16, batch_size=16, verbose=False) as trainer:
        trainer.learn(32)
        result = trainer.evaluate(episodes=4)
    assert result.returns == result.lengths
