"""A spare env, played at random for a few milliseconds and then thrown away, and what one of its steps costs."""

import copy
import statistics
import time
from typing import Any, NamedTuple

from gymnasium.vector.utils import batch_space

from corral.core.load import starved_seconds
from corral.core.processes.system import CPU_TICK
from corral.envs.engine.faults import discard, is_interruption
from corral.envs.engine.generators import PrivateGenerators
from corral.envs.engine.reach import Reach
from corral.envs.engine.single import without_outer_wrappers

_MIN_STEPS, _MAX_STEPS = 3, 20
_BUDGET_SECONDS = 0.03
MIN_WAIT_SECONDS = 200e-6  # a shorter step is not worth telling apart from one that computes
_TICKS_TO_SEE_WAITING = 6


class StepCost(NamedTuple):
    """Medians, which a busy machine and a slow first step hardly move."""

    seconds: float  # less any in which it waited for a core, or a starved env would pass for one that sleeps
    cpu_seconds: float


def made_legal(env: Any, action: Any) -> Any:
    """A random action, kept to the masks of a simulator with several agents."""
    return env.made_legal(action) if hasattr(type(env), "made_legal") else action


class Spare:
    """An env that is only tried out. A call that raises returns None, and keeps the error in `failure`.

    The error is not reported, because the envs that train will raise it too if it matters.
    """

    def __init__(self, env: Any, reach: Reach) -> None:
        self.env, self.failure = env, ""
        self.is_batched = hasattr(env, "single_action_space")
        self.walls: list[float] = []  # the seconds that each step took
        self.longest_reset = 0.0  # in seconds
        self._costs: list[StepCost] = []
        self._core, self._is_open = without_outer_wrappers(env)[0], True
        self._generators = PrivateGenerators(reach)
        space = batch_space(env.single_action_space, env.num_envs) if self.is_batched else env.action_space
        self._actions = copy.deepcopy(space)  # the space may be shared with the envs that train

    def reset(self, seed: int) -> Any:
        self._generators.seed(seed)
        self._actions.seed(seed)
        started = time.monotonic()
        observation = self._try(lambda: self._core.reset(seed=seed)[0])
        self.longest_reset = max(self.longest_reset, time.monotonic() - started)
        return observation

    def step(self) -> Any:
        """The observation, the reward and the two flags."""
        return self._try(self._timed_step)

    def _timed_step(self) -> Any:
        action = made_legal(self._core, self._actions.sample())
        starved, cpu, wall = starved_seconds(), time.process_time(), time.perf_counter()
        observation, reward, terminated, truncated, _ = self._core.step(action)
        wall, cpu, starved = time.perf_counter() - wall, time.process_time() - cpu, starved_seconds() - starved
        self.walls.append(wall)
        self._costs.append(StepCost(max(wall - starved, min(wall, cpu)), cpu))
        return observation, reward, terminated, truncated

    def needs_reset(self, result: Any) -> bool:
        return result is None or (not self.is_batched and bool(self._try(lambda: bool(result[2] or result[3]))))

    def _try(self, call: Any) -> Any:
        try:
            with self._generators:
                return call()
        except BaseException as error:
            if is_interruption(error):
                raise
            self.failure = f"{type(error).__name__}: {error}"
            return None

    @property
    def cost(self) -> StepCost | None:
        if not self._costs:
            return None
        seconds, cpu_seconds = zip(*self._costs, strict=True)
        if CPU_TICK:  # most steps are charged nothing, so take the most that they can have used on average
            return StepCost(statistics.median(seconds), (sum(cpu_seconds) + CPU_TICK) / len(seconds))
        return StepCost(statistics.median(seconds), statistics.median(cpu_seconds))

    @property
    def needs_more_ticks(self) -> bool:
        """Whether the CPU clock is too coarse to tell yet if its steps wait."""
        is_short = 0 < sum(self.walls) < _TICKS_TO_SEE_WAITING * CPU_TICK
        return is_short and statistics.median(self.walls) > MIN_WAIT_SECONDS

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._generators:
                discard(self.env)
            self.env = self._core = None  # some simulators let go of their resources only when they are collected


def measure_step(spare: Spare) -> None:
    """Take enough steps for `spare.cost`."""
    spare.reset(seed := 0)
    while not spare.failure:
        steps = len(spare.walls)
        is_enough = steps >= _MAX_STEPS or (steps >= _MIN_STEPS and sum(spare.walls) > _BUDGET_SECONDS)
        if is_enough and not spare.needs_more_ticks:
            break
        if spare.needs_reset(spare.step()):
            spare.reset(seed := seed + 1)
