"""The interface of a curriculum, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from corral.curricula.rounds import Entry, Round
from corral.curricula.settings import CurriculumSettings
from corral.curricula.space import Levels


class Curriculum(ABC):
    """Chooses the next levels from the scores of earlier ones. It never sees an env or a policy.

    Rounds end in any order, and an env's next one is planned before its present one has been reviewed.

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
    def plan(self, count: int) -> list[Round]:
        """That many new rounds."""

    @abstractmethod
    def review(self, played: list[Round]) -> None:
        """Take in finished rounds, whose entries hold their scores."""

    @abstractmethod
    def describe(self) -> str:
        """A line for the printed plan."""

    def forget_rounds(self) -> None:  # noqa: B027
        """Those that it has planned will never be reviewed, as after a resume with other envs."""

    def lineage_end(self) -> Entry | None:
        """The level whose ancestors the report shows."""
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.state}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.state if name in state})


class RandomLevels(Curriculum):
    """A new level in every round. One in `width` is kept, for the report."""

    state: ClassVar[tuple[str, ...]] = ("reviewed",)
    reviewed = 0

    def plan(self, count: int) -> list[Round]:
        return [Round(Entry(self.levels.generate())) for _ in range(count)]

    def review(self, played: list[Round]) -> None:
        for one in played[-self.reviewed % self.width :: self.width]:
            self.keep(one.entry)
        self.reviewed += len(played)

    def describe(self) -> str:
        return f"{self.width} new at a time"
