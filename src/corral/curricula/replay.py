"""Prioritised level replay (Jiang et al. 2021, arXiv:2010.03934, and its robust form, arXiv:2110.02439) and ACCEL
(Parker-Holder et al. 2022, arXiv:2203.01302). Both hold the levels of most regret, and replay them.
"""

import heapq
from collections.abc import Callable

import numpy as np

from corral.core.spaces import Array
from corral.curricula.curriculum import Curriculum
from corral.curricula.rounds import Entry, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels


def draw_replays(
    generator: np.random.Generator, regrets: Array, ages: Array, count: int, temperature: float, staleness: float
) -> list[int]:
    """`count` different indices. The first is i with the chance

        (1 - staleness) * P_rank(i) + staleness * P_age(i),   P_rank ~ rank ** (-1 / temperature),   P_age ~ age

    and each later one likewise, among those that are left. With replacement, one level would fill most envs.
    """
    ranks = np.empty(len(regrets))
    ranks[np.argsort(-regrets, kind="stable")] = np.arange(1, len(regrets) + 1)
    log_weights = np.array([-np.log(ranks) / temperature, np.log(ages)])
    # Sorting by log weight plus Gumbel noise is drawing without replacement.
    orders = np.argsort(-log_weights - generator.gumbel(size=log_weights.shape))[:, :count]
    by_rank, by_age = map(iter, orders.tolist())
    chosen: dict[int, None] = {}
    for is_by_age in generator.random(count) < staleness:
        chosen[next(index for index in (by_age if is_by_age else by_rank) if index not in chosen)] = None
    return list(chosen)


class PrioritizedReplay(Curriculum):
    needs_regret = True
    state = ("buffer", "rounds", "replayed")

    def __init__(self, settings: CurriculumSettings, levels: Levels, envs: int, keep: Callable[[Entry], None]) -> None:
        super().__init__(settings, levels, envs, keep)
        self.buffer: list[Entry] = []
        self.rounds = 0
        self.replayed: list[Entry] = []  # in the last round

    def plan(self) -> Round:
        settings, mutations = self.settings, self._mutations()
        room = self.width - len(mutations)
        if not settings.robust:  # a blend in every round teaches far better than rounds of one kind in turn
            replays = self._replays(self.generator.binomial(room, settings.replay_rate))
            return Round(mutations + replays + self._generated(room - len(replays)), learns=True)
        if not mutations and self.buffer and self.generator.random() < settings.replay_rate:
            return Round(self._replays(room), learns=True)
        return Round(mutations or self._generated(room), learns=False)

    def _generated(self, count: int) -> list[Entry]:
        return [Entry(self.levels.generate()) for _ in range(count)]

    def _mutations(self) -> list[Entry]:
        return []

    def _replays(self, most: int) -> list[Entry]:
        settings, count = self.settings, min(most, len(self.buffer))
        regrets = np.array([entry.regret for entry in self.buffer], float)
        ages = self.rounds + 1 - np.array([entry.played_in for entry in self.buffer])
        chosen = draw_replays(self.generator, regrets, ages, count, settings.temperature, settings.staleness)
        return [self.buffer[index] for index in chosen]

    def review(self, played: Round, steps: int) -> None:
        self.rounds += 1
        for entry in played.entries:
            entry.played_in = self.rounds
        self.replayed = [entry for entry in played.entries if entry.id is not None]
        self._admit([entry for entry in played.entries if entry.id is None])

    def _admit(self, entries: list[Entry]) -> None:
        """A full buffer takes a level only in place of one with less regret."""
        held = {entry.level for entry in self.buffer}
        buffer = self.buffer + list({entry.level: entry for entry in entries if entry.level not in held}.values())
        if len(buffer) > self.settings.level_buffer:
            buffer = heapq.nlargest(self.settings.level_buffer, buffer, key=lambda entry: entry.regret or 0)
        for entry in buffer:
            if entry.id is None:
                self.keep(entry)
        self.buffer = buffer

    def describe(self) -> str:
        settings = self.settings
        replays = f"{settings.replay_rate:.0%} replays" + " (robust)" * settings.robust
        return f"{self.width} at a time, {replays}, a buffer of {settings.level_buffer:,}"

    def metrics(self) -> dict[str, float]:
        return {"buffer": len(self.buffer)}


class Accel(PrioritizedReplay):
    """Each replayed level is followed, in the next round, by a mutation of it."""

    def _mutations(self) -> list[Entry]:
        parents = self.replayed[: self.width]
        edits = self.generator.integers(1, self.settings.max_edits + 1, len(parents)).tolist()
        pairs = zip(parents, edits, strict=True)
        return [parent.child(self.levels.mutate(parent.level, count)) for parent, count in pairs]

    def describe(self) -> str:
        return f"{super().describe()}, up to {self.settings.max_edits} edits"

    def lineage_end(self) -> Entry | None:
        return max(self.buffer, key=lambda entry: (entry.generation, entry.regret), default=None)
