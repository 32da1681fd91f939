"""Train on one level. Once the agent beats it, mutate it again and again, up to the first that it does not beat."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from corral.core.notices import notice
from corral.curricula.curriculum import Curriculum
from corral.curricula.rounds import Entry, Round


class Threshold(Curriculum):
    """Several successive mutations are tried at once, and judged in order. Envs that no trial needs go on training."""

    state = (
        *("current", "trained_steps", "recent", "chain", "earlier", "unplanned", "episodes"),
        *("mutations", "hardest", "has_given_up"),
    )

    current: Entry | None = None
    trained_steps = 0  # since the current level was last judged
    recent: Sequence[float] = ()  # its latest returns in training
    chain: list[Entry] | None = None  # the levels on trial
    earlier: list[list[float]] | None = None  # their returns so far
    unplanned: list[Entry] | None = None  # a level of the chain for each round that it still needs
    episodes = 0  # that each of them needs; a resume may change the setting once their rounds are planned
    mutations = 0
    hardest: Entry | None = None  # of the mutations that were beaten
    has_given_up = False

    def plan(self, count: int) -> list[Round]:
        current = self.current = self.current or Entry(self.levels.simplest())
        if self.chain is not None and self.earlier is None:
            self.chain = self._next_chain(current, self.chain[-1] if self.chain else None)
            self.earlier, self.episodes = [[] for _ in self.chain], self.settings.level_episodes
        if self.chain and self.earlier and self.unplanned is None:
            lacking = (self.episodes - len(returns) for returns in self.earlier)
            rounds = (math.ceil(episodes / (self.envs // self.width)) for episodes in lacking)
            self.unplanned = [entry for entry, needed in zip(self.chain, rounds, strict=True) for _ in range(needed)]
        return [Round(self.unplanned.pop(0), learns=False) if self.unplanned else Round(current) for _ in range(count)]

    def set_state(self, state: dict[str, Any]) -> None:
        """Version 1 of the `levels` format lacks `episodes`. Its trials had at least one more round to come."""
        fewest = min(map(len, state["earlier"] or [[]]))
        super().set_state({"episodes": max(self.settings.level_episodes, fewest + 1)} | state)

    def forget_rounds(self) -> None:
        self.unplanned = None

    def _next_chain(self, current: Entry, last: Entry | None) -> list[Entry]:
        """The chain starts with the current level, since training episodes are too old to judge it by."""
        links = [] if last else [current]
        count = min(self.width, max(self.envs // self.settings.level_episodes, 1))
        allowed = len(links) + max(self.settings.max_mutations - self.mutations, 1)
        while len(links) < min(count, allowed):
            last = current.child(self.levels.mutate((last or current).level))
            links.append(last)
        return links

    def review(self, played: list[Round]) -> None:
        for one in played:
            if one.learns and one.entry is self.current and self.chain is None:
                self._review_training(one)
            elif not one.learns and self.chain and self.earlier:
                self._review_trial(one, self.chain, self.earlier)

    def _review_training(self, played: Round) -> None:
        self.keep(played.entry)
        self.trained_steps += played.steps
        self.recent = [*self.recent, *played.first_returns().values()][-self.envs :]
        if self.trained_steps >= self.settings.stage_steps and self._is_beaten(self.recent):
            self.chain, self.mutations, self.hardest = [], 0, None

    def _review_trial(self, played: Round, chain: list[Entry], earlier: list[list[float]]) -> None:
        for entry, returns in zip(chain, earlier, strict=True):
            returns += played.first_returns().values() if entry is played.entry else ()
        if min(map(len, earlier)) < self.episodes:
            return
        self.earlier = self.unplanned = None
        for entry, returns in zip(chain, earlier, strict=True):
            entry.returns = returns
        self._judge(chain)

    def _judge(self, links: list[Entry]) -> None:
        for entry in links:
            if not self._is_beaten(entry.returns):
                self._train_on(entry)
                return
            if entry is not self.current:
                self.mutations += 1
                self.hardest = entry if self.hardest is None or entry.reward <= self.hardest.reward else self.hardest
        if self.hardest and self.mutations >= self.settings.max_mutations:
            if not self.has_given_up:
                notice(
                    f"None of {self.mutations} mutations was too hard: the lowest mean return, "
                    f"{self.hardest.reward:.3g}, is above the threshold of {self.settings.threshold:g}. "
                    "Training goes on with that level, here and whenever this happens again."
                )
            self.has_given_up = True
            self._train_on(self.hardest)

    def _train_on(self, entry: Entry) -> None:
        self.current, self.chain, self.trained_steps, self.recent = entry, None, 0, ()
        self.keep(entry)

    def _is_beaten(self, returns: Sequence[float]) -> bool:
        assert self.settings.threshold is not None
        return statistics.fmean(returns) > self.settings.threshold

    def describe(self) -> str:
        return f"one level, mutated while its mean return is above {self.settings.threshold:g}"

    def lineage_end(self) -> Entry | None:
        return self.current if self.current and self.current.id is not None else None
