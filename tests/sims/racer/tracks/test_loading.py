import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

from corral.core.errors import InputError
from corral.sims.racer.tracks import curves, load_track
from corral.sims.racer.tracks.shortcuts import find_shortcut
from tests.sims.racer.tracks.hard_maps import BLACK, GREY, KINDS, WHITE, make_hard_map, ring, write_map


def clearance_on_line(track):
    columns, rows = track.to_grid(track.centerline).astype(int).T
    return track.clearance[rows, columns]


def is_blocked(track, point):
    column, row = track.to_grid(point).astype(int)
    return track.blocked[row, column]


def thin_ring():
    return np.where((ring(inner=43, outer=87) > 0) & (ring() == 0), BLACK, WHITE).astype(np.uint8)


def test_a_ring_has_its_exact_geometry(tmp_path):
    track = load_track(write_map(tmp_path, ring()))
    assert np.linalg.norm(track.centerline - 5, axis=1) == pytest.approx(3.25, abs=0.05)
    assert track.length == pytest.approx(2 * np.pi * 3.25, rel=0.015)
    assert track.narrowest_width == pytest.approx(2, abs=0.08)
    assert curves.segment_lengths(track.centerline) == pytest.approx(0.05, abs=0.001)
    assert curves.curvature(track.centerline) == pytest.approx(1 / 3.25, abs=0.05)
    assert (~track.blocked).sum() == (ring() > 0).sum()
    assert track.blocked[[0, -1]].all()
    assert track.blocked[:, [0, -1]].all()
    assert track.clearance.dtype == np.float32
    np.testing.assert_allclose(track.clearance, ndimage.distance_transform_edt(~track.blocked) * 0.05, 1e-6)


def test_pixels_lie_where_ros_puts_them_under_a_turned_origin(tmp_path):
    pixels = ring()
    pixels[30:33, 120:123] = BLACK
    track = load_track(write_map(tmp_path, pixels, origin=[3, -7, 0.7]))
    for row, column in np.ndindex(7, 7):
        point = 3 - 7j + np.exp(0.7j) * 0.05 * complex(118 + column + 0.5, 200 - (28 + row) - 0.5)
        assert is_blocked(track, (point.real, point.imag)) == (pixels[28 + row, 118 + column] == BLACK)
    np.testing.assert_allclose(track.to_world(track.to_grid(track.centerline)), track.centerline, atol=1e-9)


@pytest.mark.parametrize(("y", "expected"), [(-1.75, "anticlockwise"), (-8.25, "clockwise")])
def test_laps_start_at_the_world_origin_and_set_off_along_x(tmp_path, y, expected):
    path = write_map(tmp_path, ring(), origin=[-5, y, 0])
    assert load_track(path).direction == expected
    for asked, direction in [("CW", "clockwise"), ("counter-clockwise", "anticlockwise")]:
        track = load_track(path, direction=asked)
        assert track.direction == direction
        assert track.centerline[0] == pytest.approx((0, 0), abs=0.06)
    with pytest.raises(InputError, match="direction must be"):
        load_track(path, direction="left")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_hard_maps(tmp_path, kind, seed):
    truth = make_hard_map(tmp_path, kind, seed)
    track = load_track(truth.path)
    length_error, worst, median = truth.errors(track)
    assert abs(length_error) < 0.06
    assert worst < (1.6 if kind == "cluttered" else 1)  # the wider way past an obstacle may be a doorway
    assert median < 0.1
    assert clearance_on_line(track).min() > 0.22


def test_an_origin_far_from_the_track_means_anticlockwise(tmp_path):
    for y in (-30, 30):
        assert load_track(write_map(tmp_path, ring(), origin=[0, y, 0])).direction == "anticlockwise"


def test_the_margin_inside_a_frame_is_not_the_track(tmp_path):
    pixels = np.pad(np.pad(thin_ring(), 25, constant_values=WHITE), 2)
    assert load_track(write_map(tmp_path, pixels)).length == pytest.approx(2 * np.pi * 3.25, rel=0.015)


def test_a_walk_round_something_in_the_infield_is_not_the_track(tmp_path):
    pixels = np.where((ring(300, 93, 137) > 0) & (ring(300, 95, 135) == 0), BLACK, WHITE).astype(np.uint8)
    pixels[130:170, 100:200] = BLACK
    assert load_track(write_map(tmp_path, pixels)).length == pytest.approx(2 * np.pi * 5.75, rel=0.015)


@pytest.mark.parametrize("share", [0.001, 0.01, 0.02])
def test_speckle_does_not_move_the_line(tmp_path, share):
    pixels = ring()
    pixels[np.random.default_rng(0).random(pixels.shape) < share] = BLACK
    track = load_track(write_map(tmp_path, pixels))
    assert np.linalg.norm(track.centerline - 5, axis=1) == pytest.approx(3.25, abs=0.2)
    assert clearance_on_line(track).min() > 0.4


def test_specks_and_unseen_patches_go_but_a_cone_stays(tmp_path):
    pixels = ring()
    pixels[34:36, 99:101] = BLACK
    pixels[163:168, 98:103] = GREY
    pixels[99:102, 34:37] = BLACK
    track = load_track(write_map(tmp_path, pixels))
    assert [is_blocked(track, point) for point in [(5, 8.25), (5, 1.75), (1.77, 4.97)]] == [
        False,
        False,
        True,
    ]
    assert clearance_on_line(track).min() > 0.3


def test_walls_made_of_cones(tmp_path):
    pixels = np.full((260, 260), WHITE, np.uint8)
    for radius in (55, 100):
        for cone in 130 + 130j + radius * np.exp(1j * np.arange(0, 2 * np.pi, 14 / radius)):
            pixels[int(cone.real) - 2 : int(cone.real) + 2, int(cone.imag) - 2 : int(cone.imag) + 2] = BLACK
    track = load_track(write_map(tmp_path, pixels))
    assert np.linalg.norm(track.centerline - 6.5, axis=1) == pytest.approx(3.87, abs=0.15)


def test_free_space_that_no_car_can_reach_is_blocked(tmp_path):
    track = load_track(write_map(tmp_path, thin_ring()))
    assert (~track.blocked).sum() == (ring() > 0).sum()


def test_the_edge_of_the_image_may_be_the_outer_wall(tmp_path):
    track = load_track(write_map(tmp_path, np.pad(np.zeros((80, 160), np.uint8), 40, constant_values=WHITE)))
    assert track.narrowest_width == pytest.approx(2, abs=0.05)
    assert track.length == pytest.approx(30.5, abs=1)


@pytest.mark.parametrize("name", ["black", "white", "pillar", "barred", "thin and barred", "slit"])
def test_a_map_with_no_loop(tmp_path, name):
    pixels = thin_ring() if "thin" in name else ring()
    if name in ("black", "white", "pillar"):
        pixels[:] = BLACK if name == "black" else WHITE
    if name == "pillar":
        pixels[95:105, 95:105] = BLACK
    if "barred" in name or name == "slit":
        pixels[98:102, 14 : 52 if name == "slit" else 56] = BLACK
    with pytest.raises(InputError, match="no loop"):
        load_track(write_map(tmp_path, pixels))


@pytest.mark.parametrize(("bar", "island"), [(2, 12), (40, 12), (2, 35)])
def test_a_small_loop_in_a_barred_track_is_refused(tmp_path, bar, island):
    pixels = ring(600, 210, 290)
    pixels[300 - bar : 300 + bar, :100] = pixels[38:62, 300 - island : 300 + island] = BLACK
    with pytest.raises(InputError, match="seems to be barred"):
        load_track(write_map(tmp_path, pixels))


def test_a_small_track_that_opens_into_a_large_hall_is_not_barred(tmp_path):
    pixels = np.pad(ring(), ((0, 0), (0, 500)))
    pixels[90:110, 180:220] = pixels[10:190, 220:690] = WHITE
    assert load_track(write_map(tmp_path, pixels)).length == pytest.approx(20.4, abs=0.5)


@pytest.mark.parametrize("stem", ["Mexico City/MexicoCity", "Oschersleben/Oschersleben", "Spielberg/Spielberg"])
def test_published_circuits(shared_maps, caplog, stem):
    prefix = shared_maps / "f1tenth_racetracks" / stem
    published = np.loadtxt(f"{prefix}_centerline.csv", delimiter=",")[:, :2]
    track = load_track(f"{prefix}_map.yaml")
    assert track.length == pytest.approx(curves.segment_lengths(published).sum(), rel=0.01)
    assert KDTree(track.centerline).query(published)[0].max() < 0.3

    raceline = np.loadtxt(f"{prefix}_raceline.csv", delimiter=";")
    track = load_track(f"{prefix}_map.yaml", centerline=f"{prefix}_raceline.csv")
    assert track.length == pytest.approx(raceline[-1, 0], rel=0.002)
    assert track.centerline[0] == pytest.approx(raceline[0, 1:3], abs=0.01)
    assert not caplog.text


@pytest.mark.parametrize("name", ["berlin", "skirk"])
def test_the_line_and_its_direction_agree_with_rustoracer(shared_maps, name):
    peer = pytest.importorskip("rustoracerpy.env")
    path = shared_maps / "f1tenth_gym" / f"{name}.yaml"
    starts = np.reshape(peer.RustoracerEnv(str(path), 500, 10, None).reset(seed=0)[1]["state"], (500, -1))
    line = load_track(path).centerline
    distances, nearest = KDTree(line).query(starts[:, :2])
    agreement = (curves.tangents(line)[nearest] @ (1, 1j) * np.exp(-1j * starts[:, 2])).real
    assert distances.mean() < 0.15
    assert distances.max() < 0.5
    assert agreement.mean() > 0.95


@pytest.mark.parametrize(("gap", "fits"), [(0, False), (4, False), (12, True)])
def test_a_shortcut_that_a_car_fits_through_is_closed(tmp_path, caplog, gap, fits):
    pixels = np.pad(np.full((120, 400), WHITE, np.uint8), 2)
    pixels[41:43, 62:342] = BLACK
    pixels[41:43, 200 : 200 + gap] = WHITE
    track = load_track(write_map(tmp_path, pixels))
    assert track.length == pytest.approx(37, abs=1)
    assert find_shortcut(track) is None
    assert 0 <= (pixels > 0).sum() - (~track.blocked).sum() <= 4 * gap * fits
    assert ("off the lap near (10." in caplog.text) == fits


def test_a_lap_that_crosses_itself_gets_no_wall_across_it(tmp_path, caplog):
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    line = np.column_stack([10 + 8 * np.sin(angles), 5 + 3.5 * np.sin(2 * angles)])
    np.savetxt(tmp_path / "eight.csv", line, delimiter=",")
    on_track = KDTree(line[:, ::-1]).query(np.stack(np.indices((200, 400)), -1) * 0.05)[0] < 1
    pixels = np.where(on_track, WHITE, BLACK).astype(np.uint8)[::-1]
    track = load_track(write_map(tmp_path, pixels), centerline=tmp_path / "eight.csv")
    assert clearance_on_line(track).min() > 0.8
    assert "passes close to itself" in caplog.text


def test_a_recording_of_two_laps_is_refused(tmp_path):
    angles = np.linspace(0, 4 * np.pi, 200, endpoint=False)
    radii = 3.25 + 0.2 * np.sin(angles / 2)
    np.savetxt(tmp_path / "laps.csv", 5 + (radii * [np.cos(angles), np.sin(angles)]).T, delimiter=",")
    with pytest.raises(InputError, match="more than once"):
        load_track(write_map(tmp_path, ring()), centerline=tmp_path / "laps.csv")
