import pickle
import random
import socket
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import EzPickle

import corral
from corral.core import load
from corral.core.cores import available_cores
from corral.envs.engine import planner, worker_pool
from corral.envs.engine.moving import pack_env
from corral.envs.engine.placement import Placement
from corral.envs.engine.reach import reach_of
from tests.engine.test_envs import step_in_place
from tests.envs import Counter, RandomWalk


def local_class():
    class Noisy(Counter):
        """Workers get a copy of this class, and it draws from the global generators."""

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.random() + random.random(), *rest

    return Noisy


@pytest.mark.skipif(available_cores() < 2, reason="with one core, no worker starts")
@pytest.mark.parametrize("env", ["MountainCar-v0", local_class()], ids=["gymnasium", "own"])
def test_envs_move_with_the_load_and_give_the_same_results(env, monkeypatch):
    with corral.make(env, 3, seed=0, backend="inline") as inline:
        inline.reset()
        expected = [step_in_place(inline, 70) for _ in range(4)]
        kind = type(inline.get_attr("unwrapped")[0])
    monkeypatch.setattr(planner, "choose_placement", lambda *_: Placement(1, True, needs_idle_cores=True))
    monkeypatch.setattr(worker_pool, "_SETTLING_SECONDS", 0)
    with corral.make(env, 3, seed=0) as envs:
        envs.reset()
        [worker] = envs.engine.pool.workers
        for spare, wanted in zip([2, 1, 2, 1], expected, strict=True):
            monkeypatch.setattr(load.meter, "spare", lambda *_, spare=spare: spare)
            assert step_in_place(envs, 70) == wanted
            assert (worker.stand_in is not None) == (spare == 1)
        assert type(envs.get_attr("unwrapped")[2]) is kind
        envs.engine.send([0, 1, 2])
        assert envs.engine.receive().tolist() == [0, 1, 2]


class Rebuilt(EzPickle):
    pass


def two_views():
    state = np.zeros(4)
    return state, state[:2]


INEXACT = {
    "ezpickle": Rebuilt(),
    "views": two_views(),
    "set": {1, 9},
    "emptied set": set(),
    "sentinel": object(),
    "strided": np.eye(3)[:, 0],
    "record": np.zeros(2, [("x", float)])[0],
    "borrowed memory": np.frombuffer(bytearray(8)),
}


@pytest.mark.parametrize("part", INEXACT.values(), ids=INEXACT)
def test_what_might_not_come_back_the_same_is_not_packed(part):
    env = RandomWalk()
    pack_env(env)
    env.part = part
    with pytest.raises(pickle.PicklingError):
        pack_env(env)


@pytest.mark.parametrize(
    "method",
    [lambda _: socket.socket(), lambda _: time.sleep(1), lambda _: open("state"), lambda env: env.goal is env.cell],  # noqa: SIM115, PTH123
    ids=["socket", "sleep", "file", "identity"],
)
def test_only_an_env_that_keeps_to_its_own_data_is_self_contained(method):
    assert reach_of(Counter()).is_self_contained
    assert reach_of(gymnasium.make("CartPole-v1")).is_self_contained
    assert not reach_of(type("Outgoing", (Counter,), {"connect": method})()).is_self_contained
