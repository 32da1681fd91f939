import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components, shortest_path

from corral.core.errors import InputError
from corral.sims.tiles import Level
from corral.sims.tiles.tile_set import RULES, SHAPES, TABLES, TILES, Tile
from tests.conftest import REPOSITORY
from tests.sims.tiles.scenes import PIT, TERRACE, plain_height

FIXTURE = REPOSITORY / "tests" / "fixtures" / "tile-level-1.json"
SEEDS, SIZES = st.integers(0, 2**63), st.integers(5, 32)
STEPS = ((0, -1), (-1, 0), (0, 1), (1, 0))  # north, west, south, east


def edge_heights(level, cell, step):
    """Just inside and just outside one side of a cell, at three points along it."""
    (east, south), along = step, np.array([-0.3, 0, 0.3])
    x, y = cell % level.size + 0.5 + along * abs(south), cell // level.size + 0.5 + along * abs(east)
    return [plain_height(level, x + east * far, y + south * far).round(2) for far in (0.4999, 0.5001)]


def neighbours(level):
    for cell in range(level.size**2):
        for side, (east, south) in enumerate(STEPS):
            if 0 <= cell % level.size + east < level.size and 0 <= cell // level.size + south < level.size:
                yield cell, side, cell + east + south * level.size


def test_the_tile_tables_have_the_games_ids():
    assert (len(TILES), len(SHAPES), len(TABLES["published"])) == (86, 26, 13)
    fastwfc = {6: ("cube", 6, 6), 7: ("corner", 1, 2), 15: ("corner", 4, 6), 21: ("corner", 1, 6), 26: ("ramp", 5, 6)}
    assert {wire: SHAPES[wire - 1][:3] for wire in fastwfc} == fastwfc
    published = {5: ("cube", 5, 5), 6: ("corner", 1, 2), 9: ("corner", 4, 5), 10: ("ramp", 1, 2), 13: ("ramp", 4, 5)}
    assert {wire: TABLES["published"][wire - 1][:3] for wire in published} == published


def test_the_rules_hold_from_both_sides_and_when_turned():
    turned = [TILES.index(Tile(shape, (turn + 1) % 4 * (shape.kind != "cube"))) for shape, turn in TILES]
    for side in range(4):
        np.testing.assert_array_equal(RULES[:, side], RULES[:, (side + 2) % 4].T)
        np.testing.assert_array_equal(RULES[:, side], RULES[turned, (side + 1) % 4][:, turned])


@given(SEEDS, SIZES, st.floats(1e-6, 1), st.sampled_from(list(TABLES)))
def test_generated_and_mutated_levels_obey_the_rules(seed, size, strength, table):
    parent = Level.generate(seed, size, table=table)
    child = parent.mutate(seed, strength, table=table)
    assert child != parent
    assert (parent, child) == (Level.generate(seed, size, table=table), parent.mutate(seed, strength, table=table))
    for level in (parent, child):
        tiles = level.tiles
        assert all(RULES[tiles[cell], side, tiles[other]] > 0 for cell, side, other in neighbours(level))
        assert Level.from_tensor(level.to_tensor(table), table) == level == Level.from_data(level.to_data())


@pytest.mark.parametrize("seed", range(4))
def test_corners_and_the_ends_of_ramps_meet_their_neighbours(seed):
    level = Level.generate(seed)
    for cell, side, _ in neighbours(level):
        shape, rotation = TILES[level.tiles[cell]]
        if shape.kind == "corner" or (shape.kind == "ramp" and (side - rotation) % 2 == 0):
            np.testing.assert_array_equal(*edge_heights(level, cell, STEPS[side]))


def test_a_stronger_mutation_changes_more():
    levels = [Level.generate(seed) for seed in range(30)]
    changed = [
        np.mean([level.tiles != level.mutate(1, strength).tiles for level in levels]) for strength in (0.02, 0.2, 1)
    ]
    assert 0 < 2 * changed[0] < changed[1] < changed[2]


@pytest.mark.parametrize("seed", range(6))
def test_routes_and_regions_match_a_plain_graph(seed):
    level = Level.generate(seed, 7)
    cells, tiles = level.size**2, [TILES[tile] for tile in level.tiles]
    graph = np.zeros((2 * cells, 2 * cells))  # the second half are the low parts of corners

    def node(cell, height):
        return cell + cells * (tiles[cell].shape.kind == "corner" and height < tiles[cell].shape.high)

    for cell, side, other in neighbours(level):
        here, there = (heights[1] for heights in edge_heights(level, cell, STEPS[side]))
        graph[node(cell, here), node(other, there)] = there <= here
        graph[cell, cell + cells] = 1e-6 * (tiles[cell].shape.kind == "corner")
    distances = shortest_path(graph)[:cells, :cells].round()
    lengths, ramps = level.path_table()
    np.testing.assert_array_equal(lengths, np.where(np.isinf(distances), -1, distances))

    labels = connected_components(graph > 0, connection="strong")[1][:cells]
    region = level.largest_region()
    assert (len(set(labels[region])), len(region), region.dtype) == (1, np.bincount(labels).max(), np.int32)
    for start, goal in np.random.default_rng(seed).choice(region, (10, 2)):
        route = level.shortest_path(start, goal)
        assert (route.cells[0], route.cells[-1]) == (start, goal)
        assert (route.length, route.ramps) == (lengths[start, goal], ramps[start, goal])


def test_ledges_lead_one_way_and_ramps_both():
    up, down = TERRACE.shortest_path(2, 3), TERRACE.shortest_path(3, 2)
    assert (up.length, up.ramps, up.cells[3:6]) == (7, 1, (11, 12, 13))
    assert (down.cells, down.ramps) == ((3, 2), 0)
    assert PIT.shortest_path(12, 13) is None
    assert PIT.largest_region().tolist() == [cell for cell in range(25) if cell != 12]


def test_the_stored_level_opens_and_is_written_as_before(tmp_path):
    level = Level.load(FIXTURE)
    assert level == TERRACE
    level.save(tmp_path / "level.json")
    assert (tmp_path / "level.json").read_bytes() == FIXTURE.read_bytes()
    assert (level.to_tensor().shape, level.to_tensor()[12].tolist()) == ((25, 1, 2), [[22, 3]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_games_own_files_open(tmp_path, encoding):
    later = {"Data": TERRACE.to_data()["data"]}
    original = {"width": 5, "height": 5, "data": TERRACE.to_tensor("published").ravel().tolist()}
    for data in (later, original):
        (tmp_path / "level.json").write_text(json.dumps(data, indent=1), encoding, newline="\r\n")
        assert Level.load(tmp_path / "level.json") == TERRACE


def flat_but(cell, tile_id, rotation):
    return json.dumps({"data": [0, 0] * cell + [tile_id, rotation] + [0, 0] * (24 - cell)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (flat_but(7, 26, 0), r"Cell 7 \(row 1, column 2\) has tile id 26"),
        (flat_but(7, 0, 4), r"Cell 7 .* has rotation 4"),
        (flat_but(7, 0.5, 0), r"Cell 7 .* has tile id 0.5"),
        (flat_but(12, 21, 3), r"Cell 12 .* is a ramp .* may not have a cube of level 1 on its east side"),
        (flat_but(7, "a", 0), "two whole numbers .* Cell 7 has 'a'"),
        (json.dumps({"data": [0, 0] * 24}), "has 24 cells"),
        (json.dumps({"width": 9, "height": 9, "data": [1] * 8424}), "not collapsed"),
        ('{"version": 2, "data": []}', "format version 2"),
        ("[1, 2]", 'needs "data"'),
        ("{", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        pytest.param(" " * 4_000_001, "at most 4,000,000 bytes", id="large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.json.*{message}"):
        Level.load(tmp_path / "bad.json")


def test_a_level_that_the_published_game_cannot_hold_is_refused():
    with pytest.raises(InputError, match=r"Cell 0 .* a cube of level 6, which the published tile table lacks"):
        Level.from_data({"data": [5, 0] * 25}).to_tensor("published")


@pytest.mark.parametrize("tiles", [9, "level.json", b"", b"\xff" * 25])
def test_the_constructor_takes_nothing_that_a_kernel_could_not_index(tiles):
    with pytest.raises(InputError, match="level"):
        Level(tiles)


def test_a_foreign_route_and_an_unknown_home_are_named():
    for route in ([1, 2], Level.flat(9).shortest_path(0, 80)):
        with pytest.raises(InputError, match="this level's shortest_path"):
            Level.flat(5).picture(route)
    with pytest.raises(InputError, match="Cannot read the level ~no-such-user"):
        Level.load("~no-such-user/level.json")
