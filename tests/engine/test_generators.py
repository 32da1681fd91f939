"""Envs that draw from the global generators."""

import enum
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import corral
from corral.envs.engine import generators
from corral.envs.engine.reach import reach_of
from tests.engine.test_envs import step_in_place
from tests.engine.worlds import Draws, DrawsLate, SeedsEachEpisode
from tests.envs import Counter, RandomWalk

pytestmark = pytest.mark.legacy


def run(env, count=3, seed=7, steps=40, **options):
    with corral.make(env, count, seed=seed, **{"backend": "inline", **options}) as envs:
        envs.reset_in_place()
        return step_in_place(envs, steps)[0]


def global_states():
    return repr((np.random.get_state(), random.getstate()))


@pytest.mark.parametrize("kind", [Draws, DrawsLate])
def test_a_seed_fixes_the_run_on_every_backend_and_leaves_the_program_alone(kind):
    np.random.randn(), random.gauss(0, 1)  # each keeps a second number for later
    before = global_states()
    first = run(kind)
    assert global_states() == before
    np.random.seed(1)
    assert run(kind) == run(kind, backend="auto", workers=1) == first != run(kind, seed=8)


def test_the_public_functions_give_what_copying_memory_does(monkeypatch):
    assert generators._numpy_memory(np.random.get_bit_generator())
    assert generators._python_memory()
    quick = run(Draws)
    monkeypatch.setattr(generators, "_numpy_memory", lambda _: ())
    monkeypatch.setattr(generators, "_python_memory", tuple)
    assert run(Draws) == quick


def test_an_env_that_seeds_them_gets_its_own_stream_and_rewinds_nobody():
    alone = Draws(reseeds=True)
    alone.reset(seed=5)
    expected = [alone.step(0)[0][1:3].tolist() for _ in range(2)]
    with corral.make(Draws, 2, env_kwargs={"reseeds": True}) as envs, corral.make(lambda: Draws(True)) as other:
        envs.reset(seed=5)
        for numbers in expected:
            other.reset(seed=5)
            assert envs.step([0, 0])[0][0, 1:3].tolist() == numbers


def test_seeding_numpy_with_none_gives_new_episodes_and_the_same_run():
    steps = run(SeedsEachEpisode)
    assert steps == run(SeedsEachEpisode)
    assert len({observation[1] for step in steps for observation in step[0][0]}) == 3 * 40


def test_their_states_are_saved():
    with corral.make(Draws, 2, seed=1, backend="inline") as first, corral.make(Draws, 2, backend="inline") as second:
        first.reset()
        step_in_place(first, 4)
        second.set_state(first.get_state())
        assert step_in_place(second, 9)[0] == step_in_place(first, 9)[0]


def test_batched_envs_wrappers_and_pytorch():
    torch = pytest.importorskip("torch")

    def noisy(env):
        return gymnasium.wrappers.TransformReward(env, lambda _: torch.rand(()).item())

    before = torch.get_rng_state()
    for options in ({"env": lambda: SyncVectorEnv([Draws] * 3)}, {"env": "CartPole-v1", "wrappers": [noisy]}):
        assert run(**options) == run(**options) != run(**options, seed=8)
    assert torch.equal(torch.get_rng_state(), before)


def test_envs_in_two_threads_that_wait_for_each_other_take_turns_only_once(monkeypatch):
    monkeypatch.setattr(generators, "_LOCK_SECONDS", 0.2)
    barrier = threading.Barrier(2, timeout=30)

    class Player(Draws):
        def step(self, action):
            barrier.wait()
            return super().step(action)

    with corral.make(Player, backend="inline") as first, corral.make(Player, backend="inline") as second:
        first.reset(), second.reset()
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda envs: step_in_place(envs, 30), (first, second)))
        assert [len(episodes) for _, episodes in results] == [10, 10]
        assert min(envs.engine.blocks.local._generators[0]._patience for envs in (first, second)) == 0


@pytest.mark.parametrize("name", ["minigrid:MiniGrid-Empty-5x5-v0", "minatar:MinAtar/Breakout-v1"])
def test_libraries_that_never_draw_pay_nothing(name):
    pytest.importorskip(name.partition(":")[0])
    with corral.make(name) as envs:
        assert not any(envs.engine.blocks.local._generators)


def test_envs_that_cannot_draw_pay_nothing():
    with_enum = Counter()
    with_enum.moves = enum.IntEnum("Moves", ["LEFT", "RIGHT"], module=__name__)
    for env in (Counter(), with_enum, RandomWalk(), gymnasium.make("CartPole-v1"), gymnasium.make("corral/Tiles-v0")):
        assert not reach_of(env).may_draw
        assert not reach_of(env).may_share
