"""Automatic domain randomisation (OpenAI 2019, arXiv:1910.07113): each bound moves out once the agent copes at it."""

import json
import statistics
from collections.abc import Callable

from corral.core.errors import InputError
from corral.curricula.curriculum import RandomLevels
from corral.curricula.learnability import succeeded
from corral.curricula.ranges import Ranges
from corral.curricula.rounds import Entry, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels, to_text

_AT_A_BOUND = 0.5  # the share of levels
_STAGES = 5  # from the simplest level to a range's end
_COPES, _FAILS = 0.7, 0.3  # rates of success at a bound


class Widening(RandomLevels):
    """Bound 2i is the low one of argument i, and bound 2i + 1 its high one."""

    state = (*RandomLevels.state, "stages", "results", "has_verdicts")
    has_verdicts = False  # whether any episode has been called a success or a failure

    def __init__(self, settings: CurriculumSettings, levels: Levels, envs: int, keep: Callable[[Entry], None]) -> None:
        super().__init__(settings, levels, envs, keep)
        if not isinstance(levels.space, Ranges):
            raise InputError("The widening curriculum needs ranges, as in: --range wind_power=0:20")
        self.ranges = levels.space
        self.stages = [0] * 2 * len(self.ranges.limits)  # how far out each bound is
        self.results: list[list[bool]] = [[] for _ in self.stages]  # at each bound, since it was last judged

    def _bounds(self) -> list[tuple[str, float]]:
        start = self.ranges.simplest()
        ends = [(name, end) for name, pair in self.ranges.limits.items() for end in pair]
        return [
            (name, self.ranges.allowed(name, start[name] + (end - start[name]) * stage / _STAGES))
            for (name, end), stage in zip(ends, self.stages, strict=True)
        ]

    def plan(self, count: int) -> list[Round]:
        bounds, rounds = self._bounds(), []
        limits = {name: (low, high) for (name, low), (_, high) in zip(bounds[::2], bounds[1::2], strict=True)}
        moving = [bound for bound, stage in zip(bounds, self.stages, strict=True) if stage < _STAGES]
        for _ in range(count):
            level = self.ranges.draw_within(limits, self.generator)
            if moving and self.generator.random() < _AT_A_BOUND:
                level.update([moving[self.generator.integers(len(moving))]])
            rounds.append(Round(Entry(to_text(level))))
        return rounds

    def review(self, played: list[Round]) -> None:
        super().review(played)
        verdicts = [succeeded(one.outcomes[0], self.settings.threshold) for one in played]
        self.has_verdicts |= any(verdict is not None for verdict in verdicts)
        if not self.has_verdicts:
            raise InputError("The env reports no is_success. Say which return is one, as in: --set threshold=200")
        for one, has_won in zip(played, map(bool, verdicts), strict=True):  # an episode that was cut short has none
            level = json.loads(one.entry.level)
            for bound, (name, value) in enumerate(self._bounds()):
                if level[name] == value and self.stages[bound] < _STAGES:
                    self._note(bound, has_won)

    def _note(self, bound: int, has_won: bool) -> None:
        (results := self.results[bound]).append(has_won)
        if len(results) >= self.settings.level_episodes:
            rate = statistics.fmean(results)
            self.stages[bound] = max(self.stages[bound] + (rate >= _COPES) - (rate <= _FAILS), 0)
            results.clear()

    def describe(self) -> str:
        return f"{self.width} at a time, from {self.levels.simplest()} outwards"

    def metrics(self) -> dict[str, float]:
        bounds = enumerate(self._bounds())
        return {f"{name}_{'high' if bound % 2 else 'low'}": value for bound, (name, value) in bounds}
