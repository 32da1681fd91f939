"""The interface of an env's levels, and a wrapper that checks what it returns."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from corral.core.errors import CorralError, InputError
from corral.core.spaces import Array
from corral.curricula.ranges import Ranges
from corral.envs.engine.block import NextLevel
from corral.envs.engine.envs import Envs
from corral.envs.engine.faults import fault_from

_TRIES = 100
_FIRST_TRAINING_SEED = 2**20  # those below make the unseen levels


class LevelSpace(Protocol):
    """An env's `level_space`. The env also has `load_level(level)`, which holds from its next reset on.

    A level is anything that JSON can hold. It comes back as JSON gives it, so arrays and tuples become lists.

    Optional: `simplest()` is the level that the threshold curriculum starts from; `measure(level)` gives named
    numbers, which are charted as its difficulty; `draw(level)` gives an RGB array for the report; and a dict
    `defaults` suggests settings of the curriculum.
    """

    def generate(self, seed: int) -> Any:
        """A new level, the same for the same seed."""

    def mutate(self, level: Any, seed: int) -> Any:
        """A level with one small change. The argument is a copy, and may be changed and returned."""


def to_text(level: Any) -> str:
    """Equal levels have equal texts."""
    try:
        return json.dumps(level, sort_keys=True, separators=(",", ":"), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A level must be lists, dicts, text and finite numbers, to be stored: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _identity(level: str) -> str:
    """The same for 1 and 1.0, since a file of levels may write either."""
    return f"{level},".replace(".0,", ",").replace(".0]", "]").replace(".0}", "}")


def shares(envs: int, levels: int) -> list[range]:
    """The envs of each level."""
    return [range(index * envs // levels, (index + 1) * envs // levels) for index in range(levels)]


def holds_next_level(envs: Envs) -> bool:
    """Whether a level can be given in mid-episode, and waits for the next. For single envs, the engine sees to that."""
    description = envs.engine.description
    # A filler step's reset may fall into the next rollout, and take a level that was meant for the episode after.
    is_declared = description.metadata.get("holds_next_level") and description.has_filler_steps is False
    is_able = description.batch_size is None or is_declared
    return bool(is_able) and not description.whole_games  # there, a reset need not begin a new game


class Levels:
    """Levels as text. None that it gives for training is one of `unseen`.

    Args:
        envs: Their `level_space` makes the levels, unless there are `ranges`.
        generator: Draws the levels' seeds.
        ranges: Of the env's arguments.
    """

    def __init__(self, envs: Envs, generator: np.random.Generator, ranges: Ranges | None = None) -> None:
        self.name, self.generator, self.are_arguments = envs.name, generator, ranges is not None
        if ranges and (envs.engine.description.batch_size is not None or envs.engine.borrowed):
            kind = "built already" if envs.engine.borrowed else "batched"
            raise InputError(f"Ranges build each env anew with its own arguments, and {envs.name} is {kind}.")
        try:
            (self.space,) = (ranges,) if ranges else envs.get_attr("level_space", 0)
        except AttributeError:
            raise InputError(
                f"{envs.name} has no levels to evolve. Give ranges for its arguments, as in --range mass=0.5:2, "
                "or give it a level_space and a load_level."
            ) from None
        for method in ("generate", "mutate"):
            if not callable(getattr(self.space, method, None)):
                raise InputError(f"The level_space of {envs.name} has no {method} method.")
        self.defaults = getattr(self.space, "defaults", {})
        if not isinstance(self.defaults, Mapping) or {"unseen", "ranges"} & self.defaults.keys():
            raise InputError(
                "level_space.defaults must be a dict of the curriculum's settings, other than unseen and ranges."
            )
        self.unseen: list[str] = []
        self._barred: set[str] = set()

    def queue(self, envs: Envs, level: str, rows: Iterable[int], seed: int | None) -> None:
        """Give these envs the level of their next episode. `seed` is from `seed_for_building`."""
        if seed is not None:
            for env in rows:
                envs.engine.queue_level([env], NextLevel(json.loads(level), seed + env))
        elif indices := list(rows):
            envs.engine.queue_level(indices, NextLevel(json.loads(level)))

    def seed_for_building(self) -> int | None:
        return self._seed() if self.are_arguments else None

    def are_separate_in(self, envs: Envs) -> bool:
        """Whether one env can have a level of its own. In a batched simulator, `load_level` may reach them all."""
        if self.are_arguments:
            return True
        try:
            envs.call("load_level", json.loads(self.unseen[0]))
        except AttributeError:
            raise InputError(f"{envs.name} has a level_space, but no load_level(level).") from None
        try:
            envs.call("load_level", json.loads(self.unseen[0]), indices=0)
        except InputError:
            return False
        return True

    def set_aside(self, levels: list[str]) -> None:
        """Arguments are never barred: a few whole numbers would leave none, and the episodes are new in any case."""
        self.unseen, self._barred = levels, set() if self.are_arguments else set(map(_identity, levels))

    def unseen_for(self, episodes: int) -> list[str]:
        """One for each episode. They come round again where there are fewer."""
        return list(itertools.islice(itertools.cycle(self.unseen), episodes))

    def fixed_set(self, count: int, first: int = 0) -> list[str]:
        """The same levels for every run, so that their scores compare."""
        return [to_text(self._ask("generate", seed)) for seed in range(first, first + count)]

    def simplest(self) -> str:
        level = to_text(self._ask("simplest")) if hasattr(self.space, "simplest") else None
        return self.generate() if level is None or _identity(level) in self._barred else level

    def generate(self) -> str:
        if level := self._first_allowed(lambda: self._ask("generate", self._seed())):
            return level
        raise InputError(
            f"{_TRIES} levels of {self.name} in a row were among the unseen ones, so there is none to train on. "
            "Lower eval_episodes, or check that generate uses its seed."
        )

    def mutate(self, level: str, edits: int = 1) -> str:
        def edited() -> Any:
            child = self._ask("mutate", json.loads(level), self._seed())
            for _ in range(edits - 1):  # each edit gets a copy, as JSON gives it
                child = self._ask("mutate", json.loads(to_text(child)), self._seed())
            return child

        return self._first_allowed(edited) or level

    def measure(self, level: str) -> dict[str, float]:
        if not hasattr(self.space, "measure"):
            return {}
        found = self._ask("measure", json.loads(level))
        try:
            return {str(name): float(value) for name, value in found.items() if math.isfinite(value)}
        except (AttributeError, TypeError):
            raise InputError(f"level_space.measure must return a dict of numbers, not {found!r:.60}.") from None

    def draw(self, level: str) -> Array | None:
        if not hasattr(self.space, "draw"):
            return None
        picture = np.asarray(self._ask("draw", json.loads(level)))
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
            raise InputError(
                f"level_space.draw must return uint8 of shape (height, width, 3), not {picture.dtype} {picture.shape}."
            )
        return picture

    def _seed(self) -> int:
        return int(self.generator.integers(_FIRST_TRAINING_SEED, 2**31))

    def _first_allowed(self, make: Callable[[], Any]) -> str | None:
        levels = (to_text(make()) for _ in range(_TRIES))
        return next((level for level in levels if _identity(level) not in self._barred), None)

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            answer = getattr(self.space, method)(*arguments)
        except CorralError:
            raise
        except Exception as error:
            raise fault_from(error, self.name, range(0), f"level_space.{method}()") from error
        if answer is None:
            raise InputError(f"level_space.{method} of {self.name} returned nothing.")
        return answer
