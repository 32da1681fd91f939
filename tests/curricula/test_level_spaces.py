import itertools
import json

import numpy as np
import pytest

import corral
from corral.core.errors import CorralError
from corral.curricula import Evolver
from corral.sims.racer.level_space import TIGHTEST_RADIUS, Circuits, track_of
from corral.sims.racer.tracks.generator import find_flaw
from corral.sims.tiles import Level
from corral.sims.tiles.level_space import Terrains
from tests.conftest import REPOSITORY
from tests.curricula.helpers import evolver, lines, weights

RACER, TILES = "corral/Racer-v0", "corral/Tiles-v0"


def descendants(space, level, count):
    return [level := space.mutate(level, seed) for seed in range(count)]


def test_the_unseen_tile_levels_are_as_hard_as_stated():
    texts = (REPOSITORY / "benchmarks" / "unseen_tiles.jsonl").read_text().splitlines()
    assert len(set(texts)) == 100
    for data in map(json.loads, texts):
        level = Level.from_data(data)
        route = level.shortest_path(data["start"], data["food"])
        assert (level.size, route.length >= 10, route.ramps >= 2) == (9, True, True)


@pytest.mark.parametrize("size", [5, 9])
def test_mutated_terrains_obey_the_rules_and_differ(size):
    space = Terrains(size)
    for first in (space.simplest(), space.generate(0)):
        chain = [Level.from_data(one) for one in [first, *descendants(space, first, 40)]]
        assert all(parent != child for parent, child in itertools.pairwise(chain))


def test_a_terrains_measures_are_near_the_means_of_all_its_routes():
    for level in map(Level.generate, range(10)):
        pairs = np.ix_(*[level.largest_region()] * 2)
        exact = [table[pairs].mean() for table in level.path_table()]
        assert list(Terrains().measure(level.to_data()).values()) == pytest.approx(exact, rel=0.2, abs=0.3)


def test_the_food_moves_in_each_episode_unless_the_level_fixes_it():
    fixed = json.loads((REPOSITORY / "benchmarks" / "unseen_tiles.jsonl").read_text().splitlines()[0])
    with corral.make(TILES, 2, seed=0, env_kwargs={"obs": "rays"}) as envs:
        envs.call("load_level", envs.get_attr("level_space", 0)[0].generate(3), indices=0)
        envs.call("load_level", fixed, indices=1)
        infos = [envs.reset()[1] for _ in range(8)]
    assert len({info["food"][0] for info in infos}) > 1
    places = {(int(info["pose"][1, 1]) * 9 + int(info["pose"][1, 0]), info["food"][1]) for info in infos}
    assert places == {(fixed["start"], fixed["food"])}


def test_circuits_stay_drivable_through_mutations():
    space = Circuits()
    chain = [space.simplest(), *descendants(space, space.simplest(), 15), *descendants(space, space.generate(0), 15)]
    assert [find_flaw(np.array(level["points"]), TIGHTEST_RADIUS) for level in chain] == [None] * 31
    assert len({json.dumps(level) for level in chain}) == 31


def test_a_stored_circuit_opens():
    level = json.loads((REPOSITORY / "tests" / "fixtures" / "circuit-1.json").read_text())
    assert track_of(level).length == pytest.approx(2 * np.pi * 11.7, rel=0.01)


@pytest.mark.parametrize("space", [Terrains(), Terrains(table="published"), Circuits()])
def test_levels_are_drawn_and_measured(space):
    levels = space.simplest(), space.generate(1)
    simple, other = map(space.draw, levels)
    assert simple.shape == other.shape == (216, 216, 3)
    assert (simple != other).any()
    assert space.measure(levels[0]) != space.measure(levels[1])


def test_each_car_drives_its_own_circuit_as_it_would_alone():
    levels, actions = [Circuits().generate(seed) for seed in (1, 2)], np.tile([0.3, 1.0], (4, 1))
    with corral.make(RACER, 4) as envs, corral.make(RACER, 1) as alone:
        envs.call("load_level", levels[0], indices=[1, 2])
        envs.call("load_level", levels[1], indices=3)
        alone.call("load_level", levels[1])
        envs.reset(seed=[5, 6, 7, 8]), alone.reset(seed=8)
        steps = [(envs.step(actions), alone.step(actions[:1])) for _ in range(200)]
    assert any(own[2][0] for _, own in steps)  # so it has restarted too
    assert all((among[0][3] == own[0][0]).all() and among[4]["map"].tolist() == [0, 1, 1, 2] for among, own in steps)


@pytest.mark.parametrize(
    ("level", "message"),
    [
        ("ring", "rows of x, y and width"),
        ({"version": 2}, "format version 2"),
        ({"points": [[0, 0, 2], [9, 0, 2], [9, 9, 2], [0, 9, 99]]}, "at most 8 m wide"),
        ({"points": [[0, 0, 2], [1, 0, 2], [1, 1, 2], [0, 1, 2]]}, "between 40 and 150 m"),
    ],
)
def test_a_bad_circuit_is_refused(level, message):
    with pytest.raises(CorralError, match=message):
        track_of(level)


@pytest.mark.parametrize(("env", "kwargs"), [(TILES, {"obs": "rays"}), (RACER, {})])
def test_our_simulators_resume_exactly(env, kwargs, tmp_path):
    settings = {"env_kwargs": kwargs | {"max_steps": 6}, "round_steps": 8, "total_steps": 160, "eval_every": 0}
    with evolver("accel", env, out=tmp_path / "a", **settings) as straight:
        straight.learn(160)
    with evolver("accel", env, out=tmp_path / "b", **settings) as half:
        half.learn(80)
    with Evolver.resume(tmp_path / "b", verbose=False) as resumed:
        assert weights(resumed.learn(80)) == weights(straight)
    assert lines(tmp_path / "a") == lines(tmp_path / "b") != []


def test_the_unity_game_evolves_within_its_own_tile_table(tmp_path):
    pytest.importorskip("dm_env_rpc")
    from tests.integrations.rpc.servers import listening
    from tests.integrations.rpc.unity import Unity

    settings = {"n_envs": 1, "resize": [8, 8], "encoder": "mlp", "eval_every": 0, "replay_rate": 0.8}
    kwargs = {"level": "flat", "tile_table": "published", "max_episode_steps": 3}
    with (
        listening(unity := Unity()) as name,
        evolver("accel", name, out=tmp_path, env_kwargs=kwargs, **settings) as run,
    ):
        built = set()
        for _ in range(6):
            built |= {Level.from_tensor(world.tiles, "published") for world in unity.worlds.values()}
            run.learn(4)
    assert {Level.from_data(one["level"]) for one in lines(tmp_path)[1:]} <= built
    assert any(one["parent"] is not None for one in lines(tmp_path))
