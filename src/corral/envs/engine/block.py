"""The interface between the engine and the simulators of one process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from corral.core.spaces import Array, Layout
from corral.envs.engine.faults import FaultError
from corral.envs.engine.sources import Description, Source

Info = dict[str, Any]
State = dict[str, Array]
InfoTable = tuple[tuple[str, ...], str, bytes]  # keys, their NumPy type codes, and one record for each env
Seeds = Sequence[int | None]

RESETTING = -2  # a cursor holds this less the env's index during the reset inside a step


@dataclass
class Report:
    """What does not fit in the buffers. Most steps have none, so workers have nothing to pickle."""

    metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # by env, where an episode ended
    faults: list[FaultError] = field(default_factory=list)
    info: Info | InfoTable = field(default_factory=dict)  # batched over the block's rows


class Block(ABC):
    """Indices count from the start of the whole batch; masks and seed lists cover the whole batch."""

    def __init__(self, source: Source, description: Description, rows: range) -> None:
        self.source = source
        self.rows = rows
        self.observation_layout = Layout(description.observation_space)
        self.action_layout = Layout(description.action_space)

    @abstractmethod
    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Report:
        """Start new episodes where `mask` is true."""

    @abstractmethod
    def step(self, with_info: bool = False, hold: Array | None = None) -> Report | None:
        """Fill the buffers. Rows in `hold` ignore their action and stay at the start of an episode."""

    @abstractmethod
    def rebuild(self, rows: range) -> None:
        """Replace the simulators of these rows with new ones."""

    @abstractmethod
    def get_attr(self, indices: list[int], name: str) -> list[Any]: ...

    @abstractmethod
    def set_attr(self, indices: list[int], name: str, values: Mapping[int, Any]) -> list[None]: ...

    @abstractmethod
    def call(self, indices: list[int], name: str, args: Sequence[Any], kwargs: Info) -> list[Any]: ...

    @abstractmethod
    def render(self, indices: list[int]) -> list[Any]: ...

    @abstractmethod
    def is_wrapped(self, indices: list[int], wrapper: type) -> list[bool]: ...

    @abstractmethod
    def get_state(self) -> State | None: ...

    @abstractmethod
    def set_state(self, state: State) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
