import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_adaptor
from dm_env_rpc.v1.error import DmEnvRpcError

import corral
from corral.core.errors import InputError, SimulatorError
from corral.runs.config import Config
from corral.runs.presets import family_of
from corral.sims.tiles import Level
from tests.integrations.rpc.servers import listening
from tests.integrations.rpc.unity import Unity, picture

TILES = "corral/Tiles-v0"
FORWARD, BACK, TURN = 0, 1, 4


@pytest.fixture
def unity():
    return Unity()


@pytest.fixture
def join(resources, unity):
    name = resources.enter_context(listening(unity))
    return lambda **kwargs: resources.enter_context(corral.make(name, seed=0, env_kwargs=kwargs))


def outcomes(envs, moves):
    steps = [envs.step([move]) for move in moves]
    return [(step[1][0], "terminated" if step[2][0] else "truncated" if step[3][0] else "") for step in steps]


def test_the_picture_comes_upright_and_done_ends_an_episode(join, unity):
    envs = join(profile="unity-tiles")
    assert np.array_equal(envs.reset()[0][0], picture(0)[..., :3])
    assert np.array_equal(envs.step([FORWARD])[0][0], picture(1)[..., :3])
    assert np.array_equal(envs.render()[0], picture(1)[..., :3])
    assert outcomes(envs, [FORWARD, FORWARD, TURN, BACK]) == [(0, ""), (1, "terminated"), (0, ""), (0, "terminated")]
    assert [move for move, _ in unity.worlds["World_0"].actions] == [FORWARD] * 3 + [TURN, BACK]
    assert [episode.metrics["is_success"] for episode in envs.pop_episodes()] == [1, 0]
    envs.close()
    assert not unity.worlds


def test_the_time_limit_truncates_and_starts_again_with_each_episode(join):
    cells = list(range(81))
    envs = join(
        create={"seed": [[[1, 0]]] * 81}, join={"agent_pos_space": cells, "object_pos_space": cells, "max_steps": 4}
    )
    envs.reset()
    outcomes(envs, [FORWARD] * 3)
    assert outcomes(envs, [TURN] * 8) == ([(0, "")] * 3 + [(0, "truncated")]) * 2


@pytest.mark.parametrize("table", ["fastwfc", "published"])
def test_a_level_goes_in_its_builds_table_with_its_largest_region(join, unity, table):
    envs, level = join(level=5, tile_table=table, jump=True), Level.generate(5, table=table)
    envs.reset()
    envs.step([[TURN, 1]])
    world = unity.worlds["World_0"]
    assert world.tiles.shape == (81, 1, 2)
    assert Level.from_tensor(world.tiles, table) == level == envs.get_attr("level")[0]
    assert list(world.join["agent_pos_space"]) == list(world.join["object_pos_space"]) == list(level.largest_region())
    assert world.actions == [[TURN, 1]]


def test_a_loaded_level_begins_with_the_next_episode(join, unity):
    envs, level = join(level="flat"), Level.generate(1)
    envs.reset()
    envs.call("load_level", level, level_id=7)
    outcomes(envs, [FORWARD])
    assert Level.from_tensor(unity.worlds["World_0"].tiles) == Level.flat()
    assert outcomes(envs, [FORWARD] * 5) == [(0, ""), (1, "terminated"), (0, ""), (0, ""), (1, "terminated")]
    assert Level.from_tensor(unity.worlds["World_0"].tiles) == level
    assert [episode.metrics.get("level_id") for episode in envs.pop_episodes()] == [None, 7]
    with pytest.raises(SimulatorError, match="9 cells a side, not 12"):
        envs.call("load_level", Level.flat(12))


def test_random_levels_change_with_each_episode_and_follow_the_seed(join):
    envs, seen = join(level="random", tile_table="published"), []
    for seed in (1, None, 1):
        envs.reset(seed=seed)
        seen += envs.get_attr("level")
    assert seen[0] == seen[2] != seen[1]


def test_a_tile_that_the_build_lacks_is_refused(join):
    with pytest.raises(InputError, match="the published tile table lacks"):
        join(level=Level.from_tensor([[[6, 0]]] * 81), tile_table="published")


def test_cell_lists_go_with_one_level_only(join):
    with pytest.raises(InputError, match="'agent_pos_space' names the cells of one level"):
        join(level="random", join={"agent_pos_space": [1, 2]})
    envs = join(level="flat", reset={"object_pos_space": [1, 2]})
    with pytest.raises(SimulatorError, match="'object_pos_space' names the cells of one level"):
        envs.call("load_level", 3)


def test_a_seed_as_text_uses_the_builds_table(join):
    assert join(level="3", tile_table="published").get_attr("level")[0] == Level.generate(3, table="published")


def test_a_forgotten_profile_is_suggested(join):
    with pytest.raises(SimulatorError, match=r"refused JoinWorld.*set profile=unity-tiles"):
        join()


def test_the_training_defaults_come_however_the_profile_is_chosen():
    def preset(**env_kwargs):
        return family_of(Config.parse({"env": "exec:game", "env_kwargs": env_kwargs})).name

    assert preset(level="flat") == preset(profile="Unity-Tiles") == preset(profile="unity-tiles") == "tile pixels"
    assert preset() == preset(profile="none", join={"agent_pos_space": [1]}) == ""


def test_a_served_world_has_one_agent(serve):
    with pytest.raises(InputError, match="cannot have agents=4"):
        serve(TILES, env_kwargs={"agents": 4})


def test_three_errors_give_one_and_the_world_is_freed(join, unity):
    with pytest.raises(SimulatorError, match="refused JoinWorld: Unsupported setting"):
        join(level="flat", join={"node_pairs": [1, 2]})
    assert not unity.worlds


@pytest.mark.parametrize(
    ("served", "asked", "local"),
    [
        ({"level": 3, "max_steps": 9}, {}, {"level": 3, "max_steps": 9}),
        ({"obs": "rays", "max_steps": 9}, {"jump": True}, {"obs": "rays", "max_steps": 9, "jump": True}),
        ({"max_steps": 2}, {"level": 4, "max_episode_steps": 9}, {"level": 4, "max_steps": 9}),
    ],
)
def test_the_served_tile_world_plays_as_the_local_one(serve, served, asked, local):
    name = serve(TILES, env_kwargs=served)
    with corral.make(name, seed=1, env_kwargs=asked) as remote, corral.make(TILES, seed=1, env_kwargs=local) as here:
        assert remote.single_action_space == here.single_action_space
        np.testing.assert_array_equal(remote.reset()[0], here.reset()[0], strict=True)
        for step in range(40):
            if step == 12:
                for envs in (remote, here):
                    envs.call("load_level", Level.generate(2, 6))
            actions = here.action_space.sample()
            np.testing.assert_equal(remote.step(actions)[:4], here.step(actions)[:4])


def test_a_client_of_the_game_drives_the_served_tile_world(serve, connect):
    stream = connect(serve(TILES, env_kwargs={"tile_table": "published"}))
    level, cells = Level.generate(3, table="published"), np.int32([40, 41])
    flat = {"seed": Level.flat().to_tensor()}
    joining = {"agent_pos_space": cells, "object_pos_space": cells, "max_steps": 2}
    adaptor, _ = dm_env_adaptor.create_and_join_world(stream, flat, joining)
    assert (set(adaptor.action_spec()), set(adaptor.observation_spec())) == (
        {"paddle", "jump"},
        {"RGBA_INTERLEAVED", "done"},
    )
    steps = [adaptor.reset(), *(adaptor.step({"paddle": [TURN], "jump": [0]}) for _ in range(2))]
    assert [(step.observation["done"], step.discount) for step in steps] == [(0, None), (0, 1), (1, 1)]
    dm_env_adaptor.create_world(stream, {"seed": level.to_tensor("published")})
    flat["seed"][10] = 14, 0
    with pytest.raises(DmEnvRpcError, match=r"Cell 10 \(row 1, column 1\) has tile id 14"):
        dm_env_adaptor.create_world(stream, flat)
