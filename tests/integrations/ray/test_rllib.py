import os
import sys

import gymnasium
import numpy as np
import pytest

import corral
from corral.core.errors import InputError
from corral.integrations.ray import rllib
from corral.integrations.ray.rllib import _Creator
from corral.integrations.ray.shipping import Parcel
from tests.engine.toys import BatchedCounter

pytestmark = pytest.mark.legacy

COUNTERS = '''
import gymnasium, numpy as np
from pathlib import Path

class Counters(gymnasium.vector.VectorEnv):
    """Batched, with same-step resets. It shows its step count and a number that is drawn for each episode."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "masked_reset": True}
    single_observation_space = gymnasium.spaces.Box(0, 9, (2,), np.float32)
    single_action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, num_envs, prize=0.0):
        self.num_envs, self.prize = num_envs, prize
        self.length = int((Path(__file__).parent / "length.txt").read_text())
        self.state = np.zeros((num_envs, 2), np.float32)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generators = [np.random.default_rng(one) for one in seed]
        for env in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))):
            self.state[env] = 0, self.generators[env].random()
        return self.state.copy(), {}

    def step(self, actions):
        self.state[:, 0] += 1
        ended, final = self.state[:, 0] == self.length, self.state.copy()
        self.reset(options={"reset_mask": ended})
        return self.state.copy(), self.prize * actions, ended, ended & False, {"final_obs": final, "build": "for all"}
'''

SCREEN = """
import gymnasium, numpy as np

class Screen(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.shade = 0
        return np.zeros((64, 64, 3), np.uint8), {}

    def step(self, action):
        self.shade += 51
        return np.full((64, 64, 3), self.shade, np.uint8), 1.0, False, self.shade > 100, {}
"""


@pytest.fixture
def ppo(cluster):
    pytest.importorskip("ormsgpack", reason="ray[rllib] is installed only in the second environment")
    from ray.rllib.algorithms.ppo import PPOConfig

    return PPOConfig().debugging(seed=0).training(train_batch_size_per_learner=96, minibatch_size=48, num_epochs=2)


@pytest.fixture
def counters(tmp_path):
    (tmp_path / "counters.py").write_text(COUNTERS)
    (tmp_path / "length.txt").write_text("3")
    return f"{tmp_path}/counters.py:Counters"


def check_counting(episodes):
    whole = [episode for episode in episodes if episode.is_done and episode.t_started == 0]
    assert whole
    for episode in whole:
        seen = np.array(episode.get_observations())
        assert episode.is_terminated
        assert seen[:, 0].tolist() == [0, 1, 2, 3]
        assert len(set(seen[:, 1])) == 1
        assert list(episode.get_rewards()) == [2.0 * action for action in episode.get_actions()]
    return {float(episode.get_observations(0)[1]) for episode in whole}


def test_ppo_samples_a_batched_simulator_from_remote_runners_and_trains(ppo, counters, tmp_path):
    name = corral.to_rllib(counters)
    batched = {"num_envs_per_env_runner": 4, "gym_env_vectorize_mode": "vector_entry_point"}
    ppo.environment(name, env_config={"prize": 2.0}).env_runners(num_env_runners=2, **batched)
    (tmp_path / "length.txt").write_text("5")  # the runners must use the copy that was sent
    algorithm = ppo.build_algo()
    try:
        runners = algorithm.env_runner_group
        samples = runners.foreach_env_runner(lambda runner: runner.sample(num_timesteps=24), local_env_runner=False)
        first, second = map(check_counting, samples)
        assert not first & second

        before = {key: value.copy() for key, value in algorithm.get_module().get_state().items()}
        result = algorithm.train()
        assert result["env_runners"]["episode_len_mean"] == 3
        assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
        assert any((value != before[key]).any() for key, value in algorithm.get_module().get_state().items())
    finally:
        algorithm.stop()


def test_rllibs_default_vectorisation_works_too(ppo, counters):
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    name = corral.to_rllib(counters, "counters", env_kwargs={"prize": 2.0})
    runner = SingleAgentEnvRunner(config=ppo.environment(name).env_runners(num_envs_per_env_runner=2))
    assert name == "counters"
    assert len(check_counting(runner.sample(num_timesteps=24))) == 8
    runner.stop()


def test_a_game_process_with_pictures_feeds_rllibs_own_network(ppo, tmp_path):
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    (tmp_path / "screen.py").write_text(SCREEN)
    flags = ["-m", "corral", "serve", f"{tmp_path}/screen.py:Screen", "--port", "{port}"]
    ppo.environment(corral.to_rllib(f"exec:{sys.executable}", env_kwargs={"flags": flags}))
    runner = SingleAgentEnvRunner(config=ppo.env_runners(gym_env_vectorize_mode="vector_entry_point"))
    try:
        episodes = runner.sample(num_episodes=2)
    finally:
        runner.stop()
    for episode in episodes:
        np.testing.assert_allclose(np.array(episode.get_observations())[:, 0, 0, 0], [0, 0.2, 0.4])
    assert [episode.is_truncated for episode in episodes] == [True, True]


class Context(dict):
    """As RLlib's `EnvContext`."""

    def __init__(self, worker_index):
        self.worker_index = worker_index


def test_envs_that_are_built_one_by_one_share_no_seed_between_runners(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    create, starts = _Creator(Parcel.pack({"env": "CartPole-v1", "backend": "inline"}, []), True), set()
    for runner in (1, 2):
        envs = gymnasium.vector.SyncVectorEnv([lambda runner=runner: create(Context(runner))] * 3)
        starts |= set(envs.reset(seed=7 + runner)[0][:, 0].tolist())
        envs.close()
    assert len(starts) == 6


def test_mistakes_show_at_registration():
    with pytest.raises(InputError, match=r"no option 'wrapper'\. Did you mean 'wrappers'"):
        corral.to_rllib("CartPole-v1", wrapper=[])
    with pytest.raises(InputError, match="live env"):
        corral.to_rllib(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("context", [{}, {"num_envs": 2}])
def test_a_batch_that_cannot_pause_loses_no_first_step(context):
    creator = _Creator(Parcel.pack({"env": BatchedCounter}, False), False)
    rllib._options[creator.key] = {"env": BatchedCounter, "backend": "inline"}
    env, paid = creator(context), []
    env.reset(seed=0)
    for _ in range(8):
        _, reward, _, truncated, _ = env.step(env.action_space.sample())
        paid.append(np.ravel(reward)[0])
        if not context and truncated:
            assert env.reset()[0] == 0
            paid.append(0)
    env.close()
    assert paid[:8] == [1, 1, 1, 0] * 2
