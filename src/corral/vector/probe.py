"""What one step of a simulator costs, measured in a few milliseconds on an env that is thrown away."""

import copy
import random
import statistics
import time
from typing import Any, NamedTuple

import numpy as np

from corral.vector.block import discard, is_interruption
from corral.vector.single import peel

_MIN_STEPS, _MAX_STEPS = 3, 20
_BUDGET_SECONDS = 0.03


class StepCost(NamedTuple):
    """Medians, which a busy machine and a slow first step hardly move."""

    seconds: float
    cpu_seconds: float


def measure_step(env: Any) -> StepCost | None:
    """Step `env` at random, then close it. None if it raises: the envs that train will say why."""
    global_states = random.getstate(), np.random.get_state()
    try:
        return _time_steps(env)
    except BaseException as error:
        if is_interruption(error):
            raise
        return None
    finally:
        discard(env)
        random.setstate(global_states[0])
        np.random.set_state(global_states[1])


def _time_steps(env: Any) -> StepCost:
    core, _ = peel(env)
    actions = copy.deepcopy(env.action_space)  # the space may be shared with the envs that train
    actions.seed(0)
    planned = [actions.sample() for _ in range(_MAX_STEPS)]
    core.reset()
    walls: list[float] = []
    cpus: list[float] = []
    for action in planned:
        if len(walls) >= _MIN_STEPS and sum(walls) > _BUDGET_SECONDS:
            break
        cpu, wall = time.process_time(), time.perf_counter()
        _, _, terminated, truncated, _ = core.step(action)
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        if terminated or truncated:
            core.reset()
    return StepCost(statistics.median(walls), statistics.median(cpus))
