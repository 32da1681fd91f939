"""A block is some neighbouring rows of the batch and the simulators behind them, in one process."""

import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import SimulatorError, Terminated
from corral.core.spaces import Array, Layout, Leaf, Space
from corral.envs.engine.reach import Reach

Info = dict[str, Any]
State = dict[str, Array]
InfoTable = tuple[tuple[str, ...], str, bytes]  # keys, their NumPy type codes, and one record for each env
Seeds = Sequence[int | None]

RESETTING = -2  # a cursor holds this less the env's index during the reset inside a step
_PLUMBING = (*(str(Path(__file__).parents[2] / name) for name in ("envs", "integrations")), "<frozen importlib")


@dataclass(frozen=True)
class Source:
    """How to get a simulator. `build` returns a Gymnasium env, single or vector, in whatever process."""

    name: str
    build: Callable[[], Any]
    borrowed: bool = False  # `build` returns the user's live env, so there is one, and we never close it
    autoreset: str | None = None  # the user's word on a batched env's reset rule
    batched: bool = False  # known to be batched before it is built, so a worker may give it every core
    remote: bool = False  # each env waits for another program, and a spare one to time may be costly or refused
    builds: tuple[Callable[[], Any], ...] = ()  # where each env has a factory of its own; the first is `build`
    seeds: Sequence[int] = ()  # for the global generators in each env's constructor
    reach: Reach = field(default_factory=Reach)  # of the factory and its arguments
    code: Any = None  # the user's class or function, where workers may get a copy of it

    def seed_of(self, index: int) -> int | None:
        return self.seeds[index] if self.seeds else None


@dataclass(frozen=True)
class Description:
    """What the first simulator says about all of them."""

    observation_space: Space
    action_space: Space
    batch_size: int | None  # None for a single env
    render_mode: str | None
    metadata: dict[str, Any]
    plan: list[str]
    can_hold: bool = True  # whether an env can wait one step at the start of an episode
    has_filler_steps: bool | None = False  # None where a batched env declares no reset rule
    is_known: bool = True  # these two as in `Reach`
    may_share: bool = False

    @property
    def whole_games(self) -> bool:
        """Whether the simulator says which episodes to log, because the learner's are not the real ones."""
        return bool(self.metadata.get("reports_episodes"))


class FaultError(SimulatorError):
    """A simulator raised, crashed or hung. `rows` are the envs that are lost with it."""

    def __init__(self, message: str, rows: range = range(0)) -> None:
        super().__init__(message)
        self.rows = rows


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


def name_envs(name: str, rows: range) -> str:
    if len(rows) > 1:
        return f"{name} (envs {rows[0]} to {rows[-1]})"
    return f"{name} (env {rows[0]})" if rows else name


def fault_from(error: BaseException, name: str, rows: range, call: str) -> FaultError:
    """One line that names the env, the call and the error, and then the simulator's own frames.

    An interruption by a signal is no fault of the simulator that happened to be running, so it is raised again.
    """
    if is_interruption(error):
        raise error
    if isinstance(error, UnusableError):
        return FaultError(f"{name_envs(name, rows)} returned {error}, in {call}.", rows)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PLUMBING)]
    first_line, _, rest = str(error).partition("\n")
    lines = [f"{name_envs(name, rows)} raised {type(error).__name__} in {call}: {first_line}", rest]
    if isinstance(error, SystemExit):
        how = f"status {error.code or 0}" if isinstance(error.code, int | None) else f"the message {first_line!r}"
        lines = [f"{name_envs(name, rows)} was lost in {call}: it called sys.exit with {how}."]
    if frames:
        lines.append("The simulator's traceback:\n" + "".join(traceback.format_list(frames)).rstrip())
    fault = FaultError("\n".join(filter(None, lines)), rows)
    fault.__cause__ = error
    return fault


def is_interruption(error: BaseException) -> bool:
    """Whether this is Ctrl-C, or an exit from a signal's handler, be it Corral's or the program's own."""
    if isinstance(error, Exception):
        return False
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    in_handler = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
    return in_handler or isinstance(error, KeyboardInterrupt | Terminated)


def close_simulator(env: Any, name: str, rows: range) -> None:
    try:
        env.close()
    except SystemExit as error:
        raise fault_from(error, name, rows, "close()") from error


def discard(env: Any) -> None:
    """Close an env that is broken already, or that was only a spare."""
    try:
        env.close()
    except BaseException as error:
        if is_interruption(error):
            raise


class UnusableError(Exception):
    """The simulator returned something that does not fit its spaces. The message says what."""


def as_array(value: Any) -> Array:
    """Also for a PyTorch tensor that has a gradient or is on a GPU."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def unfit_value(array: Array, dtype: np.dtype[Any]) -> Any | None:
    """A value that a cast to an integer or boolean dtype would change: a fraction, NaN, or one out of range."""
    if array.dtype == dtype or dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return None
    with np.errstate(invalid="ignore"):
        changed = array.astype(dtype) != array
    return array[changed][0] if changed.any() else None


def check_fit(leaf: Leaf, array: Array) -> None:
    if (value := unfit_value(array, leaf.dtype)) is not None:
        where = f" in key {leaf.name!r}" if leaf.path else ""
        raise UnusableError(f"the observation value {value}{where}, which its space's dtype, {leaf.dtype}, cannot hold")


def checked_leaves(layout: Layout, observation: Any, *batch_shape: int, rows: Array | None = None) -> list[Array]:
    """An observation's arrays. In silence, NumPy would spread a wrong shape over the buffer, and cut off fractions.

    Of a batch, `rows` are the ones that will be read.
    """
    arrays = []
    for leaf in layout.leaves:
        where = f" in key {leaf.name!r}" if leaf.path else ""
        try:
            array = as_array(leaf.pick(observation))
        except (LookupError, TypeError, ValueError):
            raise UnusableError(f"an observation with no array{where}") from None
        shape = (*batch_shape, *leaf.shape)
        if array.dtype.kind not in "biuf":
            raise UnusableError(f"an observation that is not made of numbers{where}")
        if array.shape != shape:
            if array.squeeze().shape != tuple(length for length in shape if length != 1):
                raise UnusableError(f"an observation of shape {array.shape}{where}; its space says {shape}")
            array = array.reshape(shape)
        check_fit(leaf, array if rows is None else array[rows])
        arrays.append(array)
    return arrays


def wrapper_chain(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    chain = [env]
    while chain[-1] is not getattr(env, "unwrapped", env) and hasattr(chain[-1], "env"):
        chain.append(chain[-1].env)
    return chain


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute; where none has, the env itself."""
    chain = wrapper_chain(env)
    return next((layer for layer in chain if hasattr(layer, name)), chain[-1])
