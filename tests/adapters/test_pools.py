import sys

import numpy as np
import pytest

import corral
from corral.core.errors import InputError, MissingExtraError
from corral.runs.opening import evaluation_options
from tests.adapters.playing import play, play_one_game

envpool = pytest.importorskip("envpool")


def test_episodes_have_no_filler_steps_and_keep_their_last_observation():
    plain = envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=[7])
    with corral.make("envpool:CartPole-v1", 3) as envs:
        assert np.array_equal(envs.reset(seed=[5, 6, 7])[0][2], plain.reset()[0][0])
        for _ in range(60):
            observations, rewards, terminated, _, info = envs.step([0, 1, 1])
            expected, _, ended, _, _ = plain.step(np.array([1]))
            assert "valid" not in info
            assert rewards.tolist() == [1, 1, 1]
            assert terminated[2] == ended[0]
            if ended[0]:
                assert np.array_equal(info["final_obs"][2], expected[0])
                expected, _ = plain.reset()
            assert np.array_equal(observations[2], expected[0])
        assert len(envs.pop_episodes()) > 12


def test_a_time_limit_truncates():
    with corral.make("envpool:Pendulum-v1", 2, env_kwargs={"max_episode_steps": 3}) as envs:
        envs.reset()
        steps = [envs.step(np.zeros((2, 1))) for _ in range(6)]
        assert [step[3][0] for step in steps] == [False, False, True] * 2
        assert not any(step[2].any() for step in steps)


def test_dict_observations_survive_resets():
    with corral.make("envpool:MiniGrid-Empty-5x5-v0", 2, env_kwargs={"max_episode_steps": 2}) as envs:
        envs.reset()
        for _ in range(4):
            assert envs.step([0, 0])[0]["image"].any()
        assert len(envs.pop_episodes()) == 4


def test_seeds_fix_the_levels_with_any_thread_count_and_after_any_history():
    runs = []
    for threads in (1, 2):
        with corral.make("envpool:StarpilotEasy-v0", 3, env_kwargs={"num_threads": threads}) as envs:
            for _ in range(2):
                envs.reset(seed=[4, 5, 6])
                runs.append(play(envs, 150)[0])
            assert envs.pop_episodes()
    assert all(np.array_equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize(
    ("name", "settings", "training"),
    [
        ("CoinrunEasy-v0", {}, range(200)),
        ("CoinrunHard-v0", {}, range(500)),
        ("CoinrunEasy-v0", {"start_level": 50, "num_levels": 3}, range(50, 53)),
    ],
)
def test_evaluation_plays_only_unseen_levels(name, settings, training):
    def levels(evaluation, **more):
        with corral.make(f"envpool:{name}", 4, seed=0, env_kwargs=settings | more, evaluation=evaluation) as envs:
            return {int(level) for _ in range(10) for level in envs.reset()[1]["level_seed"]}

    assert levels(False) <= set(training)
    assert max(levels(False)) > training[len(training) // 2]
    assert min(levels(True)) >= training.stop
    assert levels(True, unseen_levels=False) <= set(training)


def test_an_eval_env_plays_only_levels_after_the_training_range():
    name = "envpool:CoinrunEasy-v0"
    options = evaluation_options({"env": name, "env_kwargs": {"num_levels": 10**9}}, name, {})
    with corral.make(**options, n_envs=4, seed=0) as envs:
        assert min(int(level) for _ in range(5) for level in envs.reset()[1]["level_seed"]) >= 10**9


def test_a_pool_renders_after_it_is_seeded_again():
    with corral.make("envpool:CoinrunEasy-v0", 2, render_mode="rgb_array") as envs:
        observations, _ = envs.reset(seed=1)
        assert np.array_equal(envs.render(1)[0], observations[1].transpose(1, 2, 0))


def test_a_live_pool_with_lives_logs_whole_raw_games_and_resets_to_a_new_one():
    pool = envpool.make_gymnasium("SpaceInvaders-v5", episodic_life=True, reward_clip=True)
    with corral.make(pool) as envs:
        envs.reset()
        rewards, lives, game = play_one_game(envs, lambda: 1)
        assert (lives, game.length) == (3, len(rewards))
        assert game.total_reward >= 5 * rewards.sum() > 0
        while not envs.step([0])[2][0]:
            pass
        assert envs.reset()[1]["lives"] == 3
    assert pool.reset()[0].shape == (1, 4, 84, 84)


def test_a_live_pool_that_cannot_step_as_one_is_refused():
    with pytest.raises(InputError, match="batch_size"):
        corral.make(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    with pytest.raises(InputError, match="make_gymnasium"):
        corral.make(envpool.make_dm("CartPole-v1"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("CoinRunEasy-v0", {}, "Did you mean 'CoinrunEasy-v0'"),
        ("CoinrunEasy-v0", {"num_level": 2}, "Did you mean 'num_levels'"),
        ("CoinrunEasy-v0", {"num_levels": -2}, "whole numbers"),
        ("CartPole-v1", {"max_episode_steps": "long"}, "max_episode_steps"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(InputError, match=message):
        corral.make(f"envpool:{name}", env_kwargs=settings)


def test_a_missing_qt_or_extra_says_what_to_install(monkeypatch):
    from envpool import procgen

    # The state in which EnvPool leaves its module when the library does not load.
    monkeypatch.delattr(procgen, "ProcgenEnvSpec")
    monkeypatch.setattr(procgen, "_PROCGEN_IMPORT_ERROR", ImportError("libQt5Gui.so.5"))
    with pytest.raises(MissingExtraError, match="apt install libqt5gui5"):
        corral.make("envpool:CoinrunEasy-v0")
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(MissingExtraError, match=r"\[envpool\]"):
        corral.make("envpool:CoinrunEasy-v0")


@pytest.mark.parametrize("evaluation", [False, True])
def test_vizdoom_has_a_choice_of_buttons_and_logs_its_episodes(evaluation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom writes its settings there
    kwargs = {"max_episode_steps": 5, "episodic_life": True}
    with corral.make("envpool:D1Basic-v1", env_kwargs=kwargs, evaluation=evaluation) as envs:
        envs.reset()
        play(envs, 10)
        assert [episode.length for episode in envs.pop_episodes()] == [5, 5]


def test_vizdoom_is_refused_where_it_cannot_create_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "_vizdoom").touch()
    with pytest.raises(corral.InputError, match="needs a folder _vizdoom"):
        corral.make("envpool:D1Basic-v1")


def test_floats_with_no_bounds_are_unbounded():
    with corral.make("envpool:LunarLander-v3") as envs:
        assert np.isneginf(envs.single_observation_space.low).all()


@pytest.mark.parametrize("name", ["Tetris-v0", "Cleaner-v0"])
def test_jumanjis_masks_fit_its_actions(name):
    with corral.Trainer(f"envpool:{name}", n_envs=2, seed=0, verbose=False) as trainer:
        # A forbidden action would end the episode at once.
        assert min(trainer.evaluate(episodes=2, deterministic=False).lengths) > 4
