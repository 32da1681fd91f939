"""The interface of an env's levels, and a wrapper that checks what it returns."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from corral.core.errors import CorralError, InputError
from corral.core.spaces import Array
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


def load_levels(envs: Envs, levels: Sequence[str], rows: Iterable[range] | None = None) -> None:
    for level, own in zip(levels, rows or shares(envs.num_envs, len(levels)), strict=True):
        envs.call("load_level", json.loads(level), indices=own)


def takes_separate_levels(envs: Envs, level: str) -> bool:
    """Whether one env can have a level of its own. In a batched simulator, `load_level` may reach them all."""
    try:
        load_levels(envs, [level])
    except AttributeError:
        raise InputError(f"{envs.name} has a level_space, but no load_level(level).") from None
    try:
        load_levels(envs, [level], [range(1)])
    except InputError:
        return False
    return True


class Levels:
    """Levels as text. None that it gives for training is one of `unseen`."""

    def __init__(self, envs: Envs, generator: np.random.Generator) -> None:
        self.name, self.generator = envs.name, generator
        try:
            (self._space,) = envs.get_attr("level_space", 0)
        except AttributeError:
            raise InputError(
                f"{envs.name} has no levels to evolve. An env needs a level_space with generate(seed) and "
                "mutate(level, seed), and a load_level(level)."
            ) from None
        for method in ("generate", "mutate"):
            if not callable(getattr(self._space, method, None)):
                raise InputError(f"The level_space of {envs.name} has no {method} method.")
        self.defaults = getattr(self._space, "defaults", {})
        if not isinstance(self.defaults, Mapping) or "unseen" in self.defaults:
            raise InputError("level_space.defaults must be a dict of the curriculum's settings, other than unseen.")
        self.unseen: list[str] = []
        self._barred: set[str] = set()

    def set_aside(self, levels: list[str]) -> None:
        self.unseen, self._barred = levels, set(map(_identity, levels))

    def fixed_set(self, count: int) -> list[str]:
        """The same levels for every run, so that their scores compare."""
        return [to_text(self._ask("generate", seed)) for seed in range(count)]

    def simplest(self) -> str:
        level = to_text(self._ask("simplest")) if hasattr(self._space, "simplest") else None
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
        if not hasattr(self._space, "measure"):
            return {}
        found = self._ask("measure", json.loads(level))
        try:
            return {str(name): float(value) for name, value in found.items() if math.isfinite(value)}
        except (AttributeError, TypeError):
            raise InputError(f"level_space.measure must return a dict of numbers, not {found!r:.60}.") from None

    def draw(self, level: str) -> Array | None:
        if not hasattr(self._space, "draw"):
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
            answer = getattr(self._space, method)(*arguments)
        except CorralError:
            raise
        except Exception as error:
            raise fault_from(error, self.name, range(0), f"level_space.{method}()") from error
        if answer is None:
            raise InputError(f"level_space.{method} of {self.name} returned nothing.")
        return answer
