import numpy as np
import pytest

import corral
from tests.envs import Counter

pytestmark = pytest.mark.legacy
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
env_util = pytest.importorskip("stable_baselines3.common.env_util")


def test_endings_keep_their_kind_and_their_last_observation():
    source = vec_env.DummyVecEnv([Counter, lambda: Counter(terminate=True), lambda: Counter(9)])
    with corral.make(source) as envs:
        envs.reset(seed=[3, 5, 9], options={"level": 2})
        for _ in range(3):
            observations, _, terminated, truncated, info = envs.step([0, 0, 0])
        assert (terminated.tolist(), truncated.tolist()) == ([False, True, False], [True, False, False])
        assert observations.ravel().tolist() == [0, 0, 3]
        assert [info["final_obs"][0], info["final_obs"][1]] == [3, 3]
        assert [resets[0] for resets in envs.get_attr("resets")] == [(seed, {"level": 2}) for seed in (3, 5, 9)]


def test_scores_are_the_monitors_under_reward_scaling():
    with corral.make(vec_env.VecNormalize(env_util.make_vec_env(Counter, 2))) as envs:
        envs.reset()
        assert sum(envs.step([0, 0])[1][0] for _ in range(3)) != 3
        assert [episode.total_reward for episode in envs.pop_episodes()] == [3, 3]


def test_single_envs_can_be_reached_and_drawn():
    with corral.make(env_util.make_vec_env(Counter, 2, env_kwargs={"render_mode": "rgb_array"})) as envs:
        envs.reset()
        envs.set_attr("limit", 1, indices=1)
        assert envs.step([0, 0])[3].tolist() == [False, True]
        assert envs.call("get_wrapper_attr", "limit") == (3, 1)
        assert np.all(envs.render(0)[0] == 1)


def test_a_reset_starts_a_new_game_under_sb3s_atari_wrappers():
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    with corral.make(env_util.make_atari_env("BreakoutNoFrameskip-v4")) as envs:
        envs.reset(seed=0)
        while not envs.step([1])[2][0]:
            pass
        envs.reset(seed=0)
        assert envs.get_attr("ale")[0].lives() == 5
        assert envs.pop_episodes() == []
