"""The steps of an evaluation's episodes, kept for the verdict and the report."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from corral.core.spaces import Array, Leaf
from corral.envs.engine.block import Info
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.engine.info_totals import MAX_NAMES
from corral.envs.multi_agent.views import roster_of

MAX_COLUMNS = 32  # of the observations, and of the actions
_MAX_VALUES = 4_000_000  # after which no further step is kept


class Column(NamedTuple):
    """One number of an observation or an action."""

    leaf: Leaf
    entry: int

    def name(self, whole: str) -> str:
        """`whole` is what a space that is not nested is called."""
        return (self.leaf.name or whole) + (f"[{self.entry}]" if self.leaf.size > 1 else "")


@dataclass(frozen=True)
class Trace:
    """One episode. The arrays have a row for each step, and lack the later ones of a very long evaluation."""

    episode: Episode
    terminated: bool
    observations: Array
    actions: Array
    rewards: Array
    numbers: dict[str, Array]  # from the infos, with 0 where a step had none

    @property
    def is_whole(self) -> bool:
        return len(self.rewards) == self.episode.length

    def total(self, name: str) -> float:
        """The sum of that number over the episode."""
        if name in self.episode.info:
            return self.episode.info[name][0]
        return float(self.numbers[name].sum()) if name in self.numbers else 0.0


def _first_columns(leaves: tuple[Leaf, ...], arrays: list[Array]) -> tuple[list[Column], list[Array]]:
    """With views of the buffers that hold them. Grids and images have none."""
    columns, views = list[Column](), [np.empty((len(arrays[0]), 0))]
    for leaf, array in zip(leaves, arrays, strict=True):
        if len(leaf.shape) <= 1 or leaf.size <= MAX_COLUMNS:
            width = min(leaf.size, MAX_COLUMNS - len(columns))
            columns += [Column(leaf, entry) for entry in range(width)]
            views.append(array.reshape(len(array), leaf.size)[:, :width])
    return columns, views


class StepListener(Protocol):
    """What `play_episodes` tells of its steps. They are in the envs' buffers."""

    @property
    def wants_numbers(self) -> bool:
        """Whether `add_step` needs those of the infos."""

    def begin(self, envs: Envs) -> None: ...

    def begin_round(self, wanted: int) -> None:
        """The envs have been reset, and the first `wanted` of them play an episode each."""

    def add_step(self, numbers: Info) -> None: ...

    def note_end(self, env: int) -> None: ...

    def end_round(self, episodes: list[Episode]) -> None:
        """Some may have been cut short."""


class Recording:
    """A `StepListener`.

    Attributes:
        traces: One for each episode, in the order of their seeds.
        unchanged: By the name of each observation leaf that has had only one value, that value.
    """

    def begin(self, envs: Envs) -> None:
        buffers = self._buffers = envs.buffers
        self.is_joint = roster_of(envs) is not None  # then its columns would mix the agents' turns
        self.observed, self._observations = _first_columns(envs.observation_layout.leaves, buffers.observations)
        self.acted, self._actions = _first_columns(envs.action_layout.leaves, buffers.actions)
        self.leaves = envs.observation_layout.leaves
        self._leaves = {leaf.name: array for leaf, array in zip(self.leaves, buffers.observations, strict=True)}
        self.traces, self.unchanged = list[Trace](), dict[str, Array]()
        self._room = 0 if self.is_joint else _MAX_VALUES

    def begin_round(self, wanted: int) -> None:
        if not self.traces:
            self.unchanged = {name: array[0].copy() for name, array in self._leaves.items()}
        self._rows: list[tuple[Array, Array, Array, Array]] = []
        self._numbers: list[Info] = []
        self._ends: dict[int, tuple[int | None, bool]] = {}  # by env: the rows up to its end, and whether it terminated
        self._observe()

    @property
    def wants_numbers(self) -> bool:
        return self._room > 0

    def _observe(self) -> None:
        self._seen = np.concatenate(self._observations, axis=1)
        for name in [name for name, first in self.unchanged.items() if (self._leaves[name] != first).any()]:
            del self.unchanged[name]

    def add_step(self, numbers: Info) -> None:
        if self._room > 0:
            buffers, actions = self._buffers, np.concatenate(self._actions, axis=1)
            self._rows.append((self._seen, actions, buffers.rewards.copy(), buffers.valid.copy()))
            self._numbers.append(numbers)
            self._room -= self._seen.size + actions.size + len(actions) * (len(numbers) + 2)
            self._observe()

    def note_end(self, env: int) -> None:
        self._ends[env] = len(self._rows), bool(self._buffers.terminated[env])

    def end_round(self, episodes: list[Episode]) -> None:
        count = len(self._seen)
        empty = (
            np.empty((0, count, len(self.observed))),
            np.empty((0, count, len(self.acted))),
            *np.empty((2, 0, count)),
        )
        observations, actions, rewards, valid = map(np.array, zip(*self._rows, strict=True)) if self._rows else empty
        names = [name for name in {name: None for step in self._numbers for name in step} if name[0] != "_"]
        numbers = {name: self._column(name, count) for name in names[:MAX_NAMES]}
        for env, episode in enumerate(episodes):
            end, terminated = self._ends.get(env, (None, False))
            steps = valid[:end, env].nonzero()[0]
            own = {name: values[steps, env] for name, values in numbers.items()}
            arrays = observations[steps, env], actions[steps, env], rewards[steps, env]
            self.traces.append(Trace(episode, terminated, *arrays, own))
        self._rows, self._numbers = [], []

    def _column(self, name: str, count: int) -> Array:
        zeros, mask = np.zeros(count), f"_{name}"
        values = np.array([step.get(name, zeros) for step in self._numbers], float)
        is_present = np.array([step.get(mask, zeros) for step in self._numbers], bool)
        return np.where(is_present & np.isfinite(values), values, 0.0)
