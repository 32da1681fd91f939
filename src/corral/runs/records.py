"""What a run writes to its folder, and when."""

import time
from contextlib import suppress
from pathlib import Path

from corral.core.errors import CorralError, InputError
from corral.core.notices import notice
from corral.policy.file import read_score, write_policy
from corral.runs import checkpoints, stored_config, trust
from corral.runs.agent import Agent
from corral.runs.checkpoints import Checkpoint
from corral.runs.folder import RunFolder
from corral.runs.logs import RunLogs, read_progress
from corral.runs.progress import Progress, is_due

_SECONDS_BETWEEN_CHECKPOINTS = 60


class Records:
    def __init__(self, folder: RunFolder, agent: Agent, progress: Progress, checkpoint: Checkpoint | None) -> None:
        self.folder, self.agent, self.progress = folder, agent, progress
        self.has_checkpoint = checkpoint is not None
        self.saved_steps, self.saved_time = progress.steps, time.monotonic()
        agent.policy.steps = progress.steps
        # The best policy may be newer than the checkpoint, and must not give way to a worse one.
        with suppress(InputError):
            progress.best = read_score(folder.best)
        self.write_config()
        self.logs = RunLogs(folder, agent.envs.name, checkpoint.header["logs"] if checkpoint else None)

    @staticmethod
    def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
        checkpoint = checkpoints.read_newest(folder.checkpoints)
        if checkpoint is None:
            if folder.policy.exists() or read_progress(folder.progress):
                raise InputError(f"{folder.path} has lost its checkpoints. Start a new run from it with init_from.")
            notice("The run ended before its first checkpoint, so it starts from the beginning.")
        return checkpoint

    def write_config(self) -> None:
        data = stored_config.to_data(self.agent.config)
        trust.remember(data)
        self.folder.write_config(data)

    def save(self) -> Path:
        """A checkpoint, and the latest policy."""
        with self.progress.timing("logging"):
            state = self.agent.checkpoint()
            header = {**state.header, "progress": self.progress.to_data(), "logs": self.logs.sync()}
            steps, keep = self.progress.steps, self.agent.config.keep_checkpoints
            path = checkpoints.write_checkpoint(self.folder.checkpoints, steps, Checkpoint(header, state.groups), keep)
            write_policy(self.folder.policy, self.agent.policy)
        self.has_checkpoint, self.saved_steps, self.saved_time = True, steps, time.monotonic()
        return path

    def save_if_due(self) -> None:
        every, steps = self.agent.config.checkpoint_every, self.progress.steps
        overdue = time.monotonic() - self.saved_time > _SECONDS_BETWEEN_CHECKPOINTS
        if steps < self.progress.goal and (is_due(every, self.saved_steps, steps) if every else overdue):
            self.save()

    def save_best(self, score: float) -> None:
        write_policy(self.folder.best, self.agent.policy, score)

    def rescue(self) -> None:
        """Save during a failure, without hiding it behind another."""
        if self.progress.steps > self.saved_steps:
            with suppress(CorralError):
                self.save()
