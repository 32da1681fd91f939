"""Where a curriculum joins the training loop."""

from collections.abc import Callable, Sequence

from corral.core.spaces import Array
from corral.envs.engine.buffers import Episode


class CurriculumHook:
    """What the loop calls on a curriculum. This base class does nothing, and `corral.curricula` subclasses it."""

    def before_rollout(self) -> None:
        """It may change the envs, and begin their episodes."""

    def before_update(self) -> bool:
        """It may keep some of the rollout's steps from the learner, which count all the same. Says if any are left."""
        return True

    def after_update(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Gets the episodes that ended in the rollout, and returns those that count towards the logged means."""
        return episodes

    def load_levels(self) -> None:
        """Give each env the level that it is playing, for a reset that must follow."""

    def after_evaluation(self, returns: list[float], after_step: Callable[[], None]) -> None:
        """Gets a periodic evaluation's returns. If it plays episodes itself, it calls `after_step` after each step."""

    def metrics(self) -> dict[str, float]:
        """For the next row of the logs."""
        return {}

    def get_state(self) -> dict[str, Array]:
        """Its part of a checkpoint."""
        return {}
