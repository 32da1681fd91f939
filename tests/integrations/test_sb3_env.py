import sys

import av
import numpy as np
import pytest
import torch

import corral
from corral.core.errors import InputError, MissingExtraError
from tests.engine.toys import BatchedCounter
from tests.envs import Counter, RandomWalk

pytestmark = pytest.mark.legacy
sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
evaluate_policy = pytest.importorskip("stable_baselines3.common.evaluation").evaluate_policy


@pytest.fixture
def open_sb3():
    opened = []

    def open_(env, n_envs=2, **options):
        opened.append(corral.to_sb3(corral.make(env, n_envs, **{"backend": "inline", **options})))
        return opened[-1]

    yield open_
    for envs in opened:
        envs.close()


@pytest.mark.parametrize("options", [{}, {"autoreset": "next_step"}, {"backend": "process", "workers": 1}])
def test_it_steps_as_sb3s_own_vec_env_does(open_sb3, options):
    ours, theirs = open_sb3(RandomWalk, **options), vec_env.DummyVecEnv([RandomWalk] * 2)
    assert ours.seed(5) == theirs.seed(5)
    assert np.array_equal(ours.reset(), theirs.reset())
    endings = 0
    for actions in np.random.default_rng(0).integers(2, size=(60, 2)):
        *arrays, infos = ours.step(actions)
        *expected, expected_infos = theirs.step(actions)
        for array, other in zip(arrays, expected, strict=True):
            assert np.array_equal(array, other)
            assert array.dtype == other.dtype
        endings += sum(bool(info.pop("episode", None)) for info in infos)
        np.testing.assert_equal(infos, expected_infos)
        assert ours.reset_infos == theirs.reset_infos
    assert endings > 2
    assert ours.has_attr("get_state")
    assert not ours.has_attr("nothing")


def test_seeds_and_options_apply_once_and_attributes_reach_chosen_envs(open_sb3):
    envs = open_sb3(Counter)
    envs.seed(3)
    envs.set_options([{"level": 1}, {}])
    envs.reset()
    envs.set_options({"level": 2})
    envs.reset()
    envs.reset()
    later = [(None, {"level": 2}), (None, None)]
    assert envs.get_attr("resets") == [[(3, {"level": 1}), *later], [(4, None), *later]]
    envs.set_attr("limit", [7, 8], indices=1)
    assert envs.env_method("get_wrapper_attr", "limit") == [3, [7, 8]]
    assert envs.env_is_wrapped(sb3.common.atari_wrappers.ClipRewardEnv) == [False, False]


@pytest.mark.parametrize("terminate", [False, True])
def test_ppo_bootstraps_time_limits_only(open_sb3, terminate):
    envs = open_sb3(Counter, env_kwargs={"terminate": terminate})
    model = sb3.PPO("MlpPolicy", envs, n_steps=3, batch_size=6, n_epochs=1, learning_rate=0.0, gamma=0.9, seed=0)
    model.learn(6)
    final_value = model.policy.predict_values(torch.tensor([[3.0]])).item()
    assert abs(final_value) > 1e-3
    assert model.rollout_buffer.rewards[2] == pytest.approx(1 + (0 if terminate else 0.9 * final_value))
    assert [episode["r"] for episode in model.ep_info_buffer] == [3, 3]


def test_td3_stores_final_observations_and_time_limits(open_sb3):
    envs = open_sb3("Pendulum-v1", env_kwargs={"max_episode_steps": 4})
    model = sb3.TD3("MlpPolicy", envs, buffer_size=64, learning_starts=8, batch_size=8, policy_kwargs={"net_arch": [8]})
    replay = model.learn(16).replay_buffer
    assert replay.timeouts[:8, 0].tolist() == [0, 0, 0, 1] * 2
    assert np.array_equal(replay.next_observations[2], replay.observations[3])
    assert not np.array_equal(replay.next_observations[3], replay.observations[4])


@pytest.mark.filterwarnings("ignore:.*already wrapped with a `Monitor`")
def test_vec_monitor_and_vec_normalize_stack_on_it(open_sb3, tmp_path):
    envs = vec_env.VecNormalize(vec_env.VecMonitor(open_sb3(Counter), str(tmp_path / "run")))
    envs.reset()
    infos = [envs.step(np.zeros(2, int))[3] for _ in range(3)][-1]
    assert infos[0]["terminal_observation"] == pytest.approx(envs.normalize_obs(np.float32([3])))
    envs.close()
    rows = (tmp_path / "run.monitor.csv").read_text().splitlines()[2:]
    assert [row.split(",")[:2] for row in rows] == [["3.0", "3"]] * 2


def test_vec_video_recorder_films_it(open_sb3, tmp_path):
    pytest.importorskip("moviepy.video.io.ImageSequenceClip")
    envs = open_sb3(Counter, 4, render_mode="rgb_array")
    recorder = vec_env.VecVideoRecorder(envs, str(tmp_path), lambda step: step == 0, video_length=5)
    recorder.reset()
    for _ in range(6):
        recorder.step(np.zeros(4, int))
    with av.open(str(next(tmp_path.glob("*.mp4")))) as video:
        stream = video.streams.video[0]
        assert (stream.width, stream.height, stream.average_rate) == (32, 32, 20)


def test_evaluate_policy_scores_a_corral_policy_as_corral_does(open_sb3):
    with corral.Trainer("CartPole-v1", n_envs=2, n_steps=32, frame_stack=2, verbose=False) as trainer:
        policy = trainer.learn(64).policy
    envs = open_sb3("CartPole-v1", 4, seed=1, evaluation=True)
    returns, _ = evaluate_policy(policy, envs, 4, return_episode_rewards=True)
    assert sorted(returns) == sorted(corral.evaluate(policy, episodes=4, seed=1).returns)


def test_closing_it_closes_the_envs():
    envs = corral.make(Counter)
    corral.to_sb3(envs).close()
    assert envs.closed


def test_a_missing_extra_says_what_to_install(monkeypatch):
    to_sb3 = corral.to_sb3
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(MissingExtraError, match=r"\[sb3\]"):
        to_sb3("CartPole-v1")


def test_episodes_from_before_a_reset_are_not_logged(open_sb3):
    envs = open_sb3(Counter)
    envs.reset()
    for _ in range(3):
        envs.corral_envs.step([0, 0])
    envs.reset()
    assert not any("episode" in info for info in envs.step(np.zeros(2))[3])


class Undeclared(BatchedCounter):
    def __init__(self, num_envs):
        super().__init__(num_envs, "NextStep")
        self.metadata = {}


@pytest.mark.parametrize(
    ("env", "count", "options"),
    [
        (BatchedCounter, 2, {"env_kwargs": {"rule": "NextStep"}}),
        (BatchedCounter, 2, {"env_kwargs": {"rule": "NextStep"}, "backend": "process", "workers": 1}),
        (BatchedCounter(1, "NextStep"), 1, {}),
        (Undeclared, 2, {}),
        (BatchedCounter, 2, {}),
    ],
)
def test_sb3_never_sees_a_filler_step(open_sb3, env, count, options):
    envs = open_sb3(env, count, **options)
    envs.set_attr("track_length", 7)
    envs.reset()
    steps = [envs.step(np.zeros((count, 1), np.float32)) for _ in range(9)]
    assert [(seen[-1, 0], rewards[-1], dones[-1]) for seen, rewards, dones, _ in steps] == [
        (1, 1, False),
        (2, 1, False),
        (0, 1, True),
    ] * 3
    assert (steps[-1][3][-1]["episode"]["l"], steps[-1][3][-1]["TimeLimit.truncated"]) == (3, True)
    assert envs.get_attr("track_length") == [7] * count


@pytest.mark.parametrize("env", [BatchedCounter(2, "NextStep"), lambda: BatchedCounter(2, "NextStep")])
def test_filler_steps_that_cannot_be_avoided_are_an_error(open_sb3, env):
    with pytest.raises(InputError, match="spends a step on each reset"):
        open_sb3(env)
