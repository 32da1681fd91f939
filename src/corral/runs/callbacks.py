"""Hooks for code that watches or steers a run. Corral's own display, videos and tracker use them too."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from corral.runs.evaluation import Evaluation
    from corral.runs.trainer import Trainer


class Callback:
    """Override what you need. Hooks run between updates, and any of them may call `trainer.stop()`."""

    def on_start(self, trainer: "Trainer") -> None:
        """A `learn` call begins."""

    def on_update(self, trainer: "Trainer") -> None:
        """The policy has learned from one more rollout."""

    def on_evaluation(self, trainer: "Trainer", result: "Evaluation") -> None:
        """A periodic evaluation has finished."""

    def on_log(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """A row went to the logs, with TensorBoard's names."""

    def on_video(self, trainer: "Trainer", path: Path) -> None:
        """A clip was written."""

    def on_end(self, trainer: "Trainer") -> None:
        """The `learn` call is over, also if it failed. What could be saved has been."""

    def on_close(self, trainer: "Trainer") -> None:
        """The trainer is closing: let go of what you hold."""
