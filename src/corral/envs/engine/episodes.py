"""Raw returns and lengths. They are kept in the parent, from the buffers, so every backend agrees."""

import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.envs.engine.block import State
from corral.envs.engine.buffers import Episode, StepBuffers
from corral.envs.engine.infos import GAME_LENGTH, GAME_RETURN, PARTIAL_EPISODE, STEP_INFO


class EpisodeTracker:
    """With `whole_games` the simulator reports each game's score. An ending without one is only a lost life."""

    def __init__(self, buffers: StepBuffers, whole_games: bool) -> None:
        count = len(buffers.rewards)
        self.finished: list[Episode] = []
        self._buffers = buffers
        self._whole_games = whole_games
        self._returns = np.zeros(count)
        self._return_values: Any = self._returns.data
        self._reward_values: Any = buffers.rewards.data
        self.steps = 0  # that every env has taken
        self._leads = [0] * count  # the steps that each has taken beyond those
        self._early: list[tuple[int, int, Episode]] = []  # a heap of those that ended after `steps`, by step and row
        self._starts = [0] * count
        self._none, self._all = bytes(count), b"\1" * count

    def record(self, metrics: Mapping[int, dict[str, Any]] | None) -> None:
        """Account for the step that is in the buffers."""
        buffers = self._buffers
        self.steps += 1
        if len(self._none) == 1:  # NumPy would take as long as a cheap env's step
            self._return_values[0] += self._reward_values[0]
        else:
            self._returns += buffers.rewards
        # Bytes compare and search several times faster than small arrays do.
        terminated, truncated = buffers.terminated.tobytes(), buffers.truncated.tobytes()
        valid = buffers.valid.tobytes()
        if valid != self._all:
            self.forget(~buffers.valid)
        ended = terminated if truncated == self._none else (buffers.terminated | buffers.truncated).tobytes()
        row = ended.find(1)
        while row >= 0:
            if valid[row]:
                self._finish(row, metrics.get(row, {}) if metrics else {})
            row = ended.find(1, row + 1)
        if self._early:
            self._advance(0)

    def record_rows(self, rows: list[int], metrics: Mapping[int, dict[str, Any]]) -> None:
        """The same for some rows. An episode waits for the slowest env, so that their order is that of lock-step."""
        buffers, leads = self._buffers, self._leads
        for row in rows:
            leads[row] += 1
            self._returns[row] += buffers.rewards[row]
            if not buffers.valid[row]:
                self._begin(row)
            elif buffers.terminated[row] or buffers.truncated[row]:
                self._finish(row, metrics.get(row, {}))
        if 0 not in leads:
            self._advance(1)

    def _advance(self, steps: int) -> None:
        self.steps += steps
        self._leads = [max(lead - steps, 0) for lead in self._leads]
        while self._early and self._early[0][0] <= self.steps:
            self.finished.append(heapq.heappop(self._early)[2])

    def _finish(self, row: int, metrics: dict[str, Any]) -> None:
        step, episode, info = self.steps + self._leads[row], None, metrics.pop(STEP_INFO, {})
        if not (self._whole_games or PARTIAL_EPISODE in metrics):
            episode = Episode(row, self._returns.item(row), step - self._starts[row], metrics, info)
        elif GAME_RETURN in metrics:
            episode = Episode(row, metrics.pop(GAME_RETURN), int(metrics.pop(GAME_LENGTH, 0)), metrics, info)
        if episode and step > self.steps:
            heapq.heappush(self._early, (step, row, episode))
        elif episode:
            self.finished.append(episode)
        self._returns[row], self._starts[row] = 0, step

    def _begin(self, row: int) -> None:
        self._returns[row], self._starts[row] = 0, self.steps + self._leads[row]

    def forget(self, mask: Array) -> None:
        """Drop the episodes under way in these rows."""
        if mask.all():
            self._advance(max(self._leads))
        for row in mask.nonzero()[0].tolist():
            self._begin(row)

    def get_state(self) -> State:
        return {"returns": self._returns.copy(), "lengths": self.steps + np.subtract(self._leads, self._starts)}

    def set_state(self, state: State) -> None:
        self._returns[:] = state["returns"]
        self._starts = (self.steps - state["lengths"]).tolist()
        self.finished.clear()
