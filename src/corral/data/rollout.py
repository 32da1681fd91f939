"""What a collector hands to an algorithm."""

import math
from collections.abc import Mapping

import numpy as np

from corral.core.memory import check_fits
from corral.core.spaces import Array
from corral.nn.policy import Policy

FrameType = tuple[tuple[int, ...], np.dtype[np.generic]]
EVERY_ENV = slice(None)
_FEW_STEPS = 100  # Python adds these up sooner than NumPy can begin to


def frame_types(policy: Policy) -> list[FrameType]:
    """The shape and type of each part of one stored observation: its frames, then its action mask."""
    mask = (policy.coding.logits if policy.preprocessor.mask_leaf else 0,), np.dtype(bool)
    return [*policy.preprocessor.frame_types, mask]


def frame_bytes(policy: Policy) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in frame_types(policy))


class Frames:
    """What a policy saw, as arrays of (slots, envs, ...). Step t's stack is `frames[t : t + stack]`."""

    def __init__(self, policy: Policy, steps: int, envs: int) -> None:
        self.steps, self.envs, self.stack = steps, envs, policy.preprocessor.stack
        slots = steps + self.stack  # the last is the observation after the last step
        advice = f"Lower {'train_freq' if policy.network.off_policy else 'n_steps'} or n_envs, or resize the images."
        check_fits("A rollout", slots * envs * frame_bytes(policy), advice)
        *self.frames, self.masks = (np.zeros((slots, envs, *shape), dtype) for shape, dtype in frame_types(policy))
        self.ages = np.zeros((steps + 1, envs), np.int64)  # steps since the episode began

    def tail(self) -> list[Array]:
        """What the next rollout starts from."""
        return [self.ages[-1:], *(array[-self.stack :] for array in (self.masks, *self.frames))]

    def start_from(self, tail: list[Array], envs: slice | Array = EVERY_ENV) -> None:
        for array, part in zip((self.ages, self.masks, *self.frames), tail, strict=True):
            array[: len(part), envs] = part[:, envs]

    def current(self, array: Array) -> Array:
        """The slots of a frame or mask array that the steps acted on."""
        return array[self.stack - 1 : -1]


class Rollout(Frames):
    """Frames, and arrays of (steps, envs, ...) for what was done and what came of it.

    While it is being filled, `cursors` has the step that each env is at. They need not be equal.
    """

    def __init__(self, policy: Policy, steps: int, envs: int, sequence_length: int = 1) -> None:
        super().__init__(policy, steps, envs)
        self.sequence_length = sequence_length
        self.cursors = np.zeros(envs, np.int64)
        self.first_step = 0  # how many each env took before it; errors quote that
        self.actions = np.zeros((steps, envs, policy.coding.width), np.float32)  # before scaling and clipping
        self.rewards = np.zeros((steps, envs), np.float64)
        self.terminated, self.truncated, self.valid = np.zeros((3, steps, envs), bool)

        # For on-policy algorithms. `states` holds the recurrent state that entered each sequence.
        self.states = np.zeros((-(-steps // sequence_length), envs, policy.network.state_size), np.float32)
        self.log_probs = np.zeros((steps, envs), np.float32)
        self.values = np.zeros((steps + 1, envs), np.float32)
        self.final_values = np.zeros((steps, envs), np.float32)  # meaningful where an episode was truncated

        # For replay: where an episode ended at step t and `has_final` is true, slot t holds its last frame.
        self.finals = Frames(policy, steps, envs) if policy.network.off_policy else None
        self.has_final = np.zeros((steps, envs), bool)

    def count_valid(self) -> int:
        return self.valid.tobytes().count(1)  # for a few steps, several times faster than NumPy

    def total_reward(self) -> float:
        """A step that is not valid has none."""
        rewards = self.rewards
        return sum(rewards.ravel().tolist()) if rewards.size <= _FEW_STEPS else float(rewards.sum())

    def extreme_rewards(self) -> list[float]:
        """The lowest and the highest, or none if no step is valid."""
        rewards = self.rewards[self.valid]
        paid: list[float] = (
            rewards.tolist() if rewards.size <= _FEW_STEPS else [rewards.min().item(), rewards.max().item()]
        )
        return paid and [min(paid), max(paid)]

    def arrays(self) -> dict[str, Array]:
        """Those with a column for each env, apart from `finals`. Checkpoints store these names."""
        members = vars(self) | {f"frames_{index}": part for index, part in enumerate(self.frames)}
        return {name: part for name, part in members.items() if getattr(part, "ndim", 0) > 1 and part.size}

    def can_begin_with(self, head: Mapping[str, Array]) -> bool:
        steps, own = len(head["valid"]), self.arrays()
        sequences = -(-steps // self.sequence_length)
        return (
            steps < self.steps and own.keys() == head.keys() and len(head.get("states", [0] * sequences)) == sequences
        )

    def begin_with(self, head: Mapping[str, Array], envs: slice | Array = EVERY_ENV) -> None:
        """Copy the `arrays` of a shorter rollout into these envs' first steps, and move their cursors past them."""
        for name, array in self.arrays().items():
            array[: len(head[name]), envs] = head[name][:, envs]
        self.cursors[envs] = len(head["valid"])
