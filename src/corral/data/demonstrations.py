"""Episodes that someone else has played, and their form as a rollout of one env."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from corral.core.errors import InputError
from corral.core.memory import check_fits
from corral.core.spaces import Array, Layout, Space, describe
from corral.core.text import count_text
from corral.data.rollout import Frames, Rollout, frame_bytes
from corral.nn.observations import observes, takes_actions
from corral.nn.policy import Policy

_ROWS_AT_ONCE = 1024
_WEIGHT_OF_STATISTICS = 500_000  # steps


class Demonstration(NamedTuple):
    """One episode, in the env's own terms. The arrays are by the names of their spaces' leaves."""

    observations: dict[str, Array]  # one more than there are steps
    actions: dict[str, Array]
    rewards: Array
    terminated: bool  # otherwise it was truncated

    @classmethod
    def from_steps(
        cls,
        layouts: tuple[Layout, Layout],
        observations: Sequence[Sequence[Array]],
        actions: Sequence[Sequence[Array]],
        rewards: Sequence[float],
        terminated: bool,
    ) -> "Demonstration":
        """Each observation and each action is an array for each leaf of its layout."""
        seen, done = (
            {leaf.name: np.array(steps, leaf.dtype) for leaf, *steps in zip(layout.leaves, *values, strict=True)}
            for layout, values in zip(layouts, (observations, actions), strict=True)
        )
        return cls(seen, done, np.array(rewards, np.float64), terminated)

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def between(self, first: int, end: int) -> "Demonstration":
        return Demonstration(
            {name: values[first : end + 1] for name, values in self.observations.items()},
            {name: values[first:end] for name, values in self.actions.items()},
            self.rewards[first:end],
            self.terminated and end == self.steps,
        )


@dataclass(frozen=True, eq=False)
class Demonstrations:
    origin: str  # for messages
    observation_space: Space
    action_space: Space
    episodes: list[Demonstration]

    @property
    def steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    def check_fit(self, policy: Policy) -> None:
        """Keys that neither the actor nor the critic sees may be missing."""
        preprocessor = policy.preprocessor
        needed = [*preprocessor.leaves, *preprocessor.used_leaves]
        if not observes(preprocessor, needed, self.observation_space, is_strict=True):
            theirs, ours = describe(self.observation_space), describe(policy.observation_space)
            raise InputError(f"The observations in {self.origin} are {theirs}, and the env gives {ours}.")
        if not takes_actions(policy.coding.layout, self.action_space):
            theirs, ours = describe(self.action_space), describe(policy.action_space)
            raise InputError(f"The actions in {self.origin} are {theirs}, and the env takes {ours}.")
        check_fits(
            f"All of {self.origin}", 2 * self.steps * frame_bytes(policy), "Use fewer episodes, or resize the images."
        )
        if mask := preprocessor.mask_leaf:
            for number, episode in enumerate(self.episodes):
                masks = episode.observations[mask.name][:-1].reshape(episode.steps, -1)
                for step in policy.coding.forbidden(policy.coding.encode(episode.actions), masks):
                    raise InputError(f"In {self.origin}, the mask forbids the action of episode {number}, step {step}.")

    def split(self, share: float, generator: np.random.Generator) -> tuple[list[Demonstration], list[Demonstration]]:
        """The steps to learn from, and that share of them to hold out.

        Neighbouring steps are alike, so whole episodes are held out, and only one is cut in two.
        """
        kept = [self.episodes[index] for index in generator.permutation(len(self.episodes))]
        held_out, missing = list[Demonstration](), int(share * self.steps)
        while missing > 0:
            last = kept.pop()
            cut = max(last.steps - missing, 0)
            kept += [last.between(0, cut)] if cut else []
            held_out.append(last.between(cut, last.steps))
            missing -= last.steps - cut
        return kept, held_out

    def give_statistics(self, policy: Policy) -> None:
        """Start the preprocessor's from these observations. A clone needs them to change only slowly."""
        preprocessor, each = policy.preprocessor, max(2**26 // frame_bytes(policy) // len(self.episodes), 1)
        samples = {
            leaf.name: np.concatenate([one.observations[leaf.name][:: -(-one.steps // each)] for one in self.episodes])
            for leaf in preprocessor.leaves
        }
        nested = preprocessor.layout.unflatten([samples.get(leaf.name) for leaf in preprocessor.layout.leaves])
        preprocessor.start_from_raw(nested, np.ones(len(next(iter(samples.values()))), bool))
        preprocessor.weigh_statistics(_WEIGHT_OF_STATISTICS)

    def describe(self) -> str:
        mean = np.mean([episode.rewards.sum() for episode in self.episodes])
        return f"{count_text(len(self.episodes), 'episode')}, {count_text(self.steps, 'step')}, mean return {mean:.4g}"


def rollout_for(policy: Policy, episodes: Sequence[Demonstration], sequence_length: int = 1) -> Rollout:
    """With room for these episodes, end to end. Steps that are not valid fill up the last sequence."""
    sequences = -(-sum(episode.steps for episode in episodes) // sequence_length)
    return Rollout(policy, sequences * sequence_length, 1, sequence_length)


def fill_rollout(rollout: Rollout, policy: Policy, episodes: Sequence[Demonstration]) -> None:
    """The frames of float64 keys depend on the preprocessor's first statistics, so it must have those by now."""
    first = 0
    for episode in episodes:
        steps, last = slice(first, first + episode.steps), first + episode.steps - 1
        for start in range(0, episode.steps, _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, episode.steps))
            _write_frames(rollout, first + start + rollout.stack - 1, policy, episode, rows)
        rollout.ages[steps, 0], rollout.valid[steps] = np.arange(episode.steps), True
        rollout.actions[steps, 0], rollout.rewards[steps, 0] = policy.coding.encode(episode.actions), episode.rewards
        rollout.terminated[last], rollout.truncated[last] = episode.terminated, not episode.terminated
        if rollout.finals:
            rollout.has_final[last] = True
            _write_frames(rollout.finals, last, policy, episode, range(episode.steps, episode.steps + 1))
        first += episode.steps


def _write_frames(target: Frames, slot: int, policy: Policy, episode: Demonstration, rows: range) -> None:
    preprocessor, slots = policy.preprocessor, slice(slot, slot + len(rows))
    seen = {name: values[rows.start : rows.stop] for name, values in episode.observations.items()}
    tensors = {leaf.name: torch.from_numpy(seen[leaf.name]).to(policy.device) for leaf in preprocessor.leaves}
    for stored, frames in zip(target.frames, preprocessor.to_frames(tensors), strict=True):
        stored[slots, 0] = frames.cpu().numpy()
    if preprocessor.mask_leaf:
        target.masks[slots, 0] = seen[preprocessor.mask_leaf.name].reshape(len(rows), -1)
