"""What `Envs` asks of whatever steps its simulators: `engine.py` on this machine, or its counterpart on Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.engine.block import Info, InfoWanted, NextLevel, Seeds, State
from corral.envs.engine.buffers import Episode, StepBuffers
from corral.envs.engine.sources import Description


class BaseEngine(ABC):
    name: str
    description: Description
    count: int
    buffers: StepBuffers
    finished: list[Episode]  # not yet read
    borrowed = False  # the simulator is the user's live env, so there can be no second one

    def __init__(self, may_restart: bool) -> None:
        self.may_restart = may_restart
        self._restarts = 0
        self._sent: set[int] = set()
        # Whoever leaves steps under way sets this. It runs before any call but `send`, `receive` and `close`.
        self.before_next_call: Callable[[], None] | None = None
        self.attributes: dict[str, dict[int, Any]] = {}  # what `set_attr` set, by name and env
        self.lost_attributes: set[str] = set()  # set before a resume, to values that are not known
        self._levels: dict[int, tuple[Any, ...]] = {}  # the blocks' method that gave each env its level, and arguments

    @property
    def restarts(self) -> int:
        return self._restarts

    @property
    @abstractmethod
    def plan(self) -> list[str]: ...

    @property
    def batched_env(self) -> Any | None:
        """The simulator, where it is one batched env in this process."""
        return None

    @property
    def has_stepped(self) -> bool:
        """Whether a step has returned. Until then a simulator may still be loading or compiling."""
        return True

    @property
    def groups(self) -> int:
        """How many groups of envs can step without waiting for each other."""
        return 1

    @property
    def steps_in_background(self) -> bool:
        """Whether all envs that were sent go on stepping while the calling thread does other things."""
        return False

    @property
    def step_wait(self) -> float:
        """The seconds for which one env's step waits without computing, or 0 if that has not been measured."""
        return 0.0

    def waiting_for(self) -> str:
        """Which env is at work, and in which call where that is known. Another thread may ask during a call."""
        return self.name

    @abstractmethod
    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Info: ...

    @abstractmethod
    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Info | None: ...

    def send(self, rows: list[int]) -> None:
        """Begin a step of these rows. Unless an engine knows better, they all step together in `receive`."""
        self._sent.update(rows)

    def receive(self) -> Array:
        """Wait until some rows have stepped, and return them in rising order."""
        if len(self._sent) < self.count:
            raise InputError("No env is stepping. Send them first.")
        self._sent.clear()
        self.step()
        return np.arange(self.count)

    @abstractmethod
    def on_envs(self, indices: list[int], method: str, *arguments: Any) -> tuple[Any, ...]:
        """Run a method of the blocks on chosen envs, and return one result for each."""

    def call(self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: Info) -> tuple[Any, ...]:
        results = self.on_envs(indices, "call", name, args, kwargs)
        if self.may_restart and name == "load_level":
            self._levels.update(dict.fromkeys(indices, ("call", name, args, kwargs)))
        return results

    def queue_level(self, indices: list[int], following: NextLevel) -> None:
        self.on_envs(indices, "queue_level", following)
        if self.may_restart:
            self._levels.update(dict.fromkeys(indices, ("queue_level", following)))

    def set_attr(self, name: str, values: dict[int, Any]) -> None:
        self._set_attr(name, values)
        # The latest goes last, so that they are set again in the order in which they were set.
        self.attributes[name] = self.attributes.pop(name, {}) | values
        self.lost_attributes.discard(name)

    @abstractmethod
    def _set_attr(self, name: str, values: dict[int, Any]) -> None: ...

    def _attributes_of(self, rows: range) -> Iterator[tuple[str, dict[int, Any]]]:
        """What replacements of these envs must be set to."""
        for name, values in self.attributes.items():
            if own := {env: values[env] for env in rows if env in values}:
                yield name, own

    def _levels_of(self, rows: range) -> Iterator[tuple[list[int], tuple[Any, ...]]]:
        """What replacements of these envs must load: some of them, and the method and arguments for those."""
        for level in {id(self._levels[env]): self._levels[env] for env in rows if env in self._levels}.values():
            yield [env for env in rows if self._levels.get(env) is level], level

    def _mark_lost(self, rows: range) -> None:
        """The step is no transition, and ends these envs' episodes as truncated."""
        buffers = self.buffers
        buffers.rewards[rows] = buffers.terminated[rows] = 0
        buffers.valid[rows] = buffers.has_final[rows] = False
        buffers.truncated[rows] = True

    @abstractmethod
    def get_state(self) -> State | None: ...

    @abstractmethod
    def set_state(self, state: State) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
