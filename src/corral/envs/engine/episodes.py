"""Raw returns and lengths. They are kept in the parent, from the buffers, so every backend agrees."""

from collections.abc import Mapping

import numpy as np

from corral.core.spaces import Array
from corral.envs.engine.block import State
from corral.envs.engine.buffers import Episode, StepBuffers
from corral.envs.engine.infos import GAME_LENGTH, GAME_RETURN


class EpisodeTracker:
    """With `whole_games` the simulator reports each game's score. An ending without one is only a lost life."""

    def __init__(self, buffers: StepBuffers, whole_games: bool) -> None:
        count = len(buffers.rewards)
        self.finished: list[Episode] = []
        self._buffers = buffers
        self._whole_games = whole_games
        self._returns = np.zeros(count)
        self.steps = 0  # of the whole batch
        self._starts = [0] * count
        self._none, self._all = bytes(count), b"\1" * count

    def record(self, metrics: Mapping[int, dict[str, float]] | None) -> None:
        """Account for the step that is in the buffers."""
        buffers = self._buffers
        self.steps += 1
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

    def _finish(self, row: int, metrics: dict[str, float]) -> None:
        if not self._whole_games:
            total, length = self._returns.item(row), self.steps - self._starts[row]
            self.finished.append(Episode(row, total, length, metrics))
        elif GAME_RETURN in metrics:
            total, length = metrics.pop(GAME_RETURN), int(metrics.pop(GAME_LENGTH, 0))
            self.finished.append(Episode(row, total, length, metrics))
        self._returns[row], self._starts[row] = 0, self.steps

    def forget(self, mask: Array) -> None:
        """Drop the episodes under way in these rows."""
        for row in mask.nonzero()[0].tolist():
            self._returns[row], self._starts[row] = 0, self.steps

    def get_state(self) -> State:
        return {"returns": self._returns.copy(), "lengths": self.steps - np.array(self._starts)}

    def set_state(self, state: State) -> None:
        self._returns[:] = state["returns"]
        self._starts = (self.steps - state["lengths"]).tolist()
        self.finished.clear()
