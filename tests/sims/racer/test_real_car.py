"""`obs=lidar`, ranges of settings, and obstacles."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from matplotlib.path import Path

import corral
from corral.core.errors import InputError
from corral.sims.racer.env import RacerEnv, RacerVectorEnv
from corral.sims.racer.records import FITTINGS
from corral.sims.racer.rendering import OBSTACLE

ROUGH = {"obs": "lidar", "obstacles": 4, "action_delay": [0, 4], "lidar_dropout": 0.1, "lidar_angle": [-0.1, 0.1]}


def corners(x, y, cos, sin, half_length, half_width, *_):
    return np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) * (half_length, half_width) @ [(cos, sin), (-sin, cos)] + (
        x,
        y,
    )


def test_gymnasiums_checker():
    with pytest.warns(UserWarning, match="symmetric"):
        check_env(gymnasium.make("corral/Racer-v0", **ROUGH).unwrapped, skip_render_check=True)


def test_the_vector_env_equals_single_ones():
    ours = RacerVectorEnv(3, max_steps=40, **ROUGH)
    theirs = SyncVectorEnv([lambda: RacerEnv(max_steps=40, **ROUGH)] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    np.testing.assert_equal(ours.reset(seed=4)[0], theirs.reset(seed=4)[0])
    ours.action_space.seed(0)
    for _ in range(90):
        action = ours.action_space.sample()
        (*results, info), (*expected, expected_info) = ours.step(action), theirs.step(action)
        np.testing.assert_equal(results, expected)
        assert ours.observation_space.contains(results[0])
        for car in np.flatnonzero(results[2] | results[3]):
            np.testing.assert_equal(info["final_obs"][car], expected_info["final_obs"][car])


def test_the_car_follows_an_angle_and_a_speed_after_its_own_delay():
    envs = RacerVectorEnv(32, obs="lidar", action_delay=[0, 3], servo_lag=0.1, steering_offset=0.01, randomization=0)
    envs.reset(seed=0)
    delays = envs.get_state()["action_delay"]
    states = np.array([envs.step(np.tile([0.1, 0.6], (32, 1)))[4]["state"] for _ in range(80)])
    assert set(delays) == {0, 1, 2, 3}
    np.testing.assert_array_equal((states[..., 3] > 0).argmax(0), delays)
    ticks = np.arange(1, 81)[:, None]
    np.testing.assert_allclose(states[:, delays == 0, 4][:, :1], 0.11 * (1 - (5 / 6) ** ticks), atol=1e-5)
    np.testing.assert_allclose(states[-1, :, 3], 0.6, atol=0.04)


def test_each_episode_draws_from_a_range():
    envs = RacerVectorEnv(200, friction=[0.5, 0.7], body_width=[0.2, 0.3], randomization=0)
    envs.reset(seed=0)
    state = envs.get_state()
    np.testing.assert_allclose(np.quantile(state["friction"], [0, 0.5, 1]), [0.5, 0.6, 0.7], atol=0.02)
    np.testing.assert_allclose(np.quantile(state["body_width"], [0, 0.5, 1]), [0.2, 0.25, 0.3], atol=0.01)


def test_dropped_beams_read_as_out_of_range():
    clean, dropped = (
        RacerVectorEnv(50, obs="lidar", lidar_dropout=share).reset(seed=0)[0]["scan"] for share in (0, 0.2)
    )
    assert (dropped[dropped > clean + 1e-4] == 10).all()
    assert (dropped > clean + 1e-4)[clean < 9.9].mean() == pytest.approx(0.2, abs=0.02)


def test_beams_stop_at_obstacles_as_plain_geometry_says():
    settings = {"obs": "lidar", "lidar_offset": 0.2, "lidar_angle": 0.1}
    bare, envs = RacerVectorEnv(20, **settings), RacerVectorEnv(20, obstacles=12, **settings)
    walls, scans, state = bare.reset(seed=1)[0]["scan"], envs.reset(seed=1)[0]["scan"], envs.get_state()
    for car, boxes in enumerate(state["obstacles"]):
        heading, expected = state["heading"][car], walls[car].astype(float)
        origin = complex(state["x"][car], state["y"][car]) + 0.2 * np.exp(1j * heading)
        beams = np.exp(1j * (heading + 0.1 + np.linspace(-0.75 * np.pi, 0.75 * np.pi, 108)))
        for box in boxes:
            starts = (corners(*box) @ [1, 1j] - origin)[:, None] / beams  # each beam now runs along the real axis
            ends = np.roll(starts, 1, axis=0)
            crossings = (starts + (ends - starts) * starts.imag / (starts - ends).imag).real
            hits = np.where((starts.imag * ends.imag < 0) & (crossings > 0), crossings, np.inf)
            expected = np.minimum(expected, hits.min(0))
        np.testing.assert_allclose(scans[car], expected, atol=1e-3)
    assert (scans < walls - 0.1).sum() > 20


def test_a_car_crashes_where_its_body_overlaps_an_obstacle():
    envs, generator = RacerVectorEnv(400, obs="lidar", obstacles=1), np.random.default_rng(0)
    envs.reset(seed=0)
    state, turns = envs.get_state(), generator.uniform(0, np.pi, 400)
    centres = np.column_stack([state["x"], state["y"]]) + generator.uniform(-0.6, 0.6, (400, 2))
    state["obstacles"][:, 0, :4] = np.column_stack([centres, np.cos(turns), np.sin(turns)])
    envs.set_state(state)
    poses = zip(state["x"], state["y"], np.cos(state["heading"]), np.sin(state["heading"]), strict=True)
    shapes = [
        [corners(*pose, 0.29, 0.155), corners(*box)] for pose, (box,) in zip(poses, state["obstacles"], strict=True)
    ]
    expected = [Path.intersects_path(*(Path([*one, one[0]], closed=True) for one in pair)) for pair in shapes]
    np.testing.assert_array_equal(envs.step(np.zeros((400, 2)))[2], expected)
    assert 100 < sum(expected) < 300


def test_obstacles_are_new_in_each_episode_on_the_track_and_clear_of_the_start():
    envs = RacerVectorEnv(40, obstacles=5)
    envs.reset(seed=0)
    first, track = envs.get_state()["obstacles"], envs.tracks[0]
    envs.reset(options={"pose": (*track.centerline[100], 0.0)})
    boxes = envs.get_state()["obstacles"]
    assert (boxes[..., :2] != first[..., :2]).all()
    columns, rows = track.to_grid(boxes[..., :2]).astype(int).T
    assert not track.blocked[rows, columns].any()
    assert np.linalg.norm(boxes[..., :2] - track.centerline[100], axis=2).min() > 0.8


def test_obstacles_are_drawn():
    env = RacerEnv(obstacles=10, render_mode="rgb_array")
    env.reset(seed=0)
    assert (env.render()[:, :600] == OBSTACLE).all(axis=2).sum() > 50


def test_a_map_replaces_the_circuits_that_a_run_stored():
    assert len(RacerEnv(circuits=2).tracks) == 2
    assert len(RacerEnv(0, circuits=2).tracks) == 1


def test_standing_still_can_count_as_a_crash():
    env = RacerEnv(obs="lidar", action_repeat=2, max_stall_time=0.1, wall_penalty=0, progress_reward=0)
    env.reset(seed=0)
    assert [env.step([0, 0])[1:4] for _ in range(3)][1:] == [(0, False, False), (pytest.approx(-100), True, False)]


@pytest.mark.parametrize(("settings", "lacks"), [(ROUGH, ()), ({"action_delay": 2}, FITTINGS)])
def test_a_state_restores_bit_for_bit_also_from_format_1(settings, lacks):
    envs, other, action = RacerVectorEnv(3, **settings), RacerVectorEnv(3, **settings), np.tile([0.1, 1.0], (3, 1))
    envs.reset(seed=0)
    envs.step(action)
    other.set_state({name: value for name, value in envs.get_state().items() if name not in lacks})
    np.testing.assert_equal(*([one.step(action)[:4] for _ in range(10)] for one in (envs, other)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"obs": "camera"}, "obs should be 'full' or 'lidar'"),
        ({"friction": [1, 0.5]}, r"friction takes a range as \[low, high\]"),
        ({"friction": [1, 2, 3]}, r"friction takes a range as \[low, high\]"),
        ({"action_delay": [-1, 2]}, "action_delay should be greater than or equal to 0"),
        ({"motor_lag": 0.1}, "motor_lag needs obs=lidar"),
        ({"obstacles": 200}, r"has room for \d+ obstacles, not 200"),
        ({"circuits": 10_000}, "circuits must be a whole number from 0 to 256"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        RacerEnv(**settings)


@pytest.mark.parametrize(
    "settings", [{"algo": "sac"}, {"preset": False, "critic_obs_keys": None}, {"algo": "dqn", "action_grid": 3}]
)
def test_no_algorithms_actor_sees_the_map(settings):
    arguments = {"obs": "lidar", "map": 0}
    with corral.Trainer("corral/Racer-v0", env_kwargs=arguments, n_envs=2, verbose=False, **settings) as trainer:
        assert [leaf.name for leaf in trainer.policy.preprocessor.used_leaves] == ["scan", "speed"]
        assert ("action_delay" in trainer.config.env_kwargs) == settings.get("preset", True)
