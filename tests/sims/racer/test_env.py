"""The Gymnasium contract, seeds, state, settings and frames."""

import copy
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from PIL import Image

from corral.core.errors import InputError
from corral.envs.engine.buffers import StepBuffers
from corral.sims.racer import car_batch
from corral.sims.racer.env import RacerEnv, RacerVectorEnv
from tests.sims.racer.tracks.hard_maps import ring, write_map


def actions_for(steps, cars):
    return np.random.default_rng(0).uniform((-1, -0.2), (1, 1), (steps, cars, 2)).astype(np.float32)


def history(envs, actions):
    """Observations, rewards and endings, as (step, car, column)."""
    return np.array([np.column_stack(envs.step(action)[:4]) for action in actions])


def test_gymnasiums_checker():
    check_env(gymnasium.make("corral/Racer-v0", render_mode="rgb_array").unwrapped)


def test_the_vector_env_equals_gymnasiums_own_vectoriser():
    settings = {"map": [1, 2], "max_steps": 90, "lidar_noise": 0.02, "action_delay": 2}
    ours = gymnasium.make_vec("corral/Racer-v0", 5, **settings)
    theirs = SyncVectorEnv([lambda: RacerEnv(**settings)] * 5, autoreset_mode=AutoresetMode.SAME_STEP)
    np.testing.assert_array_equal(ours.reset(seed=4)[0], theirs.reset(seed=4)[0])
    endings, maps = np.zeros(2), set()
    for action in actions_for(300, 5):
        (*results, info), (*expected, expected_info) = ours.step(action), theirs.step(action)
        np.testing.assert_equal(results, expected)
        np.testing.assert_equal(info["state"], expected_info["state"])
        assert ours.observation_space.contains(results[0])
        for car in np.flatnonzero(results[2] | results[3]):
            np.testing.assert_equal(info["_final_obs"], expected_info["_final_obs"])
            np.testing.assert_equal(info["final_obs"][car], expected_info["final_obs"][car])
            final, expected_final = info["final_info"], expected_info["final_info"]
            np.testing.assert_equal(final["state"][car], expected_final["state"][car])
            for name, values in expected_final["episode_metrics"].items():
                np.testing.assert_equal(final["episode_metrics"][name][car], values[car])
        endings += results[2].sum(), results[3].sum()
        maps.update(info["map"])
    assert endings.all()
    assert maps == {0, 1}


def test_a_trajectory_does_not_depend_on_the_batch_or_the_threads(monkeypatch):
    monkeypatch.setattr(car_batch, "available_cores", lambda: 3)
    before = set(threading.enumerate())
    large, small, actions = RacerVectorEnv(150), RacerVectorEnv(3), actions_for(150, 150)
    large.reset(seed=10)
    small.reset(seed=[159, 10, 47])
    np.testing.assert_equal(history(large, actions)[:, [149, 0, 37]], history(small, actions[:, [149, 0, 37]]))
    assert len(set(threading.enumerate()) - before) == 2
    large.close()
    assert set(threading.enumerate()) <= before


def test_a_reset_forgets_full_lock():
    used, new = RacerVectorEnv(action_delay=3), RacerVectorEnv(action_delay=3)
    used.reset(seed=0)
    history(used, np.ones((40, 1, 2)))
    np.testing.assert_equal(used.reset(seed=1), new.reset(seed=1))
    np.testing.assert_equal(history(used, actions_for(100, 1)), history(new, actions_for(100, 1)))


def test_a_masked_reset_leaves_the_other_cars_alone():
    envs = RacerVectorEnv(3, lidar_noise=0.05)
    first, _ = envs.reset(seed=0)
    before = history(envs, actions_for(20, 3))[-1, :, :133]
    after, _ = envs.reset(seed=0, options={"reset_mask": np.array([False, True, False])})
    np.testing.assert_equal(after, np.array([before[0], first[1], before[2]]))


def test_a_saved_state_restores_bit_for_bit():
    settings = {"map": [1, 2], "lidar_noise": 0.02, "action_delay": 2, "max_steps": 70}
    envs, other, actions = RacerVectorEnv(4, **settings), RacerVectorEnv(4, **settings), actions_for(200, 4)
    envs.reset(seed=0)
    history(envs, actions[:33])
    state, clone = envs.get_state(), copy.deepcopy(envs)
    expected = history(envs, actions)
    other.set_state(state)
    np.testing.assert_equal(history(other, actions), expected)
    np.testing.assert_equal(history(clone, actions), expected)
    for name, value in ("x", np.nan), ("map", 2), ("station", 1e9):
        with pytest.raises(InputError, match=name):
            other.set_state({**state, name: np.full(4, value)})
    with pytest.raises(InputError, match="other maps"):
        RacerVectorEnv(4, 3, action_delay=2).set_state(state)


def test_step_into_equals_step_and_takes_nan_as_zero():
    envs, twin = RacerVectorEnv(2, max_episode_steps=3), RacerVectorEnv(2, max_steps=3)
    envs.reset(seed=0)
    twin.reset(seed=0)
    arrays = [[np.full((2, width), np.nan, np.float32)] for width in (2, 133, 133)]
    buffers = StepBuffers(*arrays, np.zeros(2), *np.zeros((4, 2), bool))
    for step in range(3):
        metrics = envs.step_into(buffers)
        np.testing.assert_equal(buffers.observations[0], twin.step(np.zeros((2, 2)))[0])
        assert (metrics is None) == (step < 2)
    assert (buffers.truncated & buffers.valid & buffers.has_final).all()
    np.testing.assert_equal([metrics["clean_lap"], metrics["lap_time"]], [[0, 0], [np.nan] * 2])
    with pytest.raises(InputError, match="NaN"):
        envs.step(buffers.actions[0])
    with pytest.raises(InputError, match="rewards buffer"):
        envs.step_into(StepBuffers(*arrays, np.zeros(1), *np.zeros((4, 2), bool)))


def test_actions_arrive_after_the_delay():
    env = RacerEnv(action_delay=2)
    env.reset(seed=0)
    assert [env.step([1, 0])[0][109] for _ in range(4)] == pytest.approx([0, 0, 3.2 / 60, 6.4 / 60])


def test_noise_and_randomization_have_the_stated_spread():
    clean, _ = RacerVectorEnv(90).reset(seed=0)
    envs = RacerVectorEnv(90, lidar_noise=0.03)
    errors = (envs.reset(seed=0)[0] - clean)[:, :108][clean[:, :108] < 9.8]
    assert (errors.mean(), errors.std()) == pytest.approx((0, 0.03), abs=1e-3)
    masses = envs.get_state()["mass"] / 3.906
    assert 0.8 <= masses.min() < 0.83 < 1.17 < masses.max() <= 1.2


def test_a_car_too_stiff_to_integrate_stays_finite():
    envs = RacerVectorEnv(4, yaw_inertia=1e-6, wheel_inertia=1e-6, mass=1e6, drag=1e6)
    envs.reset(seed=0)
    assert np.isfinite(history(envs, actions_for(100, 4))).all()


def test_changing_maps_truncates_the_episodes():
    envs = RacerVectorEnv(3, 1)
    envs.reset(seed=0)
    envs.load_map(2)
    *_, truncated, info = envs.step(np.zeros((3, 2)))
    assert truncated.all()
    assert envs.tracks == RacerEnv(2).tracks
    assert np.linalg.norm(envs.centerline - info["state"][:, None, :2], axis=2).min(axis=1).max() < 1e-6
    assert not envs.step(np.zeros((3, 2)))[3].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lidar_nosie": 0.1}, "Did you mean 'lidar_noise'"),
        ({"beams": 0}, "beams"),
        ({"field_of_view": 270}, "radians"),
        ({"mass": float("nan")}, "mass"),
        ({"min_range": 11}, "max_range"),
        ({"map": []}, "empty"),
        ({"map": 1.5}, "map must be"),
        ({"map": "absent.yaml"}, "absent.yaml"),
        ({"body_width": 30}, "no room"),
        ({"num_envs": 0}, "num_envs"),
        ({"render_mode": "human"}, "rgb_array"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        RacerVectorEnv(**arguments)


def test_frames_show_the_chosen_cars_and_change_nothing():
    envs = RacerVectorEnv(3, render_mode="rgb_array")
    envs.reset(seed=0)
    history(envs, actions_for(30, 3))
    state, frames = envs.get_state(), envs.render()
    assert [(frame.shape, frame.dtype) for frame in frames] == [((480, 864, 3), np.uint8)] * 3
    assert (frames[0] != frames[2]).any()
    np.testing.assert_equal(envs.render_envs([2]), [frames[2]])
    np.testing.assert_equal(envs.get_state(), state)


def test_an_edited_image_in_another_folder_is_read_again(tmp_path):
    (tmp_path / "images").mkdir()
    path = write_map(tmp_path, ring(), image="images/map.png")
    first = RacerEnv(path)
    assert RacerEnv(path).tracks[0] is first.tracks[0]
    Image.fromarray(ring(300, 95, 135)).save(tmp_path / "images/map.png")
    assert RacerEnv(path).track_length > 1.5 * first.track_length


@pytest.mark.parametrize("direction", ["clockwise", "anticlockwise"])
def test_direction_applies_to_a_track_that_is_already_loaded(direction):
    assert RacerEnv(RacerEnv(1).tracks[0], direction=direction).tracks[0].direction == direction


def test_a_misspelt_reset_option_is_named():
    env = RacerEnv()
    env.reset(options={"level": 2})
    with pytest.raises(InputError, match="Did you mean 'pose'"):
        env.reset(options={"poses": [[0, 0, 0]]})


def test_a_noisy_centerline_changes_what_the_car_sees_of_it_and_nothing_else():
    plain, noisy = (RacerVectorEnv(400, centerline_noise=blur).reset(seed=0)[0] for blur in (0, 0.2))
    assert np.array_equal(plain[:, :111], noisy[:, :111])
    heading, offset = (noisy - plain)[:, 111:113].std(axis=0)
    # Between independent knots a metre apart, a slope has twice their variance and a value two thirds of it.
    assert (heading, offset) == pytest.approx((0.2 * 2**0.5, 0.2 * (2 / 3) ** 0.5), rel=0.15)
    assert (noisy != plain)[:, 113:].mean() > 0.99


def test_cars_start_turned_by_up_to_the_start_angle():
    turned = RacerVectorEnv(400, start_angle=0.3).reset(seed=0)[0][:, 111]
    assert (turned.min(), turned.max()) == pytest.approx((-0.3, 0.3), abs=0.01)


@pytest.mark.parametrize("delay", [0, 4])
def test_a_repeated_action_equals_that_many_single_steps(delay):
    settings = {"map": 1, "action_delay": delay}
    envs, actions = RacerVectorEnv(5, action_repeat=3, **settings), actions_for(200, 5)
    envs.reset(seed=0)
    steps = [envs.step(action) for action in actions]
    assert envs.metadata["render_fps"] == 20
    crash_ticks = set()
    for car in range(5):
        plain = RacerEnv(**settings)
        plain.reset(seed=car)
        for action, (observations, rewards, terminated, _, info) in zip(actions, steps, strict=True):
            total, crashed, ticks = 0, False, 0
            while ticks < 3 and not crashed:
                observation, reward, crashed, _, _ = plain.step(action[car])
                total, ticks = total + reward, ticks + 1
            assert (rewards[car], terminated[car]) == (pytest.approx(total), crashed)
            np.testing.assert_equal(info["final_obs"][car] if crashed else observations[car], observation)
            if crashed:
                crash_ticks.add(ticks)
                plain.reset()
    assert crash_ticks == {1, 2, 3}


def test_a_car_that_gains_no_ground_is_truncated():
    envs = RacerVectorEnv(2, max_idle_steps=60, randomization=0)
    envs.reset(seed=0)
    truncated = history(envs, np.tile([[0, 0], [0, 1]], (70, 1, 1)))[..., -1]
    assert np.argwhere(truncated).tolist() == [[59, 0]]
