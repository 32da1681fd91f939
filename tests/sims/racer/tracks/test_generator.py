import numpy as np
import pytest
from scipy import ndimage

from corral.core.errors import InputError
from corral.sims.racer.tracks import curves, generate_track
from corral.sims.racer.tracks.generator import build_circuit, find_flaw, random_control_points


@pytest.fixture(scope="module")
def circuits():
    return [generate_track(seed) for seed in range(30)]


def test_every_circuit_is_drivable(circuits):
    for track in circuits:
        columns, rows = track.to_grid(track.centerline).astype(int).T
        assert 40 <= track.length <= 150
        assert track.clearance[rows, columns].min() > 0.6
        assert np.abs(curves.curvature(track.centerline)).max() < 1 / 0.7
        assert curves.segment_lengths(track.centerline) == pytest.approx(0.05, abs=0.001)
        assert ndimage.label(track.blocked)[1] == 2  # one inner wall and one outer: no short cut
        assert track.blocked[[0, -1]].all()
        assert track.blocked[:, [0, -1]].all()


def test_circuits_vary(circuits):
    def most_turn(track, metres):
        turns = curves.curvature(track.centerline)
        return np.abs(ndimage.uniform_filter1d(turns, int(metres / 0.05), mode="wrap")).max() * metres

    assert {track.direction for track in circuits} == {"clockwise", "anticlockwise"}
    assert np.ptp([track.length for track in circuits]) > 60
    assert np.ptp([track.narrowest_width for track in circuits]) > 1.5
    assert sum(most_turn(track, 8) > np.radians(150) for track in circuits) >= 10  # hairpins


def test_a_seed_fixes_the_circuit_whatever_the_direction(circuits):
    for direction in ("clockwise", "anticlockwise"):
        track = generate_track(np.int64(3), direction=direction)
        assert track.direction == direction
        np.testing.assert_array_equal(track.blocked, circuits[3].blocked)
        np.testing.assert_array_equal(track.centerline[0], circuits[3].centerline[0])


def test_control_points_can_be_changed_and_are_checked(circuits):
    control_points = random_control_points(3)
    assert build_circuit(control_points * (1.02, 1.02, 1), "larger").length == pytest.approx(
        circuits[3].length * 1.02, rel=0.001
    )
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    figure_of_eight = np.column_stack([15 * np.cos(angles), 8 * np.sin(2 * angles), np.full(16, 2)])
    assert "no room" in find_flaw(figure_of_eight)
    with pytest.raises(InputError, match="no room"):
        build_circuit(figure_of_eight, "crossed")


@pytest.mark.parametrize("seed", [-1, 1.5, "3", True])
def test_a_bad_seed(seed):
    with pytest.raises(InputError, match="seed"):
        generate_track(seed)
