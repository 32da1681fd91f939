"""Prioritised level replay (Jiang et al. 2021, arXiv:2010.03934, and its robust form, arXiv:2110.02439) and ACCEL
(Parker-Holder et al. 2022, arXiv:2203.01302). Both hold the levels of most regret, and replay them.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from corral.core.spaces import Array
from corral.curricula.curriculum import Curriculum
from corral.curricula.rounds import Entry, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels


def draw_replays(
    generator: np.random.Generator, priorities: Array, ages: Array, count: int, temperature: float, staleness: float
) -> list[int]:
    """`count` different indices. The first is i with the chance

        (1 - staleness) * P_rank(i) + staleness * P_age(i),   P_rank ~ rank ** (-1 / temperature),   P_age ~ age

    and each later one likewise, among those that are left. With replacement, one level would fill most envs.
    """
    ranks = np.empty(len(priorities))
    ranks[np.argsort(-priorities, kind="stable")] = np.arange(1, len(priorities) + 1)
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
    state: ClassVar[tuple[str, ...]] = ("buffer", "rounds")

    def __init__(self, settings: CurriculumSettings, levels: Levels, envs: int, keep: Callable[[Entry], None]) -> None:
        super().__init__(settings, levels, envs, keep)
        self.buffer: list[Entry] = []
        self.rounds = 0  # how often some were reviewed, which is the clock of staleness
        self.replayed: list[Entry] = []  # those that wait to be mutated, which only `Accel` adds to

    def priorities(self, entries: list[Entry]) -> Array:
        return np.array([entry.regret for entry in entries], float)

    def plan(self, count: int) -> list[Round]:
        parents, self.replayed = self.replayed[:count], self.replayed[count:]
        replays = self._replays(self.generator.binomial(count - len(parents), self.settings.replay_rate))
        new = [*map(self._mutated, parents)]
        new += [Entry(self.levels.generate()) for _ in range(count - len(parents) - len(replays))]
        rounds = [*map(Round, replays), *(Round(entry, learns=not self.settings.robust) for entry in new)]
        return [rounds[index] for index in self.generator.permutation(count)]

    def _mutated(self, parent: Entry) -> Entry:
        edits = int(self.generator.integers(1, self.settings.max_edits + 1))
        return parent.child(self.levels.mutate(parent.level, edits))

    def _replays(self, most: int) -> list[Entry]:
        if not (count := min(most, len(self.buffer))):
            return []
        settings, priorities = self.settings, self.priorities(self.buffer)
        ages = self.rounds + 1 - np.array([entry.played_in for entry in self.buffer])
        chosen = draw_replays(self.generator, priorities, ages, count, settings.temperature, settings.staleness)
        for index in chosen:
            self.buffer[index].played_in = self.rounds
        return [self.buffer[index] for index in chosen]

    def review(self, played: list[Round]) -> None:
        self.rounds += 1
        for one in played:
            one.entry.played_in = self.rounds
        self._admit([one.entry for one in played if one.entry.id is None])

    def _admit(self, entries: list[Entry]) -> None:
        """A full buffer takes a level only in place of one with a lower priority."""
        if not entries:
            return
        held = {entry.level for entry in self.buffer}
        buffer = self.buffer + list({entry.level: entry for entry in entries if entry.level not in held}.values())
        if len(buffer) > self.settings.level_buffer:
            order = np.argsort(-self.priorities(buffer), kind="stable")[: self.settings.level_buffer]
            buffer = [buffer[index] for index in order.tolist()]
        for entry in buffer:
            if entry.id is None:
                self.keep(entry)
        self.buffer = buffer

    def describe(self) -> str:
        settings = self.settings
        replays = f"{settings.replay_rate:.0%} replays{' (robust)' if settings.robust else ''}"
        return f"{self.width} at a time, {replays}, a buffer of {settings.level_buffer:,}"

    def metrics(self) -> dict[str, float]:
        return {"buffer": len(self.buffer)}


class Accel(PrioritizedReplay):
    """Each replayed level is followed by a mutation of it."""

    state = (*PrioritizedReplay.state, "replayed")

    def review(self, played: list[Round]) -> None:
        self.replayed += [one.entry for one in played if one.entry.id is not None]
        super().review(played)

    def describe(self) -> str:
        return f"{super().describe()}, up to {self.settings.max_edits} edits"

    def lineage_end(self) -> Entry | None:
        return max(self.buffer, key=lambda entry: (entry.generation, entry.regret), default=None)
