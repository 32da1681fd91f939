"""The callbacks of a run: those that its settings ask for, and the user's own."""

from collections.abc import Callable, Iterable
from pathlib import Path

from corral.core.errors import InputError
from corral.reporting.report.reporter import Reporter
from corral.runs.agent import Agent
from corral.runs.callbacks import Callback
from corral.runs.storage.folder import RunFolder


def built_in_callbacks(agent: Agent, folder: RunFolder | None, on_video: Callable[[Path], None]) -> list[Callback]:
    """The report, W&B and video clips. If one of them could not work, this raises before anything is written."""
    callbacks: list[Callback] = [Reporter(folder)] if folder else []
    if agent.config.wandb:
        from corral.integrations.wandb.tracker import Tracker

        callbacks.append(Tracker(agent.config, folder))
    if agent.config.video_every:
        if folder is None:
            raise InputError("video_every needs a run folder for its clips: pass out= to Trainer.")
        from corral.reporting.viewing.video import Clips  # here, since PyAV is slow to import

        callbacks.append(Clips(agent, folder, on_video))
    return callbacks


def checked_callbacks(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks takes instances of corral.Callback, not {callback!r}.")
    return listed


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
