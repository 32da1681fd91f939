"""Where a curriculum joins the training loop."""

from collections.abc import Callable, Sequence

from corral.core.spaces import Array
from corral.envs.engine.buffers import Episode


class CurriculumHook:
    """Chooses what the agent meets. This one leaves that to the env; `corral.curricula` has one that does not."""

    @property
    def learns(self) -> bool:
        """Whether the rollout under way goes to the learner. Its steps count either way."""
        return True

    def review(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """After each update, with the episodes that its rollout ended. Returns those that the logged means take in."""
        return episodes

    def examine(self, returns: list[float], after_step: Callable[[], None]) -> None:
        """After each periodic evaluation, with its returns. `after_step` is for any episodes of its own."""

    def metrics(self) -> dict[str, float]:
        """For the next row of the logs."""
        return {}

    def get_state(self) -> dict[str, Array]:
        """Its part of a checkpoint."""
        return {}
