"""Lidar, walls, laps and reward, on maps whose geometry is known exactly."""

import functools

import numpy as np
import pytest
from scipy import ndimage

from corral.sims.racer.env import RacerEnv, RacerVectorEnv
from corral.sims.racer.tracks import Track

CELL = 0.05
COAST = np.zeros(2)


def make_track(blocked, radius, origin=(0.0, 0.0, 0.0)):
    """These walls, with a circle round the middle for a centreline."""
    blocked[[0, -1]] = blocked[:, [0, -1]] = True
    clearance = (ndimage.distance_transform_edt(~blocked) * CELL).astype(np.float32)
    angles = np.linspace(0, 2 * np.pi, round(2 * np.pi * radius / CELL), endpoint=False)
    line = complex(*blocked.shape[::-1]) * CELL / 2 + radius * np.exp(1j * angles)
    line = line * np.exp(1j * origin[2]) + complex(*origin[:2])
    return Track("test", CELL, origin, blocked, clearance, np.column_stack([line.real, line.imag]))


@functools.cache
def arena():
    """60 m square, with a wall one cell thick from x = 50 m."""
    blocked = np.zeros((1200, 1200), bool)
    blocked[:, 1000] = True
    return make_track(blocked, 4)


def with_state(env, **values):
    state = env.get_state()
    for name, value in values.items():
        state[name][:] = value
    env.set_state(state)
    return state


def rolling(pose, speed, track=None):
    env = RacerEnv(track or arena(), randomization=0)
    env.reset(seed=0, options={"pose": pose})
    with_state(env, speed=speed, front_spin=speed / 0.059, rear_spin=speed / 0.059)
    return env


def pursue(observations, speed):
    steering = np.clip(np.arctan2(observations[..., 114], observations[..., 113]), -0.5, 0.5)
    return np.stack([10 * (steering - observations[..., 109]), speed - observations[..., 108]], -1).clip(-1, 1)


def test_the_centre_beam_measures_from_the_lidar():
    seen, _ = RacerEnv(arena(), beams=109, lidar_offset=0.275).reset(options={"pose": (45, 30, 0)})
    assert seen[54] == pytest.approx(4.725, abs=1e-3)


@pytest.mark.parametrize("origin", [(0.0, 0.0, 0.0), (-300.0, 41.0, 2.1)])
def test_ranges_match_exact_geometry(origin):
    blocked = np.random.default_rng(0).random((260, 300)) < 0.002
    blocked[40:44, 30:200] = True
    track = make_track(blocked, 3, origin)
    seen, info = RacerVectorEnv(20, track, randomization=0).reset(seed=0)
    corners = np.argwhere(blocked)[:, ::-1]
    errors = []
    for ranges, (x, y, heading, *_) in zip(seen[:, :108], info["state"], strict=True):
        start = track.to_grid([x + 0.15532 * np.cos(heading), y + 0.15532 * np.sin(heading)])
        angles = heading - origin[2] + np.radians(np.linspace(-135, 135, 108))
        along = np.column_stack([np.cos(angles), np.sin(angles)])[:, None]
        low, high = (corners - start) / along, (corners + 1 - start) / along
        enters, leaves = np.minimum(low, high).max(axis=2), np.maximum(low, high).min(axis=2)
        exact = np.where((enters < leaves) & (enters > 0), enters, np.inf).min(axis=1) * CELL
        errors.append(np.abs(ranges - exact.clip(0.06, 10)))
    assert np.quantile(errors, 0.998) < 2e-3  # the rest may graze a corner within rounding


def test_neither_beams_nor_cars_slip_through_a_diagonal_wall():
    track = make_track(np.eye(300, dtype=bool)[::-1].copy(), 2)
    env = RacerEnv(track, beams=4001, field_of_view=1.0, lidar_offset=0)
    assert env.reset(options={"pose": (6, 6.05, np.pi / 4)})[0][:4001].max() < 2.5
    env = rolling((6, 6, np.pi / 4), 20, track)
    assert any(env.step(COAST)[2] for _ in range(8))


@pytest.mark.parametrize(("gap", "crashes"), [(2 * CELL, False), (0.01, False), (-0.01, True)])
def test_running_beside_a_wall(gap, crashes):
    env = rolling((50 - 0.135 - gap, 10, np.pi / 2), 10)
    assert any(env.step(COAST)[2] for _ in range(20)) == crashes


@pytest.mark.parametrize("start", np.linspace(48, 48.33, 6))
def test_a_thin_wall_stops_a_car_at_full_speed(start):
    env = rolling((start, 30, 0), 20)
    for _ in range(10):
        _, reward, crashed, _, info = env.step(COAST)
        if crashed:
            break
    assert crashed
    assert reward < -90
    assert 50 <= info["state"][0] + 0.25 <= 50 + CELL
    assert (info["episode_metrics"]["crashed"], info["episode_metrics"]["clean_lap"]) == (1, 0)


def carry(env, turns):
    """Put the car at each of these fractions of the arena's circle for a step, and yield the results."""
    for turn in turns:
        with_state(env, x=30 + 4 * np.cos(2 * np.pi * turn), y=30 + 4 * np.sin(2 * np.pi * turn), speed=0)
        yield env.step(COAST)


def test_lap_times():
    env = RacerEnv(arena(), laps=3)
    env.reset(seed=0, options={"pose": (34, 30, np.pi / 2)})
    times = {}
    for *_, truncated, info in carry(env, np.interp(np.arange(1, 2000) / 60, [0, 10, 22, 33, 44], range(5))):
        times[info["laps"]] = info.get("last_lap_time")
        if truncated:
            break
    assert [times[lap] for lap in (1, 2, 3)] == pytest.approx([10, 12, 11], abs=2e-3)
    expected = {"clean_lap": 1, "lap_time": 10, "best_lap_time": 10, "laps": 3, "crashed": 0}
    assert info["episode_metrics"] == pytest.approx(expected, abs=2e-3)


def test_rocking_over_the_line_is_no_lap():
    env = RacerEnv(arena())
    env.reset(seed=0, options={"pose": (34, 30, np.pi / 2)})
    results = list(carry(env, 0.02 * np.sin(np.linspace(0, 8 * np.pi, 200))))
    assert results[-1][4]["laps"] == 0
    assert sum(result[1] for result in results) == pytest.approx(0, abs=0.01)


def test_the_observation_of_the_centreline():
    seen, _ = RacerEnv(arena()).reset(options={"pose": (33.5, 30, np.pi / 2 - 0.2)})
    ahead = (4 * np.exp(1j * np.arange(1, 11) / 4) - 3.5) * np.exp(-1j * (np.pi / 2 - 0.2))
    assert seen[108:113] == pytest.approx([0, 0, 0, 0.2, 0.5], abs=1e-3)
    assert seen[113:] == pytest.approx(np.column_stack([ahead.real, ahead.imag]).ravel(), abs=2e-3)


def test_the_reward():
    _, reward, *_, info = rolling((34, 30, np.pi / 2), 5).step(COAST)
    x, y, _, speed, *_ = info["state"]
    assert reward == pytest.approx(100 * np.arctan2(y - 30, x - 30) / (2 * np.pi) * (1 + speed / 10), rel=1e-2)
    assert rolling((49.52, 30, 0), 0).step(COAST)[1] == pytest.approx(-0.1 * np.exp(-3 * 0.5), abs=1e-3)


@pytest.mark.parametrize("name", ["berlin", None])
def test_a_plain_controller_laps_cleanly(name, request):
    source = name and request.getfixturevalue("shared_maps") / "f1tenth_gym" / f"{name}.yaml"
    envs = RacerVectorEnv(8, source, laps=1)
    seen, times = envs.reset(seed=0)[0], []
    while len(times) < 8:
        seen, _, crashed, finished, info = envs.step(pursue(seen, 2.5))
        assert not crashed.any()
        if finished.any():
            times.extend(info["final_info"]["episode_metrics"]["lap_time"][finished])
    assert times == pytest.approx([envs.track_length / 2.5] * len(times), rel=0.1)
