"""What `algo=auto` has found out about a simulator, and what an algorithm proposes to do with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_LARGEST_GRID = 2048  # values in an observation
_SECONDS_PER_PIXEL = 2.5e-8  # about what a CNN adds to an env step, for each value of the observation


@dataclass(frozen=True)
class Survey:
    """A simulator as an untrained policy finds it, and the budget. It holds nothing that could name the simulator.

    Checkpoints store its fields, so a new one needs a default.
    """

    inputs: int
    """The numbers in one observation, as the network gets them."""
    has_images: bool
    has_goals: bool
    """Whether it has the observation keys and the `compute_reward` that hindsight needs."""
    continuous_actions: int
    discrete_actions: Sequence[int]
    """The number of options of each discrete choice."""
    n_envs: int | None
    """The number of envs, where that is already settled."""
    is_batched: bool
    """Whether one call steps all envs, so that more of them cost little."""

    episode_length: float
    """The mean. Where no episode ended, the steps that were played, which is a lower bound."""
    terminates: bool
    """Whether any episode ended other than by a time limit."""
    reward_rate: float
    """The share of steps whose reward is not the most common one: near 0 if rewards are sparse, near 1 if dense."""
    lowest_reward: float
    highest_reward: float
    time_limit: float = math.inf
    """The steps after which an episode is truncated, as the env declares or as was seen."""

    steps: float = math.inf
    """The budget in env steps."""
    seconds: float = math.inf
    """The budget in time."""
    step_seconds: float = 0.0
    """What one step of one env takes. It is 0 without a budget in time, so that a seed still fixes the run."""
    parallel_steps: int = 1
    """How many envs can step at once at that pace: the cores, or more if the simulator mostly waits."""

    batch_size: int | None = None
    """The user's own, if any."""
    has_several_agents: bool = False
    """Then the survey is of the first policy's agents, and the others change as they learn."""
    is_self_play: bool = False
    """Whether those agents are opposed."""
    has_demonstrations: bool = False
    """Whether the learner starts from a clone, which needs no help to explore."""
    keeps_images: bool = False
    """Whether the user's settings treat images as such, so that none may be flattened."""
    tensor_device: str | None = None
    """Where the simulator keeps its tensors, if it takes and gives any."""

    @property
    def sees_pictures(self) -> bool:
        """Whether the observation needs a CNN, and is no small grid."""
        return self.has_images and (self.keeps_images or self.inputs > _LARGEST_GRID)

    def affordable_steps(self, learning_seconds: float = 0.0, n_envs: int = 16) -> float:
        """The env steps that fit into the budget.

        Args:
            learning_seconds: What acting and learning cost for each env step, apart from a CNN.
            n_envs: How many envs would run, unless that is settled.
        """
        learning_seconds += _SECONDS_PER_PIXEL * self.inputs if self.sees_pictures else 0
        each = self.step_seconds / min(self.parallel_steps, self.n_envs or n_envs) + learning_seconds
        return min(self.steps, self.seconds / each if each else math.inf)


class Choice:
    """Settings that belong together.

    Args:
        reason: Why they suit the task, for a line of the plan.
        settings: Their values.
    """

    def __init__(self, reason: str, /, **settings: Any) -> None:
        self.reason, self.settings = reason, settings


class Remedy(NamedTuple):
    """A change to try from fresh weights when the learner is stuck. It can change only the learner, not the envs.

    Its two merits rank it among the other remedies and the other algorithms' proposals. At 0 it is not tried.
    Nor is it if the user has set the first of its settings. The others give way to the user's.
    """

    choice: Choice
    if_flat: float
    """Its merit if the return has never risen."""
    if_levelled: float
    """Its merit if the return rose and then levelled off."""


class Proposal(NamedTuple):
    """How an algorithm would take on a surveyed task."""

    merit: float
    """From 0 to 1. The highest starts, and the others may be tried if that one is stuck."""
    reason: str
    """Why this algorithm suits the task, for a line of the plan."""
    choices: Sequence[Choice] = ()
    """They replace its defaults, and the user's settings replace them."""
    remedies: Sequence[Remedy] = ()
    patience: int = 100_000
    """The env steps that it may need to show any progress. Before them it does not count as stuck."""
