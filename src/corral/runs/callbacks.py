"""Hooks for code that watches or steers a run. Corral's own display, videos and tracker use them too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from corral.nn.policy import Policy
from corral.runs.config import Config
from corral.runs.evaluation import Evaluation
from corral.runs.progress import Progress


class TrainerView(Protocol):
    """The part of `corral.Trainer` that Corral's own callbacks read."""

    out: Path | None
    progress: Progress

    @property
    def config(self) -> Config: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def plan(self) -> str: ...
    @property
    def steps(self) -> int: ...
    @property
    def stop_reason(self) -> str | None: ...


class Callback:
    """Override what you need. Hooks get the `corral.Trainer` between updates, and may call `trainer.stop()`."""

    def on_start(self, trainer: Any) -> None:
        """A `learn` call begins."""

    def on_update(self, trainer: Any) -> None:
        """The policy has learned from one more rollout."""

    def on_evaluation(self, trainer: Any, result: Evaluation) -> None:
        """A periodic evaluation has finished."""

    def on_log(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """A row went to the logs, with TensorBoard's names."""

    def on_video(self, trainer: Any, path: Path) -> None:
        """A clip was written."""

    def on_end(self, trainer: Any) -> None:
        """The `learn` call is over, also if it failed. What could be saved has been."""

    def on_close(self, trainer: Any) -> None:
        """The trainer is closing: let go of what you hold."""
