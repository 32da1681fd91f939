"""What a run asks of whatever fills its rollouts: `local.py` on this machine, or `integrations/ray/` on Ray."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from corral.core.spaces import Array
from corral.data.experience import Experience
from corral.data.rollout import Rollout
from corral.envs.engine.envs import Envs
from corral.nn.policy import Policy


class RolloutAbandonedError(Exception):
    """The collector's deadline passed in mid-rollout."""


class Collector(ABC):
    def __init__(self, envs: Envs, policy: Policy, generator: np.random.Generator) -> None:
        """`generator` draws the exploration noise."""
        self.envs, self.policy, self.generator = envs, policy, generator
        self.env_seconds = 0.0
        self.acting: Callable[[], AbstractContextManager[None]] = nullcontext  # sets the threads that `fill` has
        self.deadline = math.inf  # on the monotonic clock
        self.most_warm_up_steps = math.inf  # for each env; a short time budget allows fewer than usual

    @abstractmethod
    def reset(self, seeds: list[int]) -> None:
        """Start new episodes everywhere."""

    @abstractmethod
    def forget_warm_up(self) -> None:
        """Start new episodes, and count steps from 0 again."""

    @abstractmethod
    def fill(self, rollout: Rollout) -> None:
        """Act for `rollout.steps` steps, going on from where the last rollout ended."""

    def catch_up(self) -> None:  # noqa: B027
        """Between rollouts: bring envs that have begun the next one to a halt, all at the same step."""

    @abstractmethod
    def record(self, steps: int) -> Experience:
        """Act for that many steps, and keep them in the env's own terms."""

    def pop_env_seconds(self) -> float:
        """The time spent waiting for the envs since the last call."""
        seconds, self.env_seconds = self.env_seconds, 0.0
        return seconds

    @abstractmethod
    def state(self) -> dict[str, Array] | None:
        """The frames and memory of the episodes under way. None where they cannot be had."""

    @abstractmethod
    def restore(self, state: dict[str, Array]) -> None: ...
