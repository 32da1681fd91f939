import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.errors import InputError
from corral.sims.racer.tracks import curves, load_track
from corral.sims.racer.tracks.line_file import read_line_file
from tests.sims.racer.tracks.hard_maps import BLACK, ring, write_map


def write_circle(folder, header="", row="{x},{y}", count=40, radius=3.0, encoding="utf-8"):
    """Clockwise from (5 + radius, 5), with 40 points to the lap."""
    points = 5 + 5j + radius * np.exp(-2j * np.pi * np.arange(count) / 40)
    rows = [row.format(x=f"{point.real:.5f}", y=f"{point.imag:.5f}") for point in points]
    text = "\n".join([header, *rows])
    path = folder / "line.csv"
    path.write_bytes((text.replace(".", ",") if "decimal" in header else text).encode(encoding))
    return path


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"header": "# x_m, y_m, w_tr_right_m, w_tr_left_m", "row": "{x}, {y}, 1.1, 1.1"},
        {"header": "# 17b4\r\n# s_m; x_m; y_m; psi_rad\r", "row": "0;{x};{y};0\r", "count": 41},
        {"row": "0;{x};{y};0;0;8;0"},
        {"header": "decimal commas\nX;Y", "row": "{x};{y};;\n;;;", "encoding": "utf-8-sig"},
        {"header": "Y (m)\tX (m)", "row": "{y}\t{x}", "encoding": "utf-16"},
        {"header": '"#","x","y"', "row": '"7","{x}","{y}"'},
        {"header": "# x y", "row": "  {x}   {y}"},
        {"row": "{x},{y}\n{x},{y}"},
        {"count": 44},
    ],
)
def test_forms_of_one_line(tmp_path, form):
    line = read_line_file(write_circle(tmp_path, **form))
    assert np.linalg.norm(line - 5, axis=1) == pytest.approx(3, abs=0.005)
    assert curves.segment_lengths(line).sum() == pytest.approx(6 * np.pi, rel=0.002)
    assert line[0] == pytest.approx((8, 5), abs=0.005)
    assert curves.direction_of(line) == "clockwise"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"count": 0}, "at least 4"),
        ({"count": 25}, "not a loop"),
        ({"radius": 1e5}, "m long"),
        ({"header": "1,2\nnan,3"}, "line 2"),
        ({"header": "x,y\n#REF!,3,1"}, "line 2"),
        ({"header": "x,y\nnan,3"}, "line 2"),
        ({"header": "1,2\n1e999,3"}, "line 2"),
    ],
)
def test_bad_files(tmp_path, form, message):
    with pytest.raises(InputError, match=message):
        read_line_file(write_circle(tmp_path, **form))


def test_the_file_sets_line_start_and_direction(tmp_path):
    path, line = write_map(tmp_path, ring()), write_circle(tmp_path, radius=2.7)
    track = load_track(path, centerline=line)
    assert (track.direction, round(track.length)) == ("clockwise", 17)
    assert track.narrowest_width == pytest.approx(2, abs=0.08)
    turned = load_track(path, centerline=line, direction="anticlockwise")
    assert turned.direction == "anticlockwise"
    assert turned.centerline[0] == pytest.approx(track.centerline[0])


@pytest.mark.parametrize("radius", [1, 60])
def test_a_line_from_another_map(tmp_path, radius):
    with pytest.raises(InputError, match="does not fit the map"):
        load_track(write_map(tmp_path, ring()), centerline=write_circle(tmp_path, radius=radius))


def test_a_line_may_clip_an_obstacle(tmp_path, caplog):
    pixels = ring()
    pixels[37:43, 97:103] = BLACK
    track = load_track(write_map(tmp_path, pixels), centerline=write_circle(tmp_path))
    assert "in walls" in caplog.text
    assert track.narrowest_width > 0


_FIELDS = st.sampled_from(["0", "1", "-2.5", "3,5", "4e1", "7", "x", "y", "#", '"', ""])


@given(st.lists(st.lists(_FIELDS, min_size=2, max_size=3), max_size=12), st.sampled_from(",; \t"))
def test_any_text_gives_a_finite_line_or_an_input_error(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("line") / "line.csv"
    path.write_text("\n".join(map(separator.join, rows)))
    with contextlib.suppress(InputError):
        assert np.isfinite(read_line_file(path)).all()
