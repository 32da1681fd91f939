import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.sims.tiles import Level
from corral.sims.tiles.env import TilesVectorEnv
from corral.sims.tiles.moving import BACK, CREEP, FORWARD, STAND, STRAFE_LEFT, STRAFE_RIGHT, TURN_LEFT, TURN_RIGHT
from corral.sims.tiles.tile_set import IS_CORNER
from tests.sims.tiles.scenes import EAST, NORTH, PIT, TERRACE, WEST, after, plain_height, staged


@pytest.mark.parametrize(
    ("move", "change"),
    [
        (FORWARD, (0, -0.25, 0, 0)),
        (BACK, (0, 0.25, 0, 0)),
        (STRAFE_LEFT, (-0.25, 0, 0, 0)),
        (STRAFE_RIGHT, (0.25, 0, 0, 0)),
        (TURN_LEFT, (0, 0, 0, math.pi / 8)),
        (TURN_RIGHT, (0, 0, 0, -math.pi / 8)),
        (CREEP, (0, -0.025, 0, 0)),
        (STAND, (0, 0, 0, 0)),
    ],
)
def test_each_move(move, change):
    envs, _ = staged(Level.flat(), (4.5, 4.5, NORTH))
    assert after(envs, move)[0] - (4.5, 4.5, 1, NORTH) == pytest.approx(change)


def test_a_ramp_is_climbed_and_a_ledge_is_not():
    path = after(staged(TERRACE, (1.5, 2.5, EAST))[0], *[FORWARD] * 20)
    assert path[:8, 2] == pytest.approx([1, 1, 1.25, 1.5, 1.75, 2, 2, 2])
    assert 4.7 < path[-1, 0] < 4.9  # the border wall
    x, _, z, _ = after(staged(TERRACE, (1.5, 0.5, EAST))[0], *[FORWARD] * 20)[-1]
    assert (2.7 < x < 2.9, z) == (True, 1)
    assert after(staged(TERRACE, (2.5, 3.5, NORTH))[0], *[FORWARD] * 8)[-1, 1] > 3  # the ramp's side


def test_an_agent_slides_along_a_wall():
    x, y, *_ = after(staged(TERRACE, (2.7, 1.5, math.pi / 4))[0], *[FORWARD] * 4)[-1]
    assert (x < 3, y) == (True, pytest.approx(1.5 - math.sqrt(0.5)))


def test_a_fall_speeds_up_and_does_not_carry_over_a_pit():
    path = after(staged(PIT, (3.1, 2.5, WEST))[0], *[FORWARD] * 8)
    assert path[:4, 2] == pytest.approx([2.5, 1.5, 1, 1])
    assert path[-1, 0] > 2


@pytest.mark.parametrize(("height", "escapes"), [(4, True), (2.1, True), (1.7, False)])
def test_a_jump_reaches_its_height(height, escapes):
    envs, _ = staged(PIT, (2.8, 2.5, EAST), jump=True, jump_height=height)
    assert after(envs, (STAND, 1), *[(STAND, 0)] * 11)[:, 2].max() == pytest.approx(1 + height)
    assert after(envs, (FORWARD, 1), *[(FORWARD, 0)] * 11)[-1, 2] == (3 if escapes else 1)


def test_a_jump_in_the_air_waits_for_the_ground():
    envs, _ = staged(Level.flat(), (4.5, 4.5, EAST), jump=True)
    heights = after(envs, (STAND, 1), (STAND, 1), *[(STAND, 0)] * 22)[:, 2]
    np.testing.assert_array_equal(heights[:8], heights[8:16])
    assert (heights.max(), heights[16:].max()) == (5, 1)


def test_nobody_slips_between_the_tips_of_corners():
    tensor = Level.flat(6).to_tensor().reshape(6, 6, 2)
    tensor[:2, 2:4], tensor[4:, 2:4] = (2, 0), (2, 0)
    tensor[2:4, 2:4] = [[(7, 2), (7, 3)], [(7, 1), (7, 0)]]  # an hourglass, with its waist at (3, 3)
    level = Level.from_tensor(tensor)
    assert level.shortest_path(12, 17) is None
    for x, y in itertools.product(np.linspace(2, 2.25, 6), (2.99, 2.999, 3.001, 3.01)):
        assert after(staged(level, (x, y, EAST))[0], *[FORWARD] * 8)[-1, 0] < 3


@pytest.mark.parametrize("move", [0.25, 1])
def test_random_walkers_stay_on_or_above_the_ground(move):
    level, generator = Level.generate(5), np.random.default_rng(0)
    envs = TilesVectorEnv(64, level, starts=range(81), obs="rays", move=move, max_steps=10**6, reach=1e-9)
    poses = [envs.reset(seed=0)[1]["pose"]]
    poses += [envs.step(generator.choice([0, 0, 0, 2, 4], 64))[4]["pose"] for _ in range(300)]
    x, y, z, _ = np.transpose(poses, (2, 0, 1))
    assert min(x.min(), y.min()) > 0
    assert (z >= plain_height(level, x, y) - 1e-9).all()
    assert 0.2 < np.diff(z, axis=0).max() <= move + 0.4


def waypoints(level, cells):
    """Across the middle of each side, and through the middle of each cell but a corner."""
    middles = [complex(cell % level.size + 0.5, cell // level.size + 0.5) for cell in cells]
    for cell, here, there in zip(cells[1:], middles, middles[1:], strict=False):
        yield here + 0.35 * (there - here)
        yield here + 0.65 * (there - here)
        if not IS_CORNER[level.tiles[cell]]:
            yield there
    yield middles[-1]


def steer(pose, points):
    x, y, _, heading = pose
    while len(points) > 1 and abs(points[0] - complex(x, y)) < 0.1:
        points.pop(0)
    way = (points[0] - complex(x, y)).conjugate()
    error = np.angle(way * np.exp(-1j * heading))
    if abs(error) > math.pi / 16 + 0.01:
        return TURN_LEFT if error > 0 else TURN_RIGHT
    return FORWARD if abs(way) > 0.17 else CREEP


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.integers(5, 12))
def test_a_scripted_walker_reaches_the_food_wherever_a_route_says_so(seed, size):
    count, routes = 16, []
    envs = TilesVectorEnv(count, obs="rays", max_steps=3000)
    for index in range(count):
        level = Level.generate(seed + index, size)
        envs.call_envs([index], "load_level", level.mutate(seed, 0.3) if index % 2 else level, foods=range(size**2))
    info = envs.reset(seed=seed)[1]
    for level, (x, y, *_), food in zip(envs.get_attr("level"), info["pose"], info["food"], strict=True):
        routes.append(list(waypoints(level, level.shortest_path(int(y) * size + int(x), food).cells)))
    walking = np.ones(count, bool)
    while walking.any():
        moves = [steer(info["pose"][row], routes[row]) if walking[row] else STAND for row in range(count)]
        _, rewards, _, truncated, info = envs.step(np.array(moves))
        assert not (truncated & walking).any()
        walking &= rewards == 0
