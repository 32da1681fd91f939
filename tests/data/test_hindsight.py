"""Hindsight against goal envs whose rewards are and are not those of their `compute_reward`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import corral
from corral.core.errors import CorralError, InputError, SimulatorError
from corral.data.step_infos import decode_infos, encode_info, join_infos, split_infos
from tests.tasks import BitFlipping, drawn_from_replay, replaying


class Line(gymnasium.Env):
    """Steps of 0.1 in float64 towards a goal that counts from 0.1 away, so rounding decides many rewards."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (1,), np.float64) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, quirk=None):
        self.quirk, self.total = quirk, 0

    def compute_reward(self, achieved, desired, info):
        reward = (
            np.linalg.norm(achieved - desired, axis=-1) <= (0.05 if self.quirk in ("unpaid", "crash") else 0.1)
        ) - 1.0
        if self.quirk == "reads info":
            return reward - info["effort"][0]
        return reward - info.get("effort", [0])[0] if self.quirk == "may read info" else reward

    def action_masks(self):
        return [True, self.place[0] < 0.5]

    def _observe(self):
        return {"observation": self.place.copy(), "achieved_goal": self.place.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.steps = np.zeros(1), self.np_random.choice([-0.3, 0.3, 0.4], 1), 0
        return self._observe(), {"effort": np.float32([99])}

    def step(self, action):
        self.place += 0.1 if action else -0.1
        self.steps, self.total = self.steps + 1, self.total + 1
        info = {"effort": np.float32([2 + action]), "simulator": object}
        reward = self.compute_reward(self.place, self.goal, info)
        success, crash = reward == 0, self.quirk == "crash" and self.place[0] < -0.15
        if success and self.quirk == "new goal":
            self.goal, success = self.goal + 0.5, False
        extra = {"bonus": 5 * success, "unpaid": -1 * success, "late": self.total == 150, "crash": -5 * crash}
        extra["time-out"] = -(self.steps == 12)
        return self._observe(), reward + extra.get(self.quirk, 0), success or crash, self.steps == 12, info


def drawn(trainer):
    """The achieved goal after each row's step, its desired goal, and the batch."""
    algorithm = trainer._agent.algorithm
    batch, hindsight = drawn_from_replay(trainer, 100).drawn, algorithm.hindsight
    later = batch.frames[0][-1, batch.rows :]
    return later[:, hindsight.achieved.columns][:, 0], later[:, hindsight.desired.columns][:, 0], batch


@pytest.mark.parametrize("quirk", ["bonus", "unpaid", "late", "time-out", "may read info"])
def test_a_step_that_compute_reward_does_not_account_for_is_an_error(quirk):
    trainer = replaying(lambda: Line(quirk), "dqn", hindsight="future")
    with trainer, pytest.raises(SimulatorError, match=r"A step paid .* but compute_reward gives"):
        trainer.learn(400)


@pytest.mark.parametrize("factor", [10, 0.5, 1.01])
def test_so_is_a_wrapper_that_changes_rewards(factor):
    env = gymnasium.wrappers.TransformReward(BitFlipping(5), lambda reward: factor * reward)
    trainer = replaying(env, "dqn", hindsight="future", normalize=True, n_envs=1)
    with trainer, pytest.raises(SimulatorError, match="Does a wrapper change rewards"):
        trainer.learn(24)


@pytest.mark.parametrize("quirk", [None, "new goal"])
def test_rounding_and_a_goal_that_moves_on_are_no_disagreement(quirk):
    with replaying(lambda: Line(quirk), "dqn", hindsight="future") as trainer:
        assert trainer.learn(600).steps == 600


def test_the_penalty_for_a_crash_holds_under_any_goal():
    with replaying(lambda: Line("crash"), "dqn", hindsight="final") as trainer:
        achieved, desired, batch = drawn(trainer.learn(600))
    crashes = achieved < -0.15
    assert set(batch.rewards[crashes & (achieved == desired)]) == {-5}
    assert set(batch.rewards[~crashes]) == {0, -1}


def test_highway_envs_parking_trains_through_its_crashes():
    pytest.importorskip("highway_env")
    kwargs = {"config": {"action": {"type": "ContinuousAction", "acceleration_range": (4, 5)}}}
    with replaying("highway_env:parking-v0", "sac", hindsight="future", n_envs=1, env_kwargs=kwargs) as trainer:
        assert trainer.learn(80)._agent.algorithm.replay.ring.rewards.min() < -5


def test_goals_are_found_under_an_action_mask():
    with replaying(Line, "dqn", hindsight="future", action_mask="env") as trainer:
        achieved, desired, batch = drawn(trainer.learn(300))
    assert achieved.max() < 0.65
    assert (batch.rewards[achieved == desired] == 0).all()
    assert (achieved == desired).mean() > 0.1


def test_a_compute_reward_that_reads_info_names_the_setting():
    trainer = replaying(lambda: Line("reads info"), "dqn", hindsight="future")
    with trainer, pytest.raises(CorralError, match="set copy_info_dict=true"):
        trainer.learn(2)


def reading_info():
    return Line("reads info")


def batch_reading_info(num_envs):
    return SyncVectorEnv([reading_info] * num_envs)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (reading_info, {"train_freq": 5, "frame_stack": 2}),
        (reading_info, {"backend": "process"}),
        (batch_reading_info, {}),
    ],
)
def test_copied_infos_reach_relabelled_rows_also_after_a_resume(tmp_path, env, settings):
    settings = {"hindsight": "future", "copy_info_dict": True, "buffer_size": 90, "out": tmp_path, **settings}
    with replaying(env, "dqn", gradient_steps=0, **settings) as trainer:
        trainer.learn(140)
    with corral.Trainer.resume(tmp_path, env, verbose=False, buffer_size=70, backend="inline") as trainer:
        achieved, desired, batch = drawn(trainer)
    efforts, distances = 2 + batch.actions[:, 0], np.abs(achieved - desired)
    assert (batch.rewards == -efforts)[distances < 0.05].all()
    assert (batch.rewards == -efforts - 1)[distances > 0.15].all()
    assert (distances < 0.05).any()


def test_a_replay_without_infos_cannot_start_to_copy_them(tmp_path):
    with replaying(Line, "dqn", hindsight="future", out=tmp_path) as trainer:
        trainer.learn(10)
    with pytest.raises(InputError, match="has no infos"):
        corral.Trainer.resume(tmp_path, Line, copy_info_dict=True)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | arrays.arrays(st.sampled_from([bool, np.int8, np.float32, np.float64]), arrays.array_shapes(max_side=2)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.text(max_size=4), VALUES, max_size=3), min_size=1, max_size=3))
def test_infos_survive_a_checkpoint(infos):
    stored = join_infos(np.array([encode_info(info) for info in infos], object))
    np.testing.assert_equal(decode_infos(split_infos(stored)), infos)
