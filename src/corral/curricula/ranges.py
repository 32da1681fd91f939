"""Levels for an env that has none: the values of its constructor's numeric arguments, each within a range."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from corral.core.errors import InputError
from corral.envs.composing import located
from corral.envs.factories import parameters_of

Limits = Mapping[str, tuple[float, float]]
_MUTATION = 0.1  # of a range's width
_DIGITS = 6  # beyond those that a range's ends share, so that a level's text stays short


class Ranges:
    """A level space. A range is of whole numbers if both of its ends are, unless the argument's own value is a float.

    Args:
        limits: The lowest and the highest value of each argument.
        env: The name, class or function that takes the arguments.
        env_kwargs: The run's other arguments. One that has a range too is where the simplest level lies.
    """

    def __init__(self, limits: Limits, env: Any, env_kwargs: Mapping[str, Any]) -> None:
        self.limits, found = limits, located(env)
        spec = found if isinstance(found, EnvSpec) else None
        creator = spec.entry_point if spec else found
        parameters = parameters_of(load_env_creator(creator) if spec and isinstance(creator, str) else creator)
        own = {name: parameter.default for name, parameter in parameters.items()} | (spec.kwargs if spec else {})
        self._whole = {
            name
            for name, ends in limits.items()
            if all(isinstance(end, int) for end in ends) and not isinstance(own.get(name), float)
        }
        self._usual = own | dict(env_kwargs)
        self.defaults = {"past_levels": 12}

    def allowed(self, name: str, value: float) -> float:
        low, high = self.limits[name]
        if name in self._whole:
            return round(min(max(value, low), high))
        shared_digits = int(math.log10(max(max(-low, high) / (high - low), 1))) if low < high else 0
        return float(min(max(float(f"{value:.{shared_digits + _DIGITS}g}"), low), high))

    def draw_within(self, limits: Limits, generator: np.random.Generator) -> dict[str, float]:
        margins = {name: 0.5 * (name in self._whole) for name in limits}  # so that the ends are as likely as the rest
        return {
            name: self.allowed(name, generator.uniform(low - margins[name], high + margins[name]))
            for name, (low, high) in limits.items()
        }

    def generate(self, seed: int) -> dict[str, float]:
        return self.draw_within(self.limits, np.random.default_rng(seed))

    def mutate(self, level: dict[str, float], seed: int) -> dict[str, float]:
        generator = np.random.default_rng(seed)
        name, (low, high) = list(self.limits.items())[generator.integers(len(self.limits))]
        step = max(_MUTATION * (high - low), name in self._whole) * generator.standard_normal()
        return level | {name: self.allowed(name, level[name] + step)}

    def simplest(self) -> dict[str, float]:
        """The env as it would be without ranges, as far as they allow."""
        usual = {name: float(value) for name, value in self._usual.items() if isinstance(value, numbers.Real)}
        return {name: self.allowed(name, usual.get(name, sum(ends) / 2)) for name, ends in self.limits.items()}

    def ends(self) -> list[dict[str, float]]:
        """The level with every lowest value, and the one with every highest."""
        return [{name: self.allowed(name, ends[end]) for name, ends in self.limits.items()} for end in range(2)]

    def check(self, level: Any) -> None:
        """One from a file may lie outside the ranges."""
        if not (isinstance(level, dict) and level.keys() == self.limits.keys()):
            raise InputError(f"it must give {', '.join(self.limits)}, and is {level!r:.60}.")
        for name, value in level.items():
            if type(value) not in (int, float):
                raise InputError(f"{name} must be a number, not {value!r:.60}.")

    def measure(self, level: dict[str, float]) -> dict[str, float]:
        return level

    def describe(self) -> str:
        return ", ".join(
            f"{name} from {low:.15g} to {high:.15g}{' in whole numbers' if name in self._whole else ''}"
            for name, (low, high) in self.limits.items()
        )
