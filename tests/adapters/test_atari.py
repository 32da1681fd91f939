import sys

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError, MissingExtraError
from corral.envs.adapters.atari import AreaResize
from tests.adapters.playing import play, play_one_game

pytest.importorskip("ale_py")


@pytest.mark.parametrize(
    ("name", "sticky"),
    [("ALE/Pong-v5", 0.25), ("ale_py:PongNoFrameskip-v4", 0), ("PongNoFrameskip-v0", 0.25)],
)
def test_each_id_keeps_its_sticky_actions_and_gives_single_grey_frames(name, sticky):
    with corral.make(name, render_mode="rgb_array") as envs:
        frames, _ = envs.reset()
        assert (frames.shape, frames.dtype) == ((1, 84, 84), np.uint8)
        assert envs.get_attr("ale")[0].getFloat("repeat_action_probability") == sticky
        assert envs.render()[0].shape == (210, 160, 3)
        assert "frame skip 4" in envs.plan[1]


@pytest.mark.parametrize("grayscale", [True, False])
def test_frames_and_rewards_equal_those_of_gymnasiums_preprocessing(grayscale):
    pytest.importorskip("cv2")
    plain = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make("PongNoFrameskip-v4"), noop_max=0, grayscale_obs=grayscale
    )
    settings = {"noop_max": 0, "fire_on_reset": False, "grayscale": grayscale}
    with corral.make("PongNoFrameskip-v4", env_kwargs=settings) as envs:
        envs.reset(seed=0), plain.reset(seed=0)
        for action in np.random.default_rng(0).integers(6, size=100):
            ours, theirs = envs.step([action]), plain.step(action)
            assert np.abs(ours[0][0].astype(int) - theirs[0]).max() <= 1
            assert ours[1][0] == theirs[1]


@given(st.integers(1, 24), st.integers(1, 24), st.integers(1, 12))
def test_a_resized_pixel_is_the_mean_of_its_area(height, width, size):
    screen = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
    fine = screen.repeat(size, 0).repeat(size, 1).reshape(size, height, size, width)
    assert np.abs(AreaResize((height, width), size)(screen) - fine.mean((1, 3))).max() <= 0.501


def test_training_sees_lives_and_clipped_rewards_but_logs_the_whole_raw_game():
    results = []
    for evaluation in (False, True):
        settings = {"terminal_on_life_loss": True, "clip_reward": True}
        with corral.make("ALE/SpaceInvaders-v5", env_kwargs=settings, evaluation=evaluation) as envs:
            envs.reset(seed=3)
            results.append(play_one_game(envs, lambda: 1))
    (clipped, lives, trained), (raw, games, evaluated) = results
    assert (lives, games) == (3, 1)
    assert clipped.max() == 1 < raw.max()
    assert trained == evaluated
    assert (evaluated.total_reward, evaluated.length) == (raw.sum(), len(raw))


def test_a_reset_after_a_lost_life_starts_a_new_game():
    with corral.make("BreakoutNoFrameskip-v4") as envs:
        for seed in (None, 0):
            envs.reset()
            while not (step := envs.step([0]))[2][0]:
                pass
            assert step[4]["lives"] == 4
            assert envs.pop_episodes() == []
            assert envs.reset(seed=seed)[1]["lives"] == 5


def test_evaluation_serves_each_ball_as_training_does():
    with corral.make("ALE/Breakout-v5", evaluation=True) as envs:
        envs.reset(seed=0)
        assert play_one_game(envs, lambda: 0)[1] == 1


def test_the_frame_limit_truncates_and_is_logged():
    settings = {"max_num_frames_per_episode": 100, "noop_max": 0, "fire_on_reset": False, "frame_skip": 5}
    with corral.make("ALE/Pong-v5", env_kwargs=settings) as envs:
        envs.reset(seed=0)
        assert [envs.step([0])[3][0] for _ in range(20)] == [False] * 19 + [True]
        assert [game.length for game in envs.pop_episodes()] == [20]


def test_seeds_fix_the_games_in_any_process_and_after_any_history():
    with corral.make("ALE/Breakout-v5", 2, backend="inline") as envs:
        envs.reset(seed=[1, 2])
        first, _ = play(envs, 60)
        envs.reset(seed=[1, 2])
        assert np.array_equal(play(envs, 60)[0], first)
        envs.reset(seed=[3, 4])
        assert not np.array_equal(play(envs, 60)[0], first)
    with corral.make("ALE/Breakout-v5", 2, backend="process", workers=2) as envs:
        envs.reset(seed=[1, 2])
        assert np.array_equal(play(envs, 60)[0], first)


def test_size_colour_and_action_set_are_settings():
    settings = {"screen_size": 64, "grayscale": False, "full_action_space": True, "difficulty": 1}
    with corral.make("ALE/Pong-v5", env_kwargs=settings) as envs:
        assert envs.reset(seed=0)[0].shape == (1, 64, 64, 3)
        assert envs.single_action_space.n == 18
        assert envs.get_attr("ale")[0].cloneState().getDifficulty() == 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ALE/Pong-v5", {"frameskip": 2}, "Did you mean 'frame_skip'"),
        ("ALE/Pong-v5", {"frame_skip": 0}, "frame_skip=0"),
        ("ALE/Pong-v5", {"mode": 77}, "mode is one of"),
        ("ALE/Pongg-v5", {}, "Did you mean 'ALE/Pong-v5'"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(InputError, match=message):
        corral.make(name, env_kwargs=settings)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(MissingExtraError, match=r"\[atari\]"):
        corral.make("ALE/Pong-v5")


@pytest.mark.parametrize("name", ["ALE/Breakout-v5", "SpaceInvadersNoFrameskip-v4"])
def test_saved_games_go_on_in_other_emulators_as_they_would_have(name):
    with corral.make(name, seed=0) as envs, corral.make(name, seed=1) as others:
        envs.reset()
        for leg in range(6):
            play(envs, 11, leg)
            others.set_state(envs.get_state())
            np.testing.assert_equal(play(others, 30, leg), play(envs, 30, leg))
            assert others.get_state()["env0/own/counters"].tolist() == envs.get_state()["env0/own/counters"].tolist()


def test_a_resumed_run_goes_on_with_its_game(tmp_path):
    settings = {"n_envs": 1, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "kernels": False, "eval_every": 0}
    with corral.Trainer("ALE/Pong-v5", out=tmp_path, verbose=False, **settings) as trainer:
        frame = trainer.learn(8).envs.get_attr("ale")[0].getEpisodeFrameNumber()
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert trainer.learn(8).envs.get_attr("ale")[0].getEpisodeFrameNumber() == frame + 8 * 4
