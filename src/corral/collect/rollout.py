"""What a collector hands to a learner."""

import math

import numpy as np
import psutil

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.policy.policy import Policy


class Rollout:
    """Arrays of (steps, envs, ...). Each frame is stored once: step t's stack is `frames[t : t + stack]`."""

    def __init__(self, policy: Policy, steps: int, envs: int, sequence_length: int = 1) -> None:
        preprocessor = policy.preprocessor
        self.steps, self.envs, self.stack, self.sequence_length = (
            steps,
            envs,
            preprocessor.stack,
            sequence_length,
        )
        slots = steps + self.stack  # the last is the observation after the last step
        _check_fits(slots * envs * sum(math.prod(shape) * dtype.itemsize for shape, dtype in preprocessor.frame_types))
        self.frames = [np.zeros((slots, envs, *shape), dtype) for shape, dtype in preprocessor.frame_types]
        self.masks = np.zeros((slots, envs, policy.coding.logits if preprocessor.mask_leaf else 0), bool)
        self.ages = np.zeros((steps + 1, envs), np.int64)  # steps since the episode began
        # The recurrent state that entered each sequence.
        self.states = np.zeros((-(-steps // sequence_length), envs, policy.network.state_size), np.float32)

        self.actions = np.zeros((steps, envs, policy.coding.width), np.float32)  # before scaling and clipping
        self.log_probs = np.zeros((steps, envs), np.float32)
        self.values = np.zeros((steps + 1, envs), np.float32)
        self.final_values = np.zeros((steps, envs), np.float32)  # meaningful where an episode was truncated
        self.rewards = np.zeros((steps, envs), np.float64)
        self.terminated, self.truncated, self.valid = np.zeros((3, steps, envs), bool)

    def tail(self) -> list[Array]:
        """What the next rollout starts from."""
        return [self.ages[-1:], *(array[-self.stack :] for array in (self.masks, *self.frames))]

    def start_from(self, tail: list[Array]) -> None:
        for array, part in zip((self.ages, self.masks, *self.frames), tail, strict=True):
            array[: len(part)] = part

    def current(self, array: Array) -> Array:
        """The slots of a frame or mask array that the steps acted on."""
        return array[self.stack - 1 : -1]


def _check_fits(needed: int) -> None:
    if needed > (total := psutil.virtual_memory().total):
        raise InputError(
            f"A rollout needs {needed / 1e9:,.1f} GB, and the machine has {total / 1e9:.1f} GB. "
            "Lower n_steps or n_envs, or resize the images."
        )
