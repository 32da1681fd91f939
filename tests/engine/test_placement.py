import os
import random
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core import load
from corral.core.cores import available_cores
from corral.envs.engine import probe
from corral.envs.engine.messages import MAY_SPIN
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
    assert choose(2e-3, 2e-3, 64, 8) == (8, False)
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


def test_on_a_busy_machine_only_large_shares_go_to_workers(monkeypatch):
    monkeypatch.setattr(load.meter, "spare", lambda *_: 3)
    assert choose(1e-5, 1e-5, 64, 8) == (2, True)
    assert choose(1e-3, 1e-3, 64, 8) == (7, True)
    assert choose(5e-3, 2e-5, 4, 8) == (4, False)
    assert "busy" in str(choose_placement(StepCost(1e-5, 1e-5), 64, 8, False))


def test_a_starved_env_does_not_pass_for_one_that_waits(monkeypatch):
    monkeypatch.setenv("CORRAL_CORES", "1")
    monkeypatch.setattr(probe, "starved_seconds", time.perf_counter)  # as if it had been ready to run all along
    with corral.make(Slow, 2, env_kwargs={"seconds": 0.01}) as envs:
        assert envs.plan[0].startswith("stepped inline")


@pytest.mark.skipif(sys.platform != "linux" or available_cores() < 2, reason="it needs two cores that can be pinned")
def test_workers_spin_and_are_pinned_only_while_cores_are_spare(monkeypatch):
    with corral.make(Counter, 2, workers=1, env_kwargs={"limit": 9}) as envs:
        envs.reset()
        [worker] = envs.engine.pool.workers
        for step, spare in enumerate([2, 1, 2], start=1):
            monkeypatch.setattr(load.meter, "spare", lambda *_, spare=spare: spare)
            assert envs.step([0, 0])[0].tolist() == [[step], [step]]
            assert worker.channel.spins == worker._cursor[MAY_SPIN] == (spare == 2)
            if hasattr(os, "sched_getaffinity"):
                assert (os.sched_getaffinity(worker.process.pid) != os.sched_getaffinity(0)) == (spare == 2)
