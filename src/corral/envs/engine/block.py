"""The interface between the engine and the simulators of one process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple

from corral.core.spaces import Array, Layout
from corral.envs.engine.faults import FaultError
from corral.envs.engine.sources import Description, Source

Info = dict[str, Any]
State = dict[str, Array]
InfoTable = tuple[tuple[str, ...], str, bytes]  # keys, their NumPy type codes, and one record for each env
Seeds = Sequence[int | None]
NUMBERS: Final = (
    "numbers"  # asks a step for only the numbers in its own info, by flat names: any process can send those
)
InfoWanted = bool | Literal["numbers"]

RESETTING = -2  # during the reset inside a step, a block's cursor holds this minus the env's index


class NextLevel(NamedTuple):
    """What an env takes on when it is next reset."""

    level: Any  # for its `load_level`
    seed: int | None = None  # with one, the level holds the arguments of a new env, which starts from this seed


@dataclass
class Report:
    """The results that do not fit in the buffers. Most steps have no report, so workers have nothing to pickle."""

    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)  # by env, where an episode ended
    faults: list[FaultError] = field(default_factory=list)
    info: Info | InfoTable = field(default_factory=dict)  # batched over the block's rows


class Block(ABC):
    """Some consecutive rows of the batch, and the simulators behind them, in one process.

    Every block keeps this contract:

    - `reset` and `step` write its rows of the `StepBuffers`, and no others. `step` reads its actions from there.
    - An env resets in the step that ends its episode, whatever rule the simulator itself follows.
    - Indices count from the start of the whole batch. Masks and lists of seeds cover the whole batch.
    - `reset` and `step` put a simulator's error in the `Report`, and go on with the other envs. The other methods
      raise it as a `FaultError`. The engine decides whether to `rebuild`.
    - A method that takes `indices` returns one result for each.
    - `get_state` gives None where a simulator cannot save. Its keys do not depend on how the batch is split.

    Args:
        source: How to build the simulators.
        description: Their spaces.
        rows: Their rows in the whole batch.
    """

    def __init__(self, source: Source, description: Description, rows: range) -> None:
        self.source = source
        self.rows = rows
        self.observation_layout = Layout(description.observation_space)
        self.action_layout = Layout(description.action_space)

    @abstractmethod
    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Report:
        """Start new episodes where `mask` is true."""

    @abstractmethod
    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Report | None:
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

    def queue_level(self, indices: list[int], following: NextLevel) -> list[Any]:
        """A batched simulator resets its envs itself, so it gets the level at once."""
        return self.call(indices, "load_level", (following.level,), {})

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
