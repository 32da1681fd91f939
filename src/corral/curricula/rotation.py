"""Which round each env is in, and when it moves on to the next."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.curricula.rounds import Outcome, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import shares
from corral.data.rollout import Rollout
from corral.envs.engine.buffers import Episode


class Rotation:
    """The envs are in `levels_at_once` groups, and each group plays one round after another. It never calls an env.

    Args:
        envs: How many there are.
        settings: The curriculum's.
        moves_singly: Whether an env can hold its next level until its episode ends. Otherwise all rounds end together,
            once each env has finished an episode, and the envs are reset.
    """

    def __init__(self, envs: int, settings: CurriculumSettings, moves_singly: bool) -> None:
        self.settings, self.moves_singly = settings, moves_singly
        self.groups = shares(envs, settings.levels_at_once or 1)
        self._group_of = [group for group, rows in enumerate(self.groups) for _ in rows]
        self._firsts = [rows.start for rows in self.groups]
        self.current: dict[int, Round] = {}  # by group
        self.following: dict[int, Round] = {}
        self.is_done = np.zeros(envs, bool)  # whether an env has ended its last episode of the current round
        self.returns = np.zeros(envs)  # of the episodes under way

    def playing(self) -> Iterator[tuple[Round, list[int]]]:
        """Each round that some envs are in, with those envs."""
        for group, rows in enumerate(self.groups):
            moved = [env for env in rows if self.is_done[env] and group in self.following]
            if moved:
                yield self.following[group], moved
            if len(moved) < len(rows):
                yield self.current[group], [env for env in rows if env not in moved]

    def waiting(self, groups: Iterable[int]) -> Iterator[tuple[Round, list[int]]]:
        """The following round of these groups, with the envs that have yet to begin it."""
        for group in groups:
            yield self.following[group], [env for env in self.groups[group] if not self.is_done[env]]

    def _is_long_enough(self, group: int) -> bool:
        played, least = self.current[group], min(self.settings.round_steps, self.settings.max_round_steps)
        # An env that moves singly takes at least one more step before it does.
        return not played.learns or played.steps >= (least - self.moves_singly) * len(self.groups[group])

    def due(self) -> list[int]:
        """The groups whose following round should be planned now."""
        if not self.moves_singly:
            return []
        return [group for group in self.current if group not in self.following and self._is_long_enough(group)]

    def _has_following(self) -> Array:
        return np.array([group in self.following for group in self._group_of])

    def in_following(self, rollout: Rollout) -> Array:
        """By step and env of the rollout that has just been collected: whether it was of the following round."""
        ends = rollout.terminated | rollout.truncated
        found: Array = (self.is_done | (ends.cumsum(axis=0) > ends)) & self._has_following()
        return found

    def in_trial(self, in_following: Array) -> Array:
        now, later = (
            [group in rounds and not rounds[group].learns for group in self._group_of]
            for rounds in (self.current, self.following)
        )
        return np.where(in_following, later, now)

    def add_steps(self, rollout: Rollout, in_following: Array, regrets: Array | float) -> None:
        for rounds, is_own in (self.current, ~in_following), (self.following, in_following):
            counted = rollout.valid & is_own
            steps, sums = (np.add.reduceat(one.sum(0), self._firsts).tolist() for one in (counted, counted * regrets))
            for group, played in rounds.items():
                played.steps += steps[group]
                played.regret_sum += sums[group]
        # Where rounds end together only the first episode counts, and a game goes on after a lost life.
        ends = (rollout.terminated | rollout.truncated) & self.moves_singly
        has_ended = np.logical_or.accumulate(ends[::-1])[::-1]
        self.returns = np.where(has_ended[0], 0, self.returns) + rollout.rewards.sum(axis=0, where=~has_ended)

    def add_episode(self, episode: Episode) -> bool:
        """Returns whether it is an env's first in a round of training."""
        env, group = episode.env, self._group_of[episode.env]
        played = self.following[group] if self.is_done[env] and group in self.following else self.current[group]
        is_first = all(outcome.env != env for outcome in played.outcomes)
        played.outcomes.append(Outcome(env, episode.total_reward, episode.metrics.get("is_success")))
        self.is_done[env] = group in self.following or not self.moves_singly
        return is_first and played.learns

    def end_overdue(self, ages: Array) -> bool:
        """End the episodes that keep a round from ending for too long. If there are any, the envs must be reset."""
        if not self.moves_singly:  # `ages` begin again at each lost life
            lasted = [self.current[group].steps // len(rows) for group, rows in enumerate(self.groups)]
            ages = np.maximum(ages, np.take(lasted, self._group_of))
        if not (is_overdue := ~self.is_done & (ages >= self.settings.max_round_steps)).any():
            return False
        overdue = np.flatnonzero(is_overdue & (self._has_following() | (not self.moves_singly))).tolist()
        for env in overdue:
            self.add_episode(Episode(env, self.returns.item(env), ages.item(env), {}))
        return bool(overdue)

    def pop_finished(self) -> list[Round]:
        """Where a group has no following round, it needs a current one afterwards."""
        groups = np.flatnonzero(np.logical_and.reduceat(self.is_done, self._firsts)).tolist()
        if not self.moves_singly:
            has_trial = not all(played.learns for played in self.current.values())
            if not (self.is_done.all() and (has_trial or any(map(self._is_long_enough, groups)))):
                return []
        finished = [self.current.pop(group) for group in groups]
        for group in groups:
            self.is_done[self.groups[group]] = False
            if group in self.following:
                self.current[group] = self.following.pop(group)
        return finished

    def get_state(self) -> dict[str, Any]:
        rounds = {
            name: [[group, vars(played)] for group, played in getattr(self, name).items()]
            for name in ("current", "following")
        }
        layout = [len(self.is_done), len(self.groups), self.moves_singly]
        return rounds | {"layout": layout, "is_done": self.is_done.tolist(), "returns": self.returns.tolist()}

    def set_state(self, state: dict[str, Any]) -> bool:
        """Whether it fits these envs and groups."""
        if state["layout"] != [len(self.is_done), len(self.groups), self.moves_singly]:
            return False
        for name in ("current", "following"):
            for group, fields in state[name]:
                outcomes = [Outcome(*outcome) for outcome in fields["outcomes"]]
                getattr(self, name)[group] = Round(**fields | {"outcomes": outcomes})
        self.is_done[:], self.returns[:] = state["is_done"], state["returns"]
        return True

    def set_first_format_state(self, saved: dict[str, Any] | None, tally: dict[str, Any]) -> bool:
        """Version 1 of the `levels` format has one round for all envs, with a level for each group or one for all."""
        if (
            not saved
            or len(tally["rewards"]) != len(self.is_done)
            or len(saved["entries"]) not in (1, len(self.groups))
        ):
            return False
        for group, rows in enumerate(self.groups):
            regret_sum, steps = (sum(tally[name][rows.start : rows.stop]) for name in ("value_loss", "valid_steps"))
            entry = saved["entries"][group % len(saved["entries"])]
            self.current[group] = Round(entry, saved["learns"], regret_sum=regret_sum, steps=steps)
        for fields in filter(None, tally["episodes"]):
            self.add_episode(Episode(*fields))
        self.returns[:] = tally["rewards"]
        return True
