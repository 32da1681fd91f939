"""Cloning, and learning on from a clone."""

import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.algorithms import bc
from corral.algorithms.registry import build_policy
from corral.core.errors import InputError
from corral.data.demonstrations import Demonstration, Demonstrations
from corral.runs.storage.logs import read_progress

pytest.importorskip("minari")
SMALL = {"n_envs": 2, "net_arch": [32], "batch_size": 32, "backend": "inline", "verbose": False}
SEEN = np.linspace(-1, 1, 21, dtype=np.float32)[:, None]


class Mirror(gymnasium.Env):
    """The teacher answers a number between -1 and 1 with its negative, on a scale from 10 to 20."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(None)[0], {}

    def step(self, action):
        self.steps += 1
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), 1.0, False, self.steps > 20, {}


class Cue(Mirror):
    """Only the first observation says what to do, in all 40 steps."""

    action_space = spaces.Discrete(2)

    def step(self, action):
        observation = np.sign(super().step(action)[0]) * (self.steps == 1)
        self.cue = int(observation[0] > 0) if self.steps == 1 else self.cue
        return observation, float(action == self.cue), False, self.steps > 40, {}


def teach(observation):
    return 15 - 4 * observation


@pytest.fixture(autouse=True)
def short_cloning(monkeypatch):
    monkeypatch.setattr(bc, "_MOST_UPDATES", 5)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    corral.record(teach, Mirror, folder := tmp_path_factory.mktemp("demos"), episodes=10)
    return folder


def error_of(policy):
    return np.abs(policy.predict(SEEN)[0] - teach(SEEN)).mean()


def test_cloning_takes_no_env_step_and_ends_with_a_scored_policy(demos, tmp_path):
    with corral.Trainer(Mirror, "bc", demonstrations=demos, out=tmp_path, **SMALL) as trainer:
        assert trainer.learn(10).steps == 0
    assert error_of(corral.load(tmp_path)) < 0.1
    first, second = read_progress(tmp_path / "progress.csv")
    assert (first["cloning/gradient_steps"], second["eval/mean_reward"]) == (1000, 20)
    with corral.Trainer.resume(tmp_path, Mirror, verbose=False) as resumed:
        assert error_of(resumed.learn().policy) == error_of(trainer.policy)


def test_a_clone_that_ran_out_of_time_goes_on_and_then_starts_ppo(demos, tmp_path):
    with corral.Trainer(Mirror, "bc", demonstrations=demos, out=tmp_path, **SMALL) as trainer:
        assert trainer.learn(time=1e-6).stop_reason == "time limit"
    with corral.Trainer.resume(tmp_path, Mirror, verbose=False) as resumed:
        assert resumed.learn().stop_reason is None
    with corral.Trainer(Mirror, init_from=tmp_path, n_steps=16, total_steps=10_000, verbose=False) as trainer:
        assert (trainer.config.algo, trainer.config.normalizes_rewards) == ("ppo", True)
        assert error_of(trainer.learn(1).policy) == pytest.approx(error_of(corral.load(tmp_path)), abs=0.01)


def test_the_held_out_loss_stops_a_clone_of_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(bc, "_MOST_UPDATES", 200)
    corral.record("random", Mirror, tmp_path, episodes=2)
    with corral.Trainer(Mirror, "bc", demonstrations=tmp_path, held_out=0.5, verbose=False) as trainer:
        assert trainer.learn().policy.predict(SEEN)[0].std() < 1.5  # the actions' own is 2.9
        assert trainer._agent.algorithm.updates < 15


def test_a_memory_is_cloned_across_its_sequences(tmp_path):
    teacher = Cue()
    corral.record(lambda _: teacher.cue, teacher, tmp_path, episodes=20)
    settings = {**SMALL, "memory": "gru", "memory_size": 8, "batch_size": 128, "learning_rate": 0.01}
    with corral.Trainer(Cue, "bc", demonstrations=tmp_path, **settings) as trainer:
        assert trainer.learn().evaluate(6).mean == 40


def test_ppo_keeps_the_clone_while_its_critic_learns(demos):
    settings = {**SMALL, "n_steps": 16, "gamma": 0.9, "total_steps": 10_000, "normalize": "reward"}
    with corral.Trainer(Mirror, demonstrations=demos, **settings) as trainer:
        network = trainer.learn(32).policy.network
        cloned, critic = error_of(trainer.policy), network.value.weight.clone()
        assert error_of(trainer.learn(32).policy) == cloned < 0.1
        assert not network.value.weight.equal(critic)
        assert error_of(trainer.learn(32).policy) != cloned


@pytest.mark.parametrize("settings", [{"algo": "sac"}, {"algo": "td3"}, {"algo": "dqn", "action_grid": 21}])
def test_off_policy_minibatches_keep_the_demonstrations(demos, settings):
    replay = {"buffer_size": 30, "learning_starts": 10, "normalize": False, "n_steps": 1, "imitation_weight": 1.0}
    weights = []
    for kernels in (True, False):
        with corral.Trainer(Mirror, demonstrations=demos, kernels=kernels, **SMALL | replay | settings) as trainer:
            algorithm = trainer.learn(60)._agent.algorithm
            assert (algorithm.backend.fallback_reason is None) == kernels
            assert error_of(trainer.policy) < 0.8
            batch = next(algorithm.source.minibatches())
            actions = trainer.policy.coding(batch.actions)[0]
            is_taught = (actions - teach(batch.observations[""])).abs()[:, 0] <= (
                0.25 if algorithm.actions == "discrete" else 1e-4
            )
            assert batch.demonstrated.sum() == 8
            assert is_taught[batch.demonstrated > 0].all()
            weights.append(trainer.policy.predict(SEEN)[0])
    np.testing.assert_allclose(*weights, atol=0.5)


@pytest.mark.parametrize("settings", [{"n_steps": 8, "gamma": 0.9}, {"algo": "sac", "learning_starts": 10}])
def test_a_resume_equals_an_unbroken_run(tmp_path, settings):
    env = {"env": "corral/Racer-v0", "env_kwargs": {"obs": "lidar", "beams": 8}, "preset": False, "eval_every": 0}
    corral.record("random", env["env"], tmp_path / "demos", 2, env_kwargs=env["env_kwargs"], max_episode_steps=30)
    settings = {**SMALL, **env, **settings, "demonstrations": tmp_path / "demos", "total_steps": 1000}
    with corral.Trainer(out=tmp_path / "run", **settings) as unbroken:
        unbroken.learn(32)
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        unbroken.learn(64)
    with corral.Trainer.resume(tmp_path / "copy", verbose=False) as resumed:
        torch.testing.assert_close(resumed.learn(64).policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)


def test_someone_elses_run_reads_no_dataset_without_trust(tmp_path, monkeypatch):
    corral.record("random", "CartPole-v1", tmp_path / "demos", episodes=1)
    corral.Trainer("CartPole-v1", demonstrations=tmp_path / "demos", out=tmp_path / "run", **SMALL).close()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "stranger"))
    with pytest.raises(InputError, match="reads the dataset"):
        corral.Trainer.resume(tmp_path / "run")


def test_cloning_needs_demonstrations_and_allowed_actions():
    with pytest.raises(InputError, match="needs demonstrations=PATH"):
        corral.Trainer(Mirror, "bc", **SMALL)
    observed, acted = (
        spaces.Dict(x=Mirror.observation_space, action_mask=spaces.MultiBinary(2)),
        spaces.Discrete(2, start=5),
    )
    seen = {"x": np.zeros((3, 1), np.float32), "action_mask": np.array([[1, 1], [1, 0], [1, 1]])}
    shown = Demonstrations("it", observed, acted, [Demonstration(seen, {"": np.array([6, 6])}, np.zeros(2), True)])
    with pytest.raises(InputError, match="mask forbids the action of episode 0, step 1"):
        shown.check_fit(build_policy(observed, acted, {}))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.floats(0, 0.5))
def test_each_step_is_either_learned_from_or_held_out(lengths, share):
    numbers = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    episodes = [Demonstration({"": np.append(own, -1)}, {"": own}, own, True) for own in numbers]
    kept, held_out = Demonstrations("", None, None, episodes).split(share, np.random.default_rng(0))
    assert sorted(step for one in kept + held_out for step in one.rewards) == list(range(sum(lengths)))
    assert sum(one.steps for one in held_out) == int(share * sum(lengths))
    assert sum(one.terminated for one in kept + held_out) == len(lengths)
    assert all(np.array_equal(one.observations[""][:-1], one.actions[""]) for one in kept + held_out)
