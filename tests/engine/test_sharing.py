"""Copies that would disturb each other in one process, and envs that each have a factory of their own."""

import functools
import socket
import threading
import time

import pytest

import corral
from corral.core.errors import InputError, SimulatorError
from corral.envs.engine import timeouts
from corral.envs.engine.sharing import find_sharing
from corral.envs.throughput import try_backends
from tests.engine import worlds
from tests.engine.toys import Faulty
from tests.envs import Counter, RandomWalk
from tests.systems import posix_only


def observed(envs, steps):
    return [envs.step([0] * envs.num_envs)[0].ravel().tolist() for _ in range(steps)]


@pytest.mark.parametrize(
    "kind", [worlds.ModuleWorld, worlds.ClassWorld, worlds.ClosesTheWorld, worlds.NoisyWorld, worlds.OnlyOne]
)
def test_sharing_is_found(kind):
    assert find_sharing(kind).is_certain == (kind is not worlds.NoisyWorld)


def test_shared_data_that_belongs_to_an_episode_gets_a_longer_trial(monkeypatch):
    monkeypatch.setattr("corral.envs.engine.sharing._LONG_TRIAL", 100)
    assert find_sharing(worlds.SharesItsClock).is_certain
    assert find_sharing(worlds.SharesItsGoal).is_certain
    assert find_sharing(worlds.ReusesABuffer) is None


@posix_only
def test_a_second_copy_that_waits_for_the_firsts_lock(monkeypatch, tmp_path):
    monkeypatch.setattr(timeouts, "LEAST_SECONDS", 0.2)
    assert "only one copy" in find_sharing(worlds.HoldsALock).cause
    monkeypatch.setattr("corral.envs.engine.worker_pool.WorkerPool.unavailable_reason", lambda _: "no workers")
    for kind, arguments in ((worlds.HoldsALock, {}), (worlds.HoldsAFileLock, {"path": tmp_path / "lock"})):
        with corral.make(kind, env_kwargs=arguments), pytest.raises(SimulatorError, match="lock that another copy"):
            corral.make(kind, env_kwargs=arguments, evaluation=True)


def test_a_call_that_is_slow_but_at_work_is_not_broken_off(monkeypatch):
    monkeypatch.setattr(timeouts, "LEAST_SECONDS", 0.2)
    started = time.monotonic()
    with timeouts.unless_blocked(0):
        while (waited := time.monotonic() - started) < 0.5:
            pass
    assert waited >= 0.5


@pytest.mark.parametrize("kind", [Counter, RandomWalk, worlds.Healthy, worlds.Draws])
def test_healthy_envs_raise_no_alarm(kind):
    assert [find_sharing(kind) for _ in range(5)] == [None] * 5


@pytest.mark.parametrize(
    ("kind", "options"),
    [(worlds.ModuleWorld, {}), (worlds.ClassWorld, {"backend": "process", "workers": 1}), (worlds.OnlyOne, {})],
)
def test_each_copy_gets_a_process(kind, options):
    with corral.make(kind, 2, **options) as envs:
        envs.reset()
        assert observed(envs, 3) == [[1, 1], [2, 2], [0, 0]]
        assert envs.plan[0].startswith("stepped by 2 worker processes (one for each env")


def test_copies_that_cannot_be_kept_apart_are_refused():
    with pytest.raises(SimulatorError, match=r"ModuleWorld needs a process for each copy.*one world.*inline"):
        corral.make(worlds.ModuleWorld, 2, backend="inline")
    lock = threading.Lock()
    with pytest.raises(SimulatorError, match=r"only one copy .*already running.*cannot be sent"):
        corral.make(lambda: lock and worlds.OnlyOne(), 2)


def test_a_second_set_of_envs_leaves_the_first_alone():
    world = {"open": False, "count": 0}

    class Local(Counter):  # a worker gets a copy of this class and of the world, as with a script's own
        def __init__(self):
            assert not world["open"]
            super().__init__()
            world["open"] = True

    for kind in (worlds.ModuleWorld, Local):
        with corral.make(kind) as training:
            training.reset()
            assert observed(training, 1) == [[1]]
            with corral.make(kind, evaluation=True) as evaluation:
                evaluation.reset()
                assert observed(evaluation, 2) == [[1], [2]]
            assert observed(training, 1) == [[2]]
            assert training.plan[0] == "stepped inline"


def test_only_a_process_each_is_timed_for_copies_that_share():
    (trial,) = try_backends(worlds.ModuleWorld, 2, 0.01)
    assert "one for each env" in trial.placement


def test_pybullets_default_client():
    pytest.importorskip("pybullet")
    with corral.make(worlds.Ball) as alone:
        alone.reset()
        expected = observed(alone, 5)
    with corral.make(worlds.Ball, 2) as envs:
        envs.reset()
        assert observed(envs, 5) == [heights * 2 for heights in expected]


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = tuple(server.getsockname()[1] for server in servers)
    for server in servers:
        server.close()
    return ports


@pytest.mark.parametrize("options", [{}, {"backend": "inline"}, {"workers": 1}], ids=str)
def test_env_i_comes_from_factory_i(options):
    ports = free_ports(3)
    with corral.make([functools.partial(worlds.Listens, port) for port in ports], **options) as envs:
        assert envs.get_attr("port") == ports


def test_a_replacement_comes_from_the_same_factory():
    factories = [functools.partial(Faulty, victim=1, limit=limit) for limit in (10, 20)]
    with corral.make(factories, backend="inline", max_restarts=1) as envs:
        envs.reset(seed=0)
        observed(envs, 2)
        assert (envs.restarts, envs.get_attr("limit")) == (1, (10, 20))


def test_lists_of_live_envs_and_lists_that_do_not_fit():
    with corral.make([Counter(4), Counter(5)]) as envs:
        assert envs.get_attr("limit") == (4, 5)
    for env, count, message in (([], None, "empty"), ([Counter] * 2, 3, "with 2"), ([Counter, Counter()], 2, "both")):
        with pytest.raises(InputError, match=message):
            corral.make(env, count)


def test_a_million_single_envs_are_refused_at_once():
    with pytest.raises(InputError, match="n_envs=1,000,000 of Counter"):
        corral.make(Counter, 10**6)
