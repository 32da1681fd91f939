import random
import threading

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.envs.engine.placement import choose_placement
from corral.envs.engine.probe import StepCost
from tests.engine.toys import Slow
from tests.envs import Counter


def choose(seconds, cpu_seconds, count, cores, isolate=False):
    placement = choose_placement(StepCost(seconds, cpu_seconds), count, cores, isolate)
    return placement.workers, placement.parent_steps


def test_workers_start_only_where_they_pay():
    assert choose(5e-6, 5e-6, 4, 8) == (0, True)
    assert choose(5e-6, 5e-6, 64, 2) == (1, True)
    assert choose(1e-3, 1e-3, 64, 1) == (0, True)
    assert choose(1e-3, 1e-3, 64, 8) == (7, True)
    assert choose(5e-6, 5e-6, 4, 8, isolate=True) == (1, False)
    assert choose(5e-3, 2e-5, 4, 2) == (4, False)


@given(st.floats(1e-6, 1), st.floats(0, 1), st.integers(1, 700), st.integers(1, 64), st.booleans())
def test_every_env_has_one_place_and_every_process_has_work(seconds, busy, count, cores, isolate):
    shares = choose_placement(StepCost(seconds, seconds * busy), count, cores, isolate).shares(count)
    assert [index for share in shares for index in share] == list(range(count))
    assert all(shares)


def test_a_simulator_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setenv("CORRAL_CORES", "1")
    with corral.make(Slow, 2, env_kwargs={"seconds": 0.01}) as envs:
        assert envs.plan[0].startswith("stepped by 2 worker processes")


def test_the_probe_leaves_no_trace():
    class Unseeded(Counter):
        def step(self, action):
            np.random.random(), random.random()
            return super().step(action)

    before = np.random.get_state()[1:3], random.getstate()
    with corral.make(Unseeded, 2) as envs:
        assert "a step takes" in envs.plan[0]
        assert envs.get_attr("resets") == ([], [])
    np.testing.assert_equal((np.random.get_state()[1:3], random.getstate()), before)


def test_auto_steps_inline_what_cannot_be_sent_to_a_worker():
    lock = threading.Lock()
    with corral.make(lambda: lock and Slow(0.01), 2) as envs:
        assert envs.plan[0].startswith("stepped inline")


def test_auto_steps_inline_what_a_worker_cannot_build(monkeypatch, caplog):
    monkeypatch.setattr(Slow, "only_here", 0.01, raising=False)
    with corral.make(lambda: Slow(Slow.only_here), 2) as envs:
        envs.reset()
        assert envs.step([0, 0])[0].tolist() == [[1], [1]]
        assert envs.plan[0].startswith("stepped inline")
    assert "only_here" in caplog.text
