"""Stray values, large offsets and tiny scales."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.algorithms.rewards import RewardScaler
from corral.nn.origins import add_origins, choose_origins, subtract_origins, write_distances
from corral.nn.statistics import RobustMoments, RunningMoments
from tests.tasks import Sign, sign_score, sign_trainer

ALGORITHMS = ("ppo", "dqn", "sac")


def observe(moments, batches):
    for batch in batches:
        moments.observe(np.asarray(batch, np.float32), np.ones(len(batch), bool))
    return moments


@given(
    st.sampled_from([1e6, -1e30, 3e38, np.inf]),
    st.sampled_from([1e-8, 1, 1e3]),
    st.sampled_from([1, 4, 256]),
    st.sampled_from([0, 31, 32, 1000]),
)
def test_no_single_value_spoils_the_moments(stray, scale, batch, position):
    values = np.random.default_rng(0).normal(0, scale, (1056, 1))
    values[position] = stray
    moments = observe(RobustMoments(1), [values[:32], *values[32:].reshape(-1, batch, 1)])
    assert abs(float(moments.mean)) < 0.2 * scale
    assert 0.5 < float(moments.scale()) * scale < 1.1


def test_a_fault_in_every_env_or_now_and_then_does_not_either():
    values = np.random.default_rng(0).normal(size=(40, 512, 1))
    values[0, :16] = values[4::4, 7] = 1e6
    assert float(observe(RobustMoments(1), values).scale()) > 0.3


def test_ordinary_columns_get_the_exact_moments():
    generator, shape = np.random.default_rng(0), (20, 256)
    late_flag = (generator.random(shape) < 0.01) * (np.arange(20) > 10)[:, None]
    drifting = generator.normal(size=shape) * 1.3 ** np.arange(20)[:, None]
    batches = np.stack([generator.normal(5, 2, shape), generator.exponential(size=shape), late_flag, drifting], -1)
    robust, exact = observe(RobustMoments(4), batches), observe(RunningMoments(4), batches)
    assert torch.equal(robust.mean, exact.mean)
    assert torch.equal(robust.scale(), exact.scale())


@pytest.mark.parametrize("kind", ["heavy tails", "mostly at rest", "a new scale"])
def test_large_values_that_belong_to_a_column_are_followed(kind):
    generator, shape = np.random.default_rng(0), (40, 512, 1)
    values = generator.normal(size=shape)
    if kind == "heavy tails":
        values = generator.standard_t(2.5, shape)
    elif kind == "mostly at rest":
        values *= np.where(generator.random(shape) < 0.005, 1, 1e-9)
    else:
        values[20:] *= 1e5
    ratio = observe(RobustMoments(1), values).scale() / observe(RunningMoments(1), values).scale()
    assert 0.9 < float(ratio) < 1.5


def test_a_large_reward_counts_in_full_once_it_recurs():
    scaler = RewardScaler(1, 0.99)
    scaler.observe_sizes(np.array([-1, 1, -2, 2, 2, 2, 1e30]))
    assert scaler.raw_limit() == 20
    scaler.observe_sizes(np.full(3, 1000))
    assert scaler.raw_limit() >= 1000


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    ("stray", "at", "dtype"), [(1e6, 0, np.float32), (-3e38, 300, np.float32), (1e300, 60, np.float64)]
)
def test_one_stray_observation_and_one_stray_reward_do_not_spoil_a_run(algo, stray, at, dtype):
    class Faulty(Sign):
        shown = paid = -1

        def show(self):
            Faulty.shown += 1
            return np.array([stray], dtype) if Faulty.shown == at else super().show()

        def pay(self, action):
            Faulty.paid += 1
            return stray if Faulty.paid == at + 150 else super().pay(action)

    with sign_trainer(lambda: Faulty(algo, dtype=dtype), algo) as trainer:
        assert min(Faulty.shown, Faulty.paid - 150) > at
        assert sign_score(trainer.policy, Sign(algo, dtype=dtype)) > 18


def test_a_stray_reward_does_not_spoil_ppo_on_raw_rewards():
    class Faulty(Sign):
        paid = 0

        def pay(self, action):
            Faulty.paid += 1
            return 1e30 if Faulty.paid == 200 else super().pay(action)

    with sign_trainer(Faulty, normalize="obs") as trainer:
        assert sign_score(trainer.policy, Sign()) > 18


def test_tiny_rewards_are_scaled_up():
    with sign_trainer(lambda: gymnasium.wrappers.TransformReward(Sign(), lambda reward: 1e-9 * reward)) as trainer:
        assert sign_score(trainer.policy, Sign()) > 18


@pytest.mark.parametrize(
    ("algo", "units"),
    [
        *((algo, {"dtype": np.float64, "offset": 1e8}) for algo in ALGORITHMS),
        ("ppo", {"dtype": np.int64, "offset": 1_700_000_000_000_000_000, "scale": 30}),
        ("ppo", {"dtype": np.float64, "offset": 1.0, "scale": 1e-9}),
        ("dqn", {"dtype": np.float32, "scale": 1e-8}),
    ],
)
def test_a_signal_is_learned_in_any_units(algo, units, tmp_path):
    with sign_trainer(lambda: Sign(algo, **units), algo, frame_stack=2) as trainer:
        policy = corral.load(trainer.save(tmp_path / "policy.safetensors"))
    assert sign_score(policy, Sign(algo, **units)) > 18
    assert corral.evaluate(policy, lambda: Sign(algo, **units)).mean > 18


def test_origins_hold_in_a_dict_after_a_resume_and_in_the_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    space = spaces.Dict(kind=spaces.Discrete(2), time=Sign(dtype=np.float64).observation_space)

    def build():
        env = Sign(dtype=np.float64, offset=1e8)
        return gymnasium.wrappers.TransformObservation(env, lambda time: {"kind": 1, "time": time}, space)

    sign_trainer(build, out=tmp_path).close()
    with corral.Trainer.resume(tmp_path, build, verbose=False) as trainer:
        policy = trainer.learn(256).policy
    session = onnxruntime.InferenceSession(corral.export_onnx(policy, tmp_path / "policy.onnx"))
    times = np.array([[1e8 - 0.5], [1e8 + 0.5], [1e300]])
    (actions,) = session.run(None, {"observation.kind": np.ones(3, np.int64), "observation.time": times})
    assert actions.tolist() == policy.predict({"kind": [1, 1, 1], "time": times})[0].tolist() == [0, 1, 1]


def test_a_float32_env_inherits_what_a_float64_one_learned(tmp_path):
    with sign_trainer(lambda: Sign(dtype=np.float64, offset=1e4)) as trainer:
        parent = trainer.save(tmp_path / "parent.safetensors")
    with corral.Trainer(lambda: Sign(offset=1e4), init_from=str(parent), n_envs=1, verbose=False) as child:
        assert sign_score(child.policy, Sign(offset=1e4)) > 18


def test_hindsight_gets_distant_goals_as_the_env_gave_them():
    class Walk(gymnasium.Env):
        goal = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
        action_space = spaces.Discrete(2)

        def show(self):
            return {"achieved_goal": np.array([self.place]), "desired_goal": np.array([1e9 + 2.5])}

        def reset(self, *, seed=None, options=None):
            self.place, self.steps = 1e9, 0
            return self.show(), {}

        def step(self, action):
            self.place, self.steps = self.place + action - 0.5, self.steps + 1
            return self.show(), -abs(self.place - 1e9 - 2.5), False, self.steps == 6, {}

        def compute_reward(self, achieved, desired, info):
            goals.update(np.ravel(desired) - 1e9)
            return -np.abs(achieved - desired).sum(-1)

    goals = set()
    with corral.Trainer(Walk, "dqn", hindsight="future", learning_starts=40, eval_every=0, verbose=False) as trainer:
        trainer.learn(80)
    assert {-0.5, 0.5, 2.5} <= goals <= set(np.arange(-3, 3.5, 0.5))


@given(st.integers(-(2**61), 2**61), st.sampled_from([np.int64, np.float64]))
def test_both_ways_to_frames_keep_small_differences(offset, dtype):
    values = (offset + np.arange(40).reshape(-1, 1)).astype(dtype)
    origins, frames = choose_origins(values), np.zeros((40, 1), np.float32)
    write_distances(frames, values, origins)
    assert np.array_equal(frames, subtract_origins(torch.from_numpy(values), torch.from_numpy(origins)))
    assert np.array_equal(add_origins(frames, origins, values.dtype), values)
