import math

import numpy as np
import pytest

from corral.sims.tiles import Level
from corral.sims.tiles.camera import AGENT_COLOUR, BORDER_TOP, EYE, FOOD_COLOUR, HORIZON, LEVEL_COLOURS
from corral.sims.tiles.tile_set import IS_RAMP
from tests.sims.tiles.scenes import EAST, NORTH, PIT, TERRACE, WEST, level_of, plain_height, staged

BORDER, SKY = (104, 88, 80), (176, 212, 240)


def has_hue(pixels, colours):
    """Whether each pixel is its colour in some light."""
    pixels, colours = np.asarray(pixels, float), np.asarray(colours, float)
    return abs(pixels / pixels.max(-1, keepdims=True) - colours / colours.max(-1, keepdims=True)).max(-1) < 0.02


def marched_colours(level, x, y, heading, side):
    """Every pixel's own ray, in small steps."""
    right, down = (np.arange(side) + 0.5) * 2 / side - 1, ((np.arange(side) + 0.5) / side - HORIZON) * 2
    depths = np.arange(0.002, 1.5 * level.size, 0.004)
    xs = x + (math.cos(heading) + right[:, None] * math.sin(heading)) * depths
    ys = y + (right[:, None] * math.cos(heading) - math.sin(heading)) * depths
    inside = (np.minimum(xs, ys) >= 0) & (np.maximum(xs, ys) < level.size)
    xs, ys = xs * inside, ys * inside
    ground = plain_height(level, xs, ys)
    low = ground.astype(int) - 1
    ramp_colours = 0.3 * LEVEL_COLOURS[low] + 0.7 * LEVEL_COLOURS[np.minimum(low + 1, 5)]
    on_ramp = IS_RAMP[level.tiles[ys.astype(int) * level.size + xs.astype(int)]]
    colours = np.where(inside[..., None], np.where(on_ramp[..., None], ramp_colours, LEVEL_COLOURS[low]), BORDER)
    heights = plain_height(level, np.array(x), np.array(y)) + EYE - 2 * down[:, None, None] * depths
    hits = heights <= np.where(inside, ground, np.where(np.roll(inside, 1, axis=1), BORDER_TOP, -np.inf))
    return np.where(hits.any(-1)[..., None], colours[np.arange(side), hits.argmax(-1)], SKY)


@pytest.mark.parametrize("seed", range(10))
def test_the_picture_matches_a_plain_ray_march(seed):
    level, pose = Level.generate(seed), np.random.default_rng(seed).uniform(0.2, 8.8, 3)
    (image,) = staged(level, pose, obs="pixels", resolution=47)[1]
    assert (has_hue(image, marched_colours(level, *pose, 47)) | has_hue(image, FOOD_COLOUR)).mean() > 0.99


@pytest.mark.parametrize("pose", [(2, 2, EAST), (3, 3, NORTH), (0, 0, 5 * math.pi / 4), (2.5, 2.5, math.pi / 4)])
def test_a_view_along_the_grid_has_no_holes(pose):
    assert staged(TERRACE, pose, obs="pixels", resolution=33)[1].min() > 0


def test_the_food_shows_where_it_is_unless_it_is_hidden():
    def food_columns(level, pose, food):
        return has_hue(staged(level, pose, food=food, obs="pixels")[1][0], FOOD_COLOUR).nonzero()[1]

    flat, walled = Level.flat(5), level_of(*["11311"] * 5)
    near, far = (food_columns(flat, (x, 2.5, EAST), 14) for x in (2.5, 0.5))
    assert (near.mean(), len(near) / len(far)) == (pytest.approx(41.5), pytest.approx(4, rel=0.2))
    assert food_columns(flat, (0.5, 2.5, EAST), 4).mean() == pytest.approx(20.5)  # to the left
    assert len(food_columns(flat, (0.5, 2.5, WEST), 14)) == len(food_columns(walled, (0.5, 2.5, EAST), 14)) == 0
    assert 0 < len(food_columns(level_of(*["11211"] * 5), (0.5, 2.5, EAST), 14)) < len(far)


def test_agents_see_each_other_in_front_of_the_food():
    poses = (0.5, 2.5, EAST), (2.0, 2.5, EAST)
    behind, ahead = staged(Level.flat(5), *poses, food=14, obs="pixels")[1]
    assert has_hue(behind[44, 42], AGENT_COLOUR)
    assert not has_hue(ahead, AGENT_COLOUR).any()
    rays = staged(Level.flat(5), *poses, food=14)[1]
    np.testing.assert_allclose(rays[:, 85:], [[1, 0, 0.4, 0, 1], [-1, 0, 0.4, 0, 1]], atol=1e-6)


def test_rays_tell_ramps_walls_and_drops_apart():
    (seen,) = staged(TERRACE, (1.5, 2.5, EAST), food=14)[1]
    ahead, left = seen[:5], seen[20:25]
    np.testing.assert_allclose(ahead, [1 / 4.5, 1, 0.5, 0.8, 0], atol=1e-6)  # up the ramp, to the border
    np.testing.assert_allclose(left, [1 / 3.5, 1, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(seen[80:], [1, 0, 0.25, 0.5, 1, 0, 0, 0, 0, 0], atol=1e-6)

    (seen,) = staged(TERRACE, (2.5, 3.5, NORTH), food=2)[1]
    np.testing.assert_allclose(seen[:5], [1 / 1.5, 1 / 3, 0, 0, -0.8], atol=1e-6)  # its side; it rises to the right
    assert seen[84] == 0
    (seen,) = staged(PIT, (0.5, 2.5, EAST), food=0)[1]
    np.testing.assert_allclose(seen[:2], [1 / 2.5, -2 / 3], atol=1e-6)
    np.testing.assert_allclose(seen[80:82], [0, 1], atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_ray_lengths_match_a_plain_march(seed):
    level, (x, y, heading) = Level.generate(seed), np.random.default_rng(seed).uniform(0.2, 8.8, 3)
    angles, distances = heading + np.arange(16)[:, None] * math.tau / 16, np.arange(0, 14, 0.001)
    xs, ys = x + np.cos(angles) * distances, y - np.sin(angles) * distances
    inside = (np.minimum(xs, ys) >= 0) & (np.maximum(xs, ys) < 9)
    ground = np.where(inside, plain_height(level, xs * inside, ys * inside), 99)
    (seen,) = staged(level, (x, y, heading))[1]
    np.testing.assert_allclose(1 / seen[:80:5] - 1, distances[(abs(np.diff(ground)) > 0.2).argmax(1)], atol=0.003)


def test_pictures_from_above():
    picture = TERRACE.picture(TERRACE.shortest_path(0, 24), cell_pixels=20)
    assert picture.shape == (100, 100, 3)
    corners = picture[[10, 10, 90, 90], [10, 90, 10, 90]]
    assert has_hue(corners, [AGENT_COLOUR, LEVEL_COLOURS[1], LEVEL_COLOURS[0], FOOD_COLOUR]).all()

    (frame,) = staged(TERRACE, (0.5, 4.5, EAST), food=24, render_mode="rgb_array")[0].render()
    assert frame.shape == (432, 864, 3)
    assert has_hue(frame[389, 389], FOOD_COLOUR)
    assert has_hue(frame[:, 432:], FOOD_COLOUR).any()
