"""Works out the reset rule of a batched env that declares none, from the steps that follow its episodes' ends.

After an end, a same-step env has shown a first observation already, and its next step is an ordinary one.
A next-step env has shown the last observation, and its next step pays nothing and shows a first one.
An env that never resets by itself goes on reporting the end.
"""

from dataclasses import astuple, dataclass

import numpy as np

from corral.core.spaces import Array
from corral.envs.engine.block import State
from corral.envs.engine.buffers import StepBuffers

_MAX_FEATURES, _MAX_STARTS = 4096, 64
_REPEATED_ENDS = 8  # in a row, before an env counts as never resetting
_ENOUGH_ENDS = 256  # after which the rule stands, and steps no longer pay for inferring it
_NEXT_STEP_SHARE = 0.6  # the lead in votes that next-step needs, as a share of all


@dataclass
class _Evidence:
    """Counts of rows."""

    steps: int = 0  # that did not follow an end
    paid_steps: int = 0
    paid_first_steps: int = 0  # after a call of `reset`
    after_end: int = 0  # steps that followed an end; the rest count among these
    eventful: int = 0  # paid, or ended again
    carried_on: int = 0  # did not end again
    exact_starts: int = 0  # jumped to the one observation that all episodes start from
    votes: int = 0  # one up where the observations look like next-step, and one down where they look like same-step
    repeats: int = 0  # steps in a row in which every env that had ended did so again


class RuleInference:
    """Same-step is assumed until the evidence is against it. `rule` may change with each step after an end."""

    def __init__(self, buffers: StepBuffers) -> None:
        self.rule = "same_step"
        self.is_settled = False
        self._buffers = buffers
        self._evidence = _Evidence()
        self._starts = self._before_end = self._previous = self._features()
        self._ended = np.zeros(len(buffers.rewards), bool)
        self._is_first_step = self._ends_at_once = False

    def _features(self) -> Array:
        leaves = [leaf.reshape(len(leaf), -1) for leaf in self._buffers.observations]
        sample = [leaf[:, :: 1 + leaf.shape[1] // _MAX_FEATURES] for leaf in leaves]
        return np.concatenate(sample, axis=1, dtype=np.float64)

    def after_reset(self, mask: Array) -> None:
        self._previous, self._ended = self._features(), self._ended & ~mask
        if mask.all():
            self._starts, self._is_first_step = self._previous[:_MAX_STARTS], True

    def after_step(self, has_final_observations: bool) -> Array:
        """Weigh the step that is in the buffers. Returns the rows in which it was no transition."""
        buffers, evidence, after_end = self._buffers, self._evidence, self._ended
        ended, features = buffers.terminated | buffers.truncated, self._features()
        evidence.steps += _count(~after_end)
        evidence.paid_steps += _count(buffers.rewards[~after_end])
        if self._is_first_step:
            evidence.paid_first_steps += _count(buffers.rewards)
            self._ends_at_once |= bool(ended.any())
        if after_end.any():
            self._weigh(after_end, ended, features)
        if has_final_observations and ended.any():
            self.rule, self.is_settled = "same_step", True
        self._before_end, self._previous, self._is_first_step = self._previous, features, False
        self._ended = ended & ~after_end if self.rule == "next_step" else ended
        return after_end if self.rule != "same_step" or self._may_never_reset else np.zeros_like(ended)

    @property
    def _may_never_reset(self) -> bool:
        return self._evidence.repeats > 0 and not (self._evidence.carried_on or self._ends_at_once or self.is_settled)

    def _weigh(self, rows: Array, ended: Array, features: Array) -> None:
        evidence = self._evidence
        before, at_end, after = self._before_end[rows], self._previous[rows], features[rows]
        distance = _Distance(self._starts, before, at_end, after)
        into_end, out_of_end = distance(before, at_end), distance(at_end, after)
        end_to_start, after_to_start = distance.to_start(at_end), distance.to_start(after)
        votes = np.sign(_compare(out_of_end, into_end) + _compare(end_to_start, after_to_start))
        evidence.after_end += len(after)
        evidence.eventful += _count(ended[rows] | (self._buffers.rewards[rows] != 0))
        evidence.carried_on += _count(~ended[rows])
        evidence.votes += int(votes.sum())
        evidence.repeats += 1
        if self._has_one_start:
            evidence.exact_starts += _count((after_to_start == 0) & (out_of_end > 2 * into_end))

        # The chance that real first steps would all have paid nothing.
        paid_share = evidence.paid_steps / (evidence.steps + 1) if evidence.paid_first_steps else 0
        chance = (1 - paid_share) ** evidence.after_end
        looks_next_step = evidence.votes > _NEXT_STEP_SHARE * evidence.after_end or chance < 0.05
        has_enough = evidence.after_end >= _ENOUGH_ENDS
        if (looks_next_step and not evidence.eventful) or evidence.exact_starts == evidence.after_end:
            self.rule, self.is_settled = "next_step", has_enough
        elif self._may_never_reset:
            self.is_settled = evidence.repeats >= _REPEATED_ENDS
            self.rule = "disabled" if self.is_settled else "same_step"
        else:
            self.rule, self.is_settled = "same_step", evidence.eventful > 0 or has_enough

    @property
    def _has_one_start(self) -> bool:
        return bool((self._starts == self._starts[0]).all())

    def shows_final(self, ended: Array) -> bool:
        """Whether the rows that have just ended show their last observations, and not the next episodes' first."""
        if self.is_settled or self._evidence.after_end:
            return self.rule != "same_step"
        before, at_end = self._before_end[ended], self._previous[ended]
        distance = _Distance(self._starts, before, at_end)
        return self._has_one_start and bool((distance.to_start(at_end) > 2 * distance(before, at_end)).all())

    def get_state(self) -> State:
        flags = self.rule == "next_step", self.rule == "disabled", self.is_settled
        counts = np.array([*flags, self._is_first_step, self._ends_at_once, *astuple(self._evidence)], np.int64)
        arrays = counts, self._starts, self._before_end, self._previous, self._ended
        return {f"rule/{number}": array.copy() for number, array in enumerate(arrays)}

    def set_state(self, state: State) -> None:
        if "rule/0" not in state:  # saved under a declared rule, or with none inferred
            return
        arrays = (state[f"rule/{number}"].copy() for number in range(5))
        counts, self._starts, self._before_end, self._previous, self._ended = arrays
        next_step, disabled, self.is_settled, self._is_first_step, self._ends_at_once = map(bool, counts[:5])
        self.rule = "next_step" if next_step else "disabled" if disabled else "same_step"
        self._evidence = _Evidence(*counts[5:].tolist())


class _Distance:
    """Between observations, with each feature in units of its range in the samples."""

    def __init__(self, starts: Array, *samples: Array) -> None:
        self._starts = starts
        with np.errstate(invalid="ignore"):
            spread = np.ptp(np.concatenate([starts, *samples]), axis=0)
        self._scale = np.where(spread > 0, spread, 1)

    def __call__(self, first: Array, second: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.nansum(np.abs(first - second) / self._scale, axis=1)  # type: ignore[no-any-return]

    def to_start(self, observations: Array) -> Array:
        return np.min([self(observations, start) for start in self._starts], axis=0)  # type: ignore[no-any-return]


def _count(values: Array) -> int:
    return int(np.count_nonzero(values))


def _compare(first: Array, second: Array) -> Array:
    """1 where the first is clearly the larger, -1 where the second is, and otherwise 0."""
    return np.where(first > 2 * second, 1, np.where(second > 2 * first, -1, 0))
