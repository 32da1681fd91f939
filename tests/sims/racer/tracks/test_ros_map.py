import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from corral.core.errors import InputError
from corral.sims.racer.tracks import load_track
from corral.sims.racer.tracks.ros_map import FREE, OCCUPIED, UNKNOWN, read_cells, read_map_file
from tests.sims.racer.tracks.hard_maps import ring, write_map, write_yaml

PIXELS = np.array([[0, 205, 254], [254, 254, 0]], np.uint8)
CELLS = [[FREE, FREE, OCCUPIED], [OCCUPIED, UNKNOWN, FREE]]  # bottom row first


def cells(path, **overrides):
    return read_cells(read_map_file(path, **overrides)).tolist()


def test_saver_greys_are_occupied_unknown_and_free(tmp_path, caplog):
    assert cells(write_map(tmp_path, PIXELS)) == CELLS
    assert not caplog.text


def test_only_the_users_own_free_thresh_frees_unexplored_space(tmp_path, caplog):
    path = write_map(tmp_path, PIXELS, free_thresh=0.25)
    assert cells(path) == cells(path, free_thresh=0.196) == CELLS
    assert cells(path, free_thresh=0.25)[1] == [OCCUPIED, FREE, FREE]
    assert not caplog.text


def partly_explored_ring(grey):
    """A ring of 63.1 m with thin walls, whose infield and two 3 m stretches of inner wall no lidar has seen."""
    pixels = np.where(ring(480, 179, 223) > 0, ring(480, 181, 221), grey).astype(np.uint8)
    stretches = pixels[210:270, 40:440]
    stretches[stretches == 0] = grey
    return pixels


@pytest.mark.parametrize(
    ("grey", "mode", "fields"),
    [
        *[(grey, "L", {}) for grey in (204, 205, 206)],
        (206, "L", {"free_thresh": 0.196}),
        (205, "L", {"image": "map.pgm", "mode": "scale"}),
        (205, "L", {"negate": 1}),
        (205, "RGBA", {}),
        (205, "I;16", {}),
        (205, "RGB", {"image": "map.jpg"}),
        (205, "L", {"image": "map.jpg", "free_thresh": 0.196}),
    ],
)
def test_unexplored_space_is_wall(tmp_path, caplog, grey, mode, fields):
    pixels = partly_explored_ring(grey)
    pixels = 255 - pixels if "negate" in fields else pixels
    image = pixels.astype(np.uint16) * 257 if mode == "I;16" else Image.fromarray(pixels).convert(mode)
    track = load_track(write_map(tmp_path, image, **{"free_thresh": 0.25, **fields}))
    assert track.length == pytest.approx(63.1, abs=0.2)
    assert (~track.blocked).sum() == pytest.approx((ring(480, 181, 221) > 0).sum(), rel=0.01)
    assert not caplog.text


@pytest.mark.parametrize(("floor", "margin"), [(215, 0), (225, 254), (212, 254)])
def test_a_floor_that_is_drawn_light_grey_stays_free(tmp_path, floor, margin):
    pixels = np.pad(np.where(ring() > 0, floor, 0).astype(np.uint8), 2, constant_values=margin)
    assert load_track(write_map(tmp_path, pixels)).length == pytest.approx(20.4, abs=0.3)


@pytest.mark.parametrize(
    ("mode", "name"),
    [(mode, "map.png") for mode in ("L", "LA", "RGB", "RGBA", "P")]
    + [("L", "map.pgm"), ("RGB", "map.ppm"), ("P", "map.bmp"), ("L", "map.tif"), ("P", "map.gif")],
)
def test_copies_in_every_format_give_one_grid(tmp_path, mode, name):
    image = Image.fromarray(PIXELS)
    image = image.convert("RGB").quantize(3) if mode == "P" else image.convert(mode)
    assert cells(write_map(tmp_path, image, image=name)) == CELLS


def test_sixteen_bit_png(tmp_path):
    assert cells(write_map(tmp_path, PIXELS.astype(np.uint16) * 257)) == CELLS


@pytest.mark.parametrize(
    "data",
    [
        b"P2\r\n# CREATOR: map_saver.cpp 0.050 m/pix\r\n3 2\r\n255\r\n0 205 254\r\n254 254 0\r\n",
        b"P5\n# a comment\n3 2\n100\n" + bytes([0, 80, 100, 100, 100, 0]),
        b"P5 3 2 1000 " + struct.pack(">6H", 0, 800, 1000, 1000, 1000, 0),
    ],
)
def test_pgm_forms_are_scaled_by_their_maxval(tmp_path, data):
    (tmp_path / "map.pgm").write_bytes(data)
    assert cells(write_yaml(tmp_path, image="map.pgm")) == CELLS


def test_colour_is_the_channel_mean_and_transparency_is_unknown(tmp_path):
    pixels = np.array([[[0, 255, 0, 255], [255, 255, 0, 255], [255, 255, 255, 0]]], np.uint8)
    assert cells(write_map(tmp_path, pixels)) == [[OCCUPIED, UNKNOWN, UNKNOWN]]


@pytest.mark.parametrize("negate", [1, "true", "'1'"])
def test_negate(tmp_path, negate):
    assert cells(write_map(tmp_path, 255 - PIXELS, negate=negate)) == CELLS


def test_scale_and_raw_modes(tmp_path):
    assert cells(write_map(tmp_path, PIXELS, mode="Scale")) == CELLS
    raw = np.array([[0, 10, 50, 100, 255]], np.uint8)
    assert cells(write_map(tmp_path, raw, mode="raw")) == [[FREE, FREE, UNKNOWN, OCCUPIED, UNKNOWN]]


def test_yaml_as_an_editor_on_windows_saves_it(tmp_path):
    path = write_map(tmp_path, PIXELS)
    text = 'Image: ".\\\\map.png"\r\n\r\nRESOLUTION: 5e-2\r\norigin:\r\n- -1\r\n- "2.5"\r\n- .5\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    frame = read_map_file(path).frame
    assert (frame.resolution, frame.origin, cells(path)) == (0.05, (-1, 2.5, 0.5), CELLS)


@pytest.mark.parametrize("image", ["/home/car/maps/map.png", r"C:\maps\MAP.PNG"])
def test_an_image_path_from_another_computer_falls_back_to_the_folder(tmp_path, caplog, image):
    write_map(tmp_path, PIXELS)
    assert cells(write_yaml(tmp_path, image=image)) == CELLS
    assert "using" in caplog.text


def test_a_misspelt_field_is_refused_and_a_foreign_one_is_not(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'free_thresh'"):
        read_map_file(write_map(tmp_path, PIXELS, free_thresh=None, free_threshold=0.1))
    assert cells(write_map(tmp_path, PIXELS, negate=None, name="hall", model="f1tenth", date="today")) == CELLS


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("origin", value) for value in ("[0, 0, .nan]", "[0, nan, 0]", "[-nan, 0, 0]", "[0, 0]", 3, None)],
        *[("resolution", value) for value in (0, -0.05, "0,05", ".inf", "true", 50, None)],
        *[("image", value) for value in ("absent.png", "[a]", "map.yaml", "x" * 300, None)],
        ("negate", 2),
        ("mode", "binary"),
        ("occupied_thresh", 65),
        ("free_thresh", 0.9),
    ],
)
def test_a_bad_field_is_named(tmp_path, field, value):
    write_map(tmp_path, PIXELS)
    with pytest.raises(InputError) as error:
        load_track(write_yaml(tmp_path, **{field: value}))
    assert field in str(error.value).replace(str(tmp_path), "")


def test_the_image_in_place_of_the_yaml(tmp_path):
    with pytest.raises(InputError, match="Give the map's YAML"):
        load_track(write_map(tmp_path, PIXELS).with_suffix(".png"))


@pytest.mark.parametrize("name", ["map.png", "map.pgm"])
def test_a_truncated_image(tmp_path, name):
    path = write_map(tmp_path, ring(), image=name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:300])
    with pytest.raises(InputError, match="Cannot read the image"):
        load_track(path)


@pytest.mark.parametrize("size", [(10_001, 10_000), (30_000, 10), (100_000, 100_000)])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, size):
    path = write_map(tmp_path, PIXELS)
    data = (tmp_path / "map.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    (tmp_path / "map.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="limit is 100,000,000 pixels"):
        load_track(path)


@given(
    st.lists(st.integers(0, 180) | st.integers(230, 255), min_size=1, max_size=20),
    st.floats(0.01, 0.4),
    st.floats(0.5, 0.99),
)
def test_thresholds_follow_the_ros_formula(tmp_path_factory, greys, free, occupied):
    pixels = np.array([greys], np.uint8)
    path = write_map(tmp_path_factory.mktemp("map"), pixels, free_thresh=free, occupied_thresh=occupied)
    shares = [(255 - grey) / 255 for grey in greys]
    assert cells(path) == [[OCCUPIED if p > occupied else FREE if p < free else UNKNOWN for p in shares]]
