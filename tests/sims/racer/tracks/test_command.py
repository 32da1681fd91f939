import numpy as np
import pytest
from PIL import Image

from corral.core.errors import InputError
from corral.sims.racer.tracks import load_track
from corral.sims.racer.tracks.picture import draw_track, save_picture
from tests.sims.racer.tracks.hard_maps import ring, write_map


def test_a_map_is_measured_and_drawn(tmp_path, run_corral):
    path = write_map(tmp_path, ring()).rename(tmp_path / "$a_b^$ ring.yaml")
    result = run_corral("track", path.name, "--direction", "clockwise", "--free-thresh", 0.1)
    assert (result.returncode, result.stderr) == (0, "")
    facts = {line[:19].strip(): line[19:] for line in result.stdout.splitlines()[1:]}
    assert float(facts["length"].removesuffix(" m")) == pytest.approx(20.4, abs=0.3)
    assert float(facts["narrowest width"].removesuffix(" m")) == pytest.approx(2, abs=0.08)
    assert facts["direction"] == "clockwise"
    with Image.open(tmp_path / facts["picture"]) as picture:
        assert picture.width > 1000


def test_a_seed(tmp_path, run_corral):
    assert run_corral("track", 7, "--out", "pictures/seven.png").stdout.startswith("circuit-7")
    assert (tmp_path / "pictures" / "seven.png").exists()


def test_a_mistake_takes_one_line(run_corral):
    result = run_corral("track", "absent.yaml")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "absent.yaml" in result.stderr


def test_only_our_own_picture_is_replaced(tmp_path):
    track = load_track(write_map(tmp_path, ring()))
    before = (tmp_path / "map.png").read_bytes()
    with pytest.raises(InputError, match="Choose another name"):
        save_picture(track, tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes() == before
    for _ in range(2):
        save_picture(track, tmp_path / "picture.png")


def test_the_road_is_drawn_under_the_line_when_the_origin_is_turned(tmp_path):
    track = load_track(write_map(tmp_path, ring(), origin=[4, -9, 2.0]))
    axes = draw_track(track).axes[0]
    wall = axes.collections[1]
    drawn = (wall.get_transform() - axes.transData).transform(wall.get_paths()[0].vertices)
    radii = np.linalg.norm(drawn - track.centerline.mean(axis=0), axis=1)
    assert np.abs(radii - 3.25) == pytest.approx(1, abs=0.04)
