"""Train on one level. Once the agent beats it, mutate it again and again, up to the first that it does not beat."""

from corral.core.notices import notice
from corral.curricula.curriculum import Curriculum
from corral.curricula.rounds import Entry, Round


class Threshold(Curriculum):
    """Several successive mutations are tried in one round, and judged in order."""

    state = ("current", "trained_steps", "chain", "earlier", "mutations", "hardest", "has_given_up")

    current: Entry | None = None
    trained_steps = 0  # since the current level was last judged
    chain: list[Entry] | None = None  # the levels on trial
    earlier: list[list[float]] | None = None  # their returns in earlier rounds, where one has too few envs
    mutations = 0
    hardest: Entry | None = None  # of the mutations that were beaten
    has_given_up = False

    def plan(self) -> Round:
        if self.current is None:
            self.current = Entry(self.levels.simplest())
        if self.chain is None:
            return Round([self.current], learns=True)
        if self.earlier is None:
            last = self.chain[-1] if self.chain else None
            self.chain = self._next_chain(self.current, last)
            self.earlier = [[] for _ in self.chain]
        del self.chain[self.width :], self.earlier[self.width :]  # after a resume with fewer envs
        return Round(self.chain, learns=False)

    def _next_chain(self, current: Entry, last: Entry | None) -> list[Entry]:
        """The chain starts with the current level, since training episodes are too few or too old to judge it by."""
        links = [] if last else [current]
        count = min(self.width, max(self.envs // self.settings.level_episodes, 1))
        allowed = len(links) + max(self.settings.max_mutations - self.mutations, 1)
        while len(links) < min(count, allowed):
            last = current.child(self.levels.mutate((last or current).level))
            links.append(last)
        return links

    def review(self, played: Round, steps: int) -> None:
        if played.learns:
            self._review_training(played.entries[0], steps)
            return
        assert self.earlier is not None
        for entry, returns in zip(played.entries, self.earlier, strict=True):
            returns += entry.returns
            entry.returns = returns.copy()
        if min(map(len, self.earlier)) >= self.settings.level_episodes:
            self.earlier = None
            self._judge(played.entries)

    def _review_training(self, entry: Entry, steps: int) -> None:
        self.keep(entry)
        self.trained_steps += steps
        if self.trained_steps >= self.settings.stage_steps and self._is_beaten(entry):
            self.chain, self.mutations, self.hardest = [], 0, None

    def _judge(self, links: list[Entry]) -> None:
        for entry in links:
            if not self._is_beaten(entry):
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
        self.current, self.chain, self.trained_steps = entry, None, 0
        self.keep(entry)

    def _is_beaten(self, entry: Entry) -> bool:
        assert self.settings.threshold is not None
        return entry.reward > self.settings.threshold

    def describe(self) -> str:
        return f"one level, mutated while its mean return is above {self.settings.threshold:g}"

    def lineage_end(self) -> Entry | None:
        return self.current
