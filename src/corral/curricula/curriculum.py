"""The interface of a curriculum, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from corral.curricula.rounds import Entry, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels


class Curriculum(ABC):
    """Chooses the levels of each round from the scores of earlier ones. It never sees an env or a policy.

    Args:
        settings: The curriculum's settings.
        levels: Generates, mutates and measures levels.
        envs: The number of training envs.
        keep: Stores a level, and gives it its id.
    """

    needs_regret: ClassVar[bool] = False
    state: ClassVar[tuple[str, ...]] = ()  # the attributes that a checkpoint holds: numbers, entries, lists of them

    def __init__(self, settings: CurriculumSettings, levels: Levels, envs: int, keep: Callable[[Entry], None]) -> None:
        self.settings, self.levels, self.envs, self.keep = settings, levels, envs, keep
        self.generator, self.width = levels.generator, settings.levels_at_once or 1

    @abstractmethod
    def plan(self) -> Round:
        """The next round, of at most `width` levels."""

    @abstractmethod
    def review(self, played: Round, steps: int) -> None:
        """Take in a finished round, whose entries hold their scores. `steps` is how many env steps it took."""

    @abstractmethod
    def describe(self) -> str:
        """A line for the printed plan."""

    def lineage_end(self) -> Entry | None:
        """The level whose ancestors the report shows."""
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.state}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self.state:
            setattr(self, name, state[name])


class RandomLevels(Curriculum):
    """New levels in every round. One of each round is kept, for the report."""

    def plan(self) -> Round:
        return Round([Entry(self.levels.generate()) for _ in range(self.width)], learns=True)

    def review(self, played: Round, steps: int) -> None:
        self.keep(played.entries[0])

    def describe(self) -> str:
        return f"{self.width} new at a time"
