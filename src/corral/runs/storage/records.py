"""What a run writes to its folder, and when."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.algorithms.base import Groups
from corral.core.errors import CorralError, InputError, TrainingError
from corral.core.files import replace_file, writing
from corral.core.notices import notice
from corral.runs.agent import Agent
from corral.runs.progress import Progress, is_due
from corral.runs.storage import agent_state, checkpoints, given_again, stored_config, trust
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.env_changes import edited_since
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import RunLogs
from corral.runs.storage.policy_file import read_header, write_policy
from corral.runs.storage.provenance import Provenance

_SECONDS_TO_FIRST_CHECKPOINT, _SECONDS_BETWEEN_CHECKPOINTS = 2, 60  # the pause doubles from the one to the other
_SHARE_FOR_CHECKPOINTS = 0.05  # of the time, at most; one with a replay can be gigabytes


class Records:
    """Writes a run's config, logs, policies and checkpoints.

    Args:
        folder: The run folder, already locked.
        agent: Whose state is saved.
        progress: The run's counters, which are saved with it.
        checkpoint: The one that the run resumes from, if any. The logs are truncated to its step.
    """

    def __init__(self, folder: RunFolder, agent: Agent, progress: Progress, checkpoint: Checkpoint | None) -> None:
        self.folder, self.agent, self.progress = folder, agent, progress
        self.has_saved, self.saved_steps, self.saved_time = False, progress.steps, time.monotonic()
        self.saving_seconds = 0.0
        self._provenance: Provenance | None = None  # of a resume, until it has trained
        self.first_update_time: float | None = None
        agent.policy.steps = progress.steps
        # Not `progress.best`: the file may be newer than the checkpoint, and must not be replaced by a worse one.
        self.best_score: float | None = None
        self.outdated_best: Path | None = None  # where the file goes if its score is from another env
        if best := read_header(folder.best):
            is_same = stored_config.same_recipe(best["env"], agent.policy.env, stored_config.RECIPE)
            if is_same and not edited_since(best, agent.policy):
                self.best_score = best["score"] if isinstance(best.get("score"), float) else None
            else:
                self.outdated_best = folder.best.with_stem(f"best-at-{int(best['steps'])}")
                progress.forget_scores()
                progress.scores.points.clear()
        self.write_config()
        self.logs = RunLogs(folder, agent.envs.name, checkpoint.header["logs"] if checkpoint else None)
        if checkpoint and read_header(folder.policy).get("steps", -1) < progress.steps:  # killed between the two files
            write_policy(folder.policy, agent.policy)

    @property
    def has_best(self) -> bool:
        return self.best_score is not None or self.outdated_best is not None

    def write_config(self) -> None:
        data = stored_config.to_data(self.agent.config)
        trust.remember(data)
        self.credential_flags = given_again.flags_for(data)  # which a resume needs
        if self.progress.auto and not self.progress.auto.learner:
            trust.remember(data := self.progress.auto.without_stand_in(data))
        self.folder.write_config(data)

    def note_provenance(self, given: Mapping[str, Any], is_resumed: bool) -> None:
        """`given` are the user's settings, and in a resume only those that change."""
        names = {name for name, value in given.items() if not (isinstance(value, str) and value == "auto")}
        provenance = Provenance.of(self.agent.policy.simulator, names, is_auto=self.progress.auto is not None)
        if not is_resumed:
            provenance.write(self.folder.provenance)
            return
        earlier = Provenance(given=sorted(self.agent.config.model_fields_set))
        with suppress(InputError):
            earlier = Provenance.read(self.folder.provenance) or earlier
        self._provenance = provenance.after(earlier)

    def save(self, with_episodes: bool = True) -> Path:
        """Write a checkpoint and the latest policy. Without `with_episodes`, it makes no call to a simulator."""
        started, agent = time.monotonic(), self.agent
        episodes = agent_state.episode_groups(agent) if with_episodes else {}  # outside the lock, since it may hang
        with agent.lock:
            if not all(parameter.isfinite().all() for one in agent.learners for parameter in one.policy.parameters()):
                raise TrainingError("The policy's weights are not finite, so the last checkpoint stays as it is.")
            state = agent_state.checkpoint(agent)
            header = {**state.header, **self.progress.to_data(), "logs": self.logs.sync()}
            try:
                path = self._write(header, state.groups | episodes)
            except (ValueError, TypeError) as error:
                path = self._write(header, state.groups)
                agent.env_state.report(error)
            write_policy(self.folder.policy, agent.policy)
            if self._provenance and self.progress.steps > self.saved_steps:
                self._provenance.write(self.folder.provenance)
                self._provenance = None
            self.has_saved, self.saved_steps, self.saved_time = True, self.progress.steps, time.monotonic()
        self.saving_seconds = self.saved_time - started
        return path

    def _write(self, header: dict[str, Any], groups: Groups) -> Path:
        folder, agent = self.folder.checkpoints, self.agent
        checkpoint, keep = Checkpoint(header, groups, agent.replay_files), agent.config.keep_checkpoints
        path, agent.replay_files = checkpoints.write_checkpoint(folder, self.progress.steps, checkpoint, keep)
        return path

    def save_if_due(self) -> None:
        """Called after each update."""
        every, steps, now = self.agent.config.checkpoint_every, self.progress.steps, time.monotonic()
        first = self.first_update_time = self.first_update_time or now
        doubled = max(first + _SECONDS_TO_FIRST_CHECKPOINT, 2 * self.saved_time - first)
        due = min(doubled, self.saved_time + _SECONDS_BETWEEN_CHECKPOINTS)
        overdue = now > max(due, self.saved_time + self.saving_seconds / _SHARE_FOR_CHECKPOINTS)
        if steps < self.progress.goal and (is_due(every, self.saved_steps, steps) if every else overdue):
            with self.progress.timing("logging"):
                self.save()

    def save_if_best(self, score: float | None) -> None:
        """Without a score the policy is saved in any case, and the next one that has a score replaces it."""
        if self.outdated_best:
            with writing(self.outdated_best), suppress(FileNotFoundError):
                replace_file(self.folder.best, self.outdated_best)
                notice(f"The env has changed, so scores start anew. The earlier best is {self.outdated_best.name}.")
            self.outdated_best = None
        if self.best_score is None or score is None or score >= self.best_score:
            write_policy(self.folder.best, self.agent.policy, score)
            self.best_score = score

    def rescue(self) -> None:
        """Save during a failure, without hiding it behind another."""
        if self.progress.steps > self.saved_steps and self.agent.rounds.is_consistent:
            with suppress(CorralError):
                self.save()

    def rescue_while_stuck(self) -> None:
        """Save from another thread, while the training thread waits for a simulator."""
        if self.progress.steps > self.saved_steps and self.agent.lock.acquire(blocking=False):
            try:
                if self.agent.rounds.is_consistent:
                    self.save(with_episodes=False)
            except CorralError as error:
                notice(str(error))
            finally:
                self.agent.lock.release()
