"""`corral/Race-v0`, and the solo racer's scripted opponents."""

import numpy as np
import pytest

import corral
from corral.core.errors import InputError
from corral.envs.multi_agent.joint import ACTS, REWARD, TERMINATED, TRUNCATED
from corral.sims.racer.env import RacerVectorEnv
from corral.sims.racer.race import RaceVectorEnv
from corral.sims.racer.rendering import OBSTACLE

ONLY_PENALTIES = {"progress_reward": 0, "wall_penalty": 0}


def in_line(races, gap):
    """Put car 1 straight ahead of car 0."""
    races.reset(seed=0)
    behind, ahead = races._batch.cars[:2]
    ahead["x"], ahead["y"] = (
        behind["x"] + gap * np.cos(behind["heading"]),
        behind["y"] + gap * np.sin(behind["heading"]),
    )
    ahead["heading"] = behind["heading"]


@pytest.mark.parametrize("cars", [2, 3, 8])
def test_pettingzoos_api(cars):
    pytest.importorskip("pettingzoo.test").parallel_api_test(corral.RaceEnv(cars=cars, action_repeat=4), 300)


def test_a_race_does_not_depend_on_its_batch():
    alone, batch = RaceVectorEnv(1, cars=3, max_steps=30), RaceVectorEnv(40, cars=3, max_steps=30)
    alone.reset(seed=37)
    batch.reset(seed=0)
    batch.action_space.seed(0)
    for _ in range(100):
        actions = batch.action_space.sample()
        ours, theirs = batch.step(actions)[0], alone.step([own[37:38] for own in actions])[0]
        np.testing.assert_array_equal(ours["status"][37], theirs["status"][0])
        np.testing.assert_array_equal(ours["agents"][2]["scan"][37], theirs["agents"][2]["scan"][0])


def test_the_lidar_sees_the_car_ahead_and_the_rammer_pays_most():
    races = RaceVectorEnv(1, beams=109, lidar_offset=0.1, **ONLY_PENALTIES)
    in_line(races, 1.2)
    assert races.step(np.zeros((2, 1, 2)))[0]["agents"][0]["scan"][0, 54] == pytest.approx(1.2 - 0.1 - 0.29, abs=1e-3)
    info = next(info for _ in range(200) if (info := races.step([[[0, 2]], [[0, 0]]])[4]))
    status, metrics = info["final_obs"][0]["status"], info["final_info"]["episode_metrics"]
    assert status[:, [REWARD, TERMINATED]].tolist() == [[-100, 1], [-50, 1]]
    assert [metrics[f"car_{car}/{name}"][0] for name in ("contact", "is_success") for car in (0, 1)] == [1, 1, 0, 0]


def test_a_crashed_car_leaves_the_track_and_the_other_wins():
    races = RaceVectorEnv(1, beams=109, max_steps=150, **ONLY_PENALTIES)
    in_line(races, 1.2)
    statuses = []
    while not (step := races.step([[[0, 0]], [[0.3, 5]]]))[4]:
        statuses.append(step[0]["status"][0])
    statuses = np.array(statuses)
    assert statuses[:, 1, [REWARD, TERMINATED]].sum(axis=0).tolist() == [-100, 1]
    assert statuses[-1, :, ACTS].tolist() == [1, 0]
    assert step[4]["final_obs"][0]["status"][:, TRUNCATED].tolist() == [1, 0]
    assert step[4]["final_info"]["episode_metrics"]["car_0/is_success"][0] == 1


def test_the_grid_is_clear_and_either_car_may_lead():
    races = RaceVectorEnv(50, cars=8, circuits=4, render_mode="rgb_array")
    races.reset(seed=0)
    assert races.step(np.zeros((8, 50, 2)))[0]["status"][..., ACTS].all()
    assert len(set(races._batch.cars["progress"].reshape(50, 8).argmax(axis=1))) == 8
    assert (races.render_envs([0])[0][:, :600] == OBSTACLE).all(axis=2).sum() > 50


def test_scripted_opponents_drive_at_their_speed_and_wait_behind_a_standing_car():
    envs = RacerVectorEnv(8, obs="lidar", opponents=2, opponent_speed=2, action_repeat=30)
    envs.reset(seed=0)
    places = []
    for _ in range(round(envs.track_length) + 20):
        assert not envs.step(np.zeros((8, 2)))[2].any()
        places.append(envs.get_state()["obstacles"][..., :2])
    speeds = np.linalg.norm(np.diff(places, axis=0), axis=-1) / 0.5
    assert np.median(speeds[2:10]) == pytest.approx(2, abs=0.1)
    assert speeds[-1].max() < 0.01


def test_a_time_trial_policy_enters_a_race_and_the_winner_exports(tmp_path):
    settings = {"n_envs": 4, "n_steps": 8, "eval_episodes": 2, "verbose": False}
    with corral.Trainer("corral/Racer-v0", env_kwargs={"obs": "lidar", "map": 0}, **settings) as solo:
        solo.learn(1)
    with corral.Trainer("corral/Race-v0", env_kwargs={"map": 0, "max_steps": 20}, **settings) as race:
        race.learn(64)
    for own, other in (solo, race), (race, solo):
        metrics = corral.evaluate(own.policy, against=other.policy, episodes=4).metrics
        assert metrics["win_rate"] + metrics["draw_rate"] + metrics["loss_rate"] == 1
    pytest.importorskip("onnxscript")
    from corral.integrations.ros.export import export_ros

    assert export_ros(race.policy, tmp_path / "winner") == "winner"


@pytest.mark.parametrize(("arguments", "message"), [({"cars": 9}, "from 2 to 8"), ({"obstacles": 1}, "neither")])
def test_bad_races_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        RaceVectorEnv(**arguments)
