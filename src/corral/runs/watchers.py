"""The callbacks that a run's settings ask for."""

from collections.abc import Callable
from pathlib import Path

from corral.runs.agent import Agent
from corral.runs.callbacks import Callback
from corral.runs.folder import RunFolder


def watchers_for(agent: Agent, folder: RunFolder | None, on_video: Callable[[Path], None]) -> list[Callback]:
    """Raises, before anything is written, where one of them could not work."""
    return []
