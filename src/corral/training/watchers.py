"""The callbacks that a run's settings ask for."""

from collections.abc import Callable
from pathlib import Path

from corral.core.errors import InputError
from corral.reporting.report.reporter import Reporter
from corral.runs.agent import Agent
from corral.runs.callbacks import Callback
from corral.runs.storage.folder import RunFolder


def watchers_for(agent: Agent, folder: RunFolder | None, on_video: Callable[[Path], None]) -> list[Callback]:
    """Raises, before anything is written, where one of them could not work."""
    watchers: list[Callback] = [Reporter(folder)] if folder else []
    if agent.config.wandb:
        from corral.integrations.wandb.tracker import Tracker

        watchers.append(Tracker(agent.config, folder))
    if agent.config.video_every:
        if folder is None:
            raise InputError("video_every needs a run folder for its clips: pass out= to Trainer.")
        from corral.reporting.viewing.video import Clips  # only a run that films pays for importing PyAV

        watchers.append(Clips(agent, folder, on_video))
    return watchers
