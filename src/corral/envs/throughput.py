"""How many steps a second a simulator gives on each backend."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from corral.core.cores import available_cores
from corral.envs.engine.engine import Engine
from corral.envs.engine.envs import Envs
from corral.envs.make import make

_ACTION_BATCHES = 32


class BackendTiming(NamedTuple):
    settings: dict[str, Any]
    placement: str
    steps_per_second: float


def steps_per_second(envs: Envs, seconds: float) -> float:
    """Step as a learner does, in place, with random actions. The envs must have been reset."""
    batches = [envs.action_layout.flatten(envs.action_space.sample()) for _ in range(_ACTION_BATCHES)]
    upcoming = itertools.cycle(batches)
    steps, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        for target, actions in zip(envs.buffers.actions, next(upcoming), strict=True):
            target[...] = actions
        envs.step_in_place()
        steps += envs.num_envs
        elapsed = time.perf_counter() - start
    envs.pop_episodes()
    return steps / elapsed


def try_backends(env: Any, n_envs: int | None, seconds: float, **options: Any) -> Iterator[BackendTiming]:
    """Time `auto`, and then the choices that a user could make by hand."""

    def run(**settings: Any) -> tuple[BackendTiming, Envs]:
        with make(env, n_envs, seed=0, **options, **settings) as envs:
            envs.reset_in_place()
            steps_per_second(envs, seconds / 5)
            return BackendTiming(settings, envs.plan[0], steps_per_second(envs, seconds)), envs

    trial, envs = run(backend="auto")
    yield trial
    assert isinstance(envs.engine, Engine)
    blocks, cores = envs.engine.blocks, available_cores()
    guarded = options.get("step_timeout") or options.get("max_restarts")
    if blocks.source.borrowed or blocks.sharing:  # there is no other way to step these
        return
    if not guarded:
        yield run(backend="inline")[0]
    most = envs.num_envs if blocks.description.batch_size is None else 1
    if not guarded and min(most, cores) > 1:
        yield run(backend="auto", workers=min(most, cores) - 1)[0]
    for workers in sorted({min(most, count) for count in (cores, 2 * cores, blocks.placement.workers or cores)}):
        yield run(backend="process", workers=workers)[0]
