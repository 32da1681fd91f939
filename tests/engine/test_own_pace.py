"""Envs that step at their own pace give what lock-step gives, and wait for no other."""

import copy
import dataclasses
import math
import os
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.core.errors import InputError, SimulatorError
from corral.data import pacing
from corral.data.actors import GraphActor
from corral.data.collector import RolloutAbandonedError
from corral.envs import resolve
from corral.envs.engine.sources import Source
from corral.integrations.ray.fragments import Fragment
from tests.engine.toys import Faulty, Relay
from tests.envs import Counter, RandomWalk
from tests.tasks import FewLegal, Sampler, fill, trainer_for, weights

VECTOR, CHOICE = spaces.Box(-1, 1, (5,)), spaces.Discrete(3)


class Erratic(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(os.urandom(1)[0] % 4 * 1e-3)  # no seed reaches this
        return self.env.step(action)


@pytest.fixture
def use_threads(monkeypatch):
    """From its call on, envs get a thread each, as those over dm_env_rpc do, and never go back to lock-step."""

    def use(patches=monkeypatch):
        patches.setattr(resolve, "Source", lambda *fields: dataclasses.replace(Source(*fields), remote=True))
        patches.setattr(pacing, "is_slow", lambda *_: True)

    return use


def seeing(space, actions=CHOICE):
    return lambda: Sampler(copy.deepcopy(space), actions)  # it seeds the space, which threads must not share


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


CASES = {
    "stack": (seeing(spaces.Dict(x=VECTOR, gear=CHOICE), VECTOR), {"frame_stack": 3, "layer_norm": True}),
    "autograd": (seeing(VECTOR, VECTOR), {"kernels": False, "use_sde": True, "sde_sample_freq": 4}),
    "memory": (seeing(VECTOR), {"memory": "lstm", "memory_size": 8, "sequence_length": 4}),
    "memory in PyTorch": (seeing(VECTOR), {"memory": "gru", "memory_size": 8, "sequence_length": 4, "kernels": False}),
    "graph": (seeing(VECTOR), {"frame_stack": 2}),
    "masks": (partial(FewLegal, 6), {}),
    "images": (seeing(image(12, 12, 3)), {"frame_stack": 2}),
    "small resized images": (seeing(image(20, 20, 3)), {"resize": (9, 9), "grayscale": True, "encoder": "mlp"}),
    "large resized images": (seeing(image(110, 110, 3)), {"resize": (9, 9), "encoder": "mlp"}),
    "replay": (seeing(VECTOR), {"algo": "dqn", "n_steps": 1, "train_freq": 8, "learning_starts": 16, "net_arch": [16]}),
    "restarts": (partial(Faulty, at=9), {"max_restarts": 100}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_order_of_arrival_changes_no_bit(case, use_threads):
    build, settings = CASES[case]

    def run(env):
        if case == "replay":
            trainer = corral.Trainer(env, n_envs=5, backend="inline", verbose=False, eval_every=0, **settings)
        else:
            trainer = trainer_for(env, n_envs=5, n_epochs=1, **settings)
        with trainer:
            if case == "graph":
                trainer._agent.collector.actor = GraphActor(trainer.policy, 5, False)
            trainer.learn(80)
            arrays = Fragment.of(fill(trainer))
            return trainer.plan, weights(trainer), trainer.envs.pop_episodes(), [*arrays.arrays, *arrays.finals]

    plan, expected_weights, expected_episodes, expected = run(build)
    assert "own pace" not in plan
    use_threads()
    plan, found_weights, episodes, found = run(lambda: Erratic(build()))
    assert "each env steps at its own pace" in plan
    assert torch.equal(found_weights, expected_weights)
    assert episodes == expected_episodes
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("backend", ["threads", "process"])
def test_a_slow_step_delays_only_its_own_env(backend, use_threads, tmp_path):
    settings = {"backend": "process", "workers": 2} if backend == "process" else use_threads() or {}
    builds = [partial(Relay, index, tmp_path / "baton") for index in range(2)]
    with trainer_for(builds, n_envs=2, normalize=False, **settings) as trainer:
        assert (np.arange(17) % 3 == fill(trainer).frames[0][..., 0].T).all()
        assert [episode.env for episode in trainer.envs.pop_episodes()] == [0, 1] * 5


def test_a_worker_that_hangs_or_dies_costs_only_its_own_step(tmp_path):
    builds = [partial(Faulty, fault, at, marker=tmp_path / fault) for fault, at in [("hang", 2), ("kill", 5)]]
    options = {"workers": 3, "step_timeout": 2, "max_restarts": 2, "backend": "process", "normalize": False}
    with trainer_for([*builds, partial(Counter, 1000)], n_envs=3, **options) as trainer:
        assert np.argwhere(~fill(trainer).valid).tolist() == [[1, 0], [4, 1]]


OVERLAP = {"overlap": True, "n_steps": 8, "n_epochs": 1, "learning_rate": 0.01, "total_steps": 320}


@pytest.mark.parametrize("case", ["memory", "images"])
def test_a_head_start_changes_no_bit(case, use_threads):
    build, settings = CASES[case]

    def run(env):
        with trainer_for(env, **OVERLAP, **settings) as trainer:
            trainer.learn(224).envs.get_attr("spec")  # a call stops the envs in the middle of a rollout
            return trainer.learn(96)._agent.rounds.describe(), weights(trainer), list(trainer.progress.recent)

    _, expected_weights, expected_episodes = run(build)
    use_threads()
    plan, found_weights, episodes = run(lambda: Erratic(build()))
    assert "begin the next" in plan
    assert torch.equal(found_weights, expected_weights)
    assert episodes == expected_episodes


def test_a_slow_step_at_the_end_of_a_rollout_delays_only_its_own_env(use_threads, tmp_path):
    use_threads()
    builds = [partial(Relay, index, tmp_path / "baton", at=5 * 8, lead=4) for index in range(2)]
    with trainer_for(builds, n_envs=2, normalize=False, batch_size=16, **OVERLAP) as trainer:
        assert trainer.learn(5 * 16).envs.get_attr("lifetime") == (44, 44)


def test_a_head_start_survives_a_resume_in_lock_step(use_threads, monkeypatch, tmp_path):
    with trainer_for(RandomWalk, **OVERLAP) as straight:
        straight.learn(320)
    with monkeypatch.context() as patches:
        use_threads(patches)
        with trainer_for(RandomWalk, out=tmp_path, **OVERLAP) as first:
            assert "head.valid" in first.learn(224)._agent.collector.state()
    with corral.Trainer.resume(tmp_path, verbose=False) as second:
        assert torch.equal(weights(second.learn(96)), weights(straight))
        assert second.progress.recent == straight.progress.recent


def test_a_fault_between_rollouts_is_raised_by_the_next(use_threads, monkeypatch):
    use_threads()
    has_returned, fail = threading.Event(), Faulty.fail
    monkeypatch.setattr(Faulty, "fail", lambda env: has_returned.wait(60) and fail(env))  # not while the other steps
    builds = [Counter, partial(Faulty, at=5 * 8 + 4)]
    with trainer_for(builds, n_envs=2, normalize=False, batch_size=16, **OVERLAP) as trainer:
        trainer.learn(5 * 16)
        has_returned.set()
        trainer.envs.get_attr("count")
        with pytest.raises(SimulatorError, match="stalled"):
            trainer.learn(16)


def test_the_tail_is_estimated_from_stalls_and_not_from_jitter(use_threads):
    use_threads()
    with trainer_for(Counter, n_envs=16) as trainer:
        pace, random = trainer._agent.collector.pace, np.random.default_rng(0)
        durations = np.where(random.random((200, 128, 16)) < 0.05, 0.05, 0.002)
        pace._arrivals, totals = durations[0].cumsum(0), durations.sum(1)
        assert pace.tail_seconds() == pytest.approx(totals.max(1).mean() - totals.mean(), rel=0.15)
        pace._arrivals = random.uniform(0, 0.01, (128, 16)).cumsum(0)
        assert pace.tail_seconds() == 0


def test_an_abandoned_rollout_leaves_nothing_behind(use_threads):
    use_threads()
    with trainer_for(lambda: Erratic(Counter()), normalize=False) as trainer:
        trainer._agent.begin_episodes()
        collector, rollout = trainer._agent.collector, trainer._agent.rollout
        with pytest.raises(RolloutAbandonedError):
            collector.fill(
                rollout, lambda: setattr(collector, "deadline", 0 if rollout.cursors.max() > 4 else math.inf)
            )
        trainer._agent.in_episodes, collector.deadline = False, math.inf
        assert (np.arange(17) % 3 == fill(trainer).frames[0][..., 0].T).all()
        assert [episode[:3] for episode in trainer.envs.pop_episodes()] == [(env, 3, 3) for env in range(4)] * 5


def test_a_fault_names_its_env(use_threads):
    use_threads()
    with (
        trainer_for([Counter, partial(Faulty, at=7)], n_envs=2) as trainer,
        pytest.raises(SimulatorError, match=r"\(env 1\) raised ZeroDivisionError in step"),
    ):
        trainer.learn(64)


def test_envs_that_share_a_process_begin_when_the_last_is_sent():
    with corral.make(Counter, 3, workers=1) as envs:
        envs.reset_in_place()
        envs.send(0)
        with pytest.raises(InputError, match="No env is stepping"):
            envs.receive()
        with pytest.raises(InputError, match="Env 0 was sent again"):
            envs.send(0)
        envs.send(2)
        assert envs.receive().tolist() == [2]
        envs.send(1)
        assert envs.receive().tolist() == [0, 1]
        assert (envs.buffers.observations[0] == 1).all()


def test_an_episode_is_reported_once_every_env_has_come_as_far(use_threads):
    use_threads()
    with corral.make(Counter, 2) as envs:
        envs.reset_in_place()
        for _ in range(2):
            envs.send(1)
            envs.receive()
        found = []
        for _ in range(3):
            envs.step_in_place()
            found.append(sorted(episode[:3] for episode in envs.pop_episodes()))
    assert found == [[], [], [(0, 3, 3), (1, 3, 3)]]


def test_fast_envs_go_back_to_lock_step():
    assert [pacing.is_slow(7e-4, was_slow) for was_slow in (None, False, True)] == [False, False, True]
    assert pacing.is_slow(2e-3, False)
    assert not pacing.is_slow(1e-4, True)
