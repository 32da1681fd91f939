import json
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence

import corral
from corral.core.errors import InputError
from corral.sims.tiles import Level, worlds
from corral.sims.tiles.env import TilesEnv, TilesVectorEnv
from corral.sims.tiles.moving import FORWARD, STAND
from tests.sims.tiles.scenes import EAST, PIT, TERRACE, WEST, level_of, staged

ENV = "corral/Tiles-v0"


def wander(envs, steps, seed=0):
    moves = np.random.default_rng(seed).choice([0, 0, 0, 2, 4, 5], (steps, envs.num_envs))
    return [envs.step(move) for move in moves]


def start_cells(info, size):
    return (info["pose"][:, 1].astype(int) * size + info["pose"][:, 0].astype(int)).tolist()


@pytest.mark.parametrize("kwargs", [{}, {"obs": "rays", "jump": True}])
def test_it_passes_gymnasiums_checker(kwargs):
    check_env(gymnasium.make(ENV, render_mode="rgb_array", **kwargs).unwrapped)


def test_a_single_env_plays_as_a_row_of_the_batch():
    envs, env = gymnasium.make_vec(ENV, 3, max_episode_steps=20), gymnasium.make(ENV, max_steps=20)
    np.testing.assert_array_equal(envs.reset(seed=5)[0][2], env.reset(seed=7)[0])
    for moves in np.random.default_rng(0).integers(7, size=(70, 3)):
        observations, *batch, batch_info = envs.step(moves)
        observation, *single, info = env.step(moves[2])
        assert single == [column[2] for column in batch]
        if "is_success" in info:
            np.testing.assert_array_equal(batch_info["final_obs"][2], observation)
            np.testing.assert_array_equal(batch_info["final_info"]["pose"][2], info["pose"])
            observation, _ = env.reset()
        np.testing.assert_array_equal(observations[2], observation)


@pytest.mark.parametrize(("obs", "count"), [("pixels", 25), ("rays", 300)])
def test_threads_change_nothing(monkeypatch, obs, count):
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(worlds, "available_cores", lambda cores=cores: cores)
        envs = TilesVectorEnv(count, obs=obs, agents=2, max_steps=10, size=5)
        envs.reset(seed=0)
        results.append([step[:4] for step in wander(envs, 25)])
        envs.close()
    assert all(step[0] in envs.observation_space for step in results[0])
    assert data_equivalence(*results, exact=True)


def test_food_terminates_and_time_truncates():
    envs, _ = staged(TERRACE, (3.7, 0.5, EAST), food=4, reach=0.5, max_steps=2)
    assert [column[0] for column in envs.step(np.array([FORWARD]))[1:4]] == [0, False, False]
    _, *ending, info = envs.step(np.array([FORWARD]))
    assert [column[0] for column in (*ending, info["final_info"]["is_success"])] == [1, True, False, True]
    assert info["final_info"]["pose"][0, 0] == pytest.approx(4.2)
    _, *ending, info = [envs.step(np.array([STAND])) for _ in range(2)][-1]
    assert [column[0] for column in (*ending, info["final_info"]["is_success"])] == [0, False, True, False]


def test_food_on_a_ledge_is_out_of_reach_from_below():
    assert staged(TERRACE, (2.8, 0.5, EAST), food=3, reach=2)[0].step(np.array([STAND]))[1] == 0


def test_one_agent_eats_and_all_of_its_world_start_again():
    envs, _ = staged(TERRACE, (0.5, 4.5, EAST), (1.2, 0.5, WEST), reach=0.5)
    _, rewards, terminated, _, info = envs.step(np.array([FORWARD, FORWARD]))
    assert (rewards.tolist(), terminated.tolist()) == ([0, 1], [True, True])
    assert info["final_info"]["is_success"].tolist() == [False, True]

    envs = TilesVectorEnv(7, agents=3, obs="rays")
    cells, levels = start_cells(envs.reset(seed=0)[1], 9), envs.get_attr("level")
    assert [levels.index(level) for level in levels] == [0, 0, 0, 3, 3, 3, 6]
    assert len(set(cells[:3])) == 3
    with pytest.raises(InputError, match="reset together"):
        envs.reset(options={"reset_mask": np.arange(7) < 2})
    envs.reset(options={"reset_mask": np.arange(7) < 3})
    assert [old == new for old, new in zip(levels, envs.get_attr("level"), strict=True)] == [False] * 3 + [True] * 4


@pytest.mark.parametrize("level", ["flat", "random", 11])
def test_starts_are_in_the_largest_region_and_far_from_the_food(level):
    envs = TilesVectorEnv(100, level, obs="rays")
    info = envs.reset(seed=0)[1]
    for found, start, food in zip(envs.get_attr("level"), start_cells(info, 9), info["food"], strict=True):
        assert {start, food} <= set(found.largest_region())
        assert np.hypot(start % 9 - food % 9, start // 9 - food // 9) >= 3
    assert len(set(envs.get_attr("level"))) == (100 if level == "random" else 1)
    assert len(set(info["food"])) > 20


def test_listed_cells_are_used_where_there_is_a_way():
    info = TilesVectorEnv(50, PIT, starts=[0, 4, 12], foods=np.array([20, 24]), obs="rays").reset(seed=0)[1]
    assert (set(start_cells(info, 5)), set(info["food"])) == ({0, 4}, {20, 24})
    info = TilesVectorEnv(20, PIT, starts=[10, 11], foods=12, obs="rays").reset(seed=0)[1]
    assert set(start_cells(info, 5)) == {10}  # none is far enough, so the farthest

    chequers = level_of(*["12121", "21212"] * 2, "12121")  # no two cells reach each other
    info = TilesVectorEnv(20, chequers, obs="rays").reset(seed=0)[1]
    assert all(
        chequers.shortest_path(*pair).length == 1 for pair in zip(start_cells(info, 5), info["food"], strict=True)
    )


def test_every_way_to_name_a_level(tmp_path):
    level = Level.generate(7, 6)
    level.save(tmp_path / "a.json")
    for name in (
        7,
        "7",
        np.int64(7),
        level,
        level.to_data(),
        level.to_tensor(),
        tmp_path / "a.json",
        f"{tmp_path}/a.json",
    ):
        env = TilesEnv(name, size=6, obs="rays")
        env.reset()
        assert env.level == level


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_loaded_level_starts_with_the_next_episode_and_names_itself(backend):
    with corral.make(ENV, 3, backend=backend, env_kwargs={"level": "flat", "obs": "rays", "max_steps": 2}) as envs:
        envs.reset_in_place()
        envs.call("load_level", TERRACE, starts=[2], foods=[3], level_id=41, indices=[1])
        assert envs.get_attr("level") == (Level.flat(),) * 3
        envs.buffers.actions[0][:] = STAND
        for _ in range(4):
            envs.step_in_place()
        assert envs.get_attr("level") == (Level.flat(), TERRACE, Level.flat())
        assert envs.get_attr("level_id") == (None, 41, None)
        in_place = envs.pop_episodes()
        assert [episode.metrics.get("level_id") for episode in in_place] == [None] * 4 + [41, None]
        assert in_place[4].metrics == {"is_success": 0, "level_id": 41, "route_length": 7, "route_ramps": 1}

        for _ in range(2):
            envs.step(np.full(3, STAND))
        by_step = envs.pop_episodes()
        assert (by_step[1], "level_id" in by_step[0].metrics) == (in_place[4], False)


def test_a_refused_level_leaves_the_old_one():
    env = TilesEnv(TERRACE, obs="rays")
    with pytest.raises(InputError, match="No cell of foods can be reached"):
        env.load_level(PIT, starts=[12])
    env.reset()
    assert env.level == TERRACE


def test_state_and_pickles_continue_bit_for_bit():
    envs, other = (TilesVectorEnv(4, obs="rays", max_steps=8) for _ in range(2))
    envs.reset(seed=0)
    wander(envs, 5)
    envs.call_envs([0], "load_level", TERRACE, level_id=3)
    state, copy = envs.get_state(), pickle.loads(pickle.dumps(envs))
    expected = [step[:4] for step in wander(envs, 30, seed=1)]
    other.set_state(state)
    for restored in (other, copy):
        assert data_equivalence([step[:4] for step in wander(restored, 30, seed=1)], expected, exact=True)
        assert restored.get_attr("level_id") == (3, None, None, None)

    for name, value in {"world/tiles": 86, "plan/size": 33, "world/food": 81, "agent/x": 9, "agent/z": np.nan}.items():
        with pytest.raises(InputError, match=f"{name}' is out of range"):
            other.set_state({**state, name: np.full_like(state[name], value)})
    with pytest.raises(InputError, match="another env"):
        TilesEnv().set_state(state)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"level": "flta"}, "Did you mean 'flat'"),
        ({"level": "missing.json"}, "Cannot read the level missing.json"),
        ({"level": -1}, "seed must be a whole number"),
        ({"level": 1.5}, "A level is 'flat'"),
        ({"levle": 1}, "Did you mean 'level'"),
        ({"size": 33}, "size=33"),
        ({"obs": "lidar"}, "'pixels' or 'rays'"),
        ({"move": float("nan")}, "move=nan"),
        ({"starts": [1]}, "cannot go with level='random'"),
        ({"level": "flat", "starts": [81]}, "starts must be a whole number from 0 to 80"),
        ({"level": "flat", "foods": []}, "foods lists no cell"),
        ({"level": "flat", "starts": 3, "foods": 3}, "another cell"),
        ({"num_envs": 0}, "num_envs"),
        ({"num_envs": 4096, "resolution": 1024}, "pixels"),
        ({"render_mode": "human"}, "render_mode"),
    ],
)
def test_a_bad_argument_is_named(kwargs, message):
    with pytest.raises(InputError, match=message):
        TilesVectorEnv(**kwargs)


def test_bad_calls_are_named():
    env = TilesEnv(obs="rays")
    with pytest.raises(ResetNeeded):
        env.step(0)
    env.reset()
    for action in (7, -2, 0.5, [0, 0], None):
        with pytest.raises(InputError, match=r"A move is|Actions must be"):
            env.step(action)
    with pytest.raises(InputError, match="load_level"):
        env.reset(options={"level": 2})


def test_a_level_file_keeps_its_start_and_food_as_its_data_does(tmp_path):
    data = {**Level.flat().to_data(), "start": 10, "food": 70}
    (tmp_path / "task.json").write_text(json.dumps(data))
    for level in (data, tmp_path / "task.json"):
        info = gymnasium.make("corral/Tiles-v0", level=level, obs="rays").reset(seed=0)[1]
        assert (info["pose"][:2].tolist(), info["food"]) == ([1.5, 1.5], 70)
