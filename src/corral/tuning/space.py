"""A search space: a tree that turns a flat set of genes into settings.

Every trial has every gene, also those of layers that it does not use. Optuna's samplers model, cross and mutate only
the genes that all trials share, and would draw the others at random each time.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

Genes = Mapping[str, Any]


class SpaceNode(Protocol):
    def distributions(self, path: str) -> dict[str, BaseDistribution]:
        """Its genes, under names that start with `path`."""

    def build(self, path: str, genes: Genes) -> Any:
        """The value that those genes stand for."""

    def examples(self) -> Iterator[Any]:
        """Values that between them hold every choice and both ends of every range."""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


@dataclass(frozen=True)
class Constant:
    value: Any

    def distributions(self, path: str) -> dict[str, BaseDistribution]:
        return {}

    def build(self, path: str, genes: Genes) -> Any:
        return self.value

    def examples(self) -> Iterator[Any]:
        yield self.value

    def __str__(self) -> str:
        return as_text(self.value)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    whole: bool
    log: bool = False
    step: float | None = None
    falls_to: float | None = None
    """Makes the value a schedule, which ends at this fraction of it."""

    def distributions(self, path: str) -> dict[str, BaseDistribution]:
        if self.whole:
            return {path: IntDistribution(int(self.low), int(self.high), self.log, int(self.step or 1))}
        return {path: FloatDistribution(self.low, self.high, self.log, self.step)}

    def build(self, path: str, genes: Genes) -> Any:
        value = min(max(float(genes[path]), self.low), self.high)
        if not (self.whole or self.step):  # three digits that matter: more would only make configs hard to read
            size = min(value if self.log else math.inf, self.high - self.low)
            value = min(max(round(value, 2 - math.floor(math.log10(size))), self.low), self.high)
        return self._finished(value)

    def _finished(self, value: float) -> Any:
        value = int(value) if self.whole else float(f"{value:.12g}")
        return value if self.falls_to is None else [value, float(f"{value * self.falls_to:.12g}")]

    def examples(self) -> Iterator[Any]:
        return map(self._finished, (self.low, self.high))

    def __str__(self) -> str:
        parts = [f"{self.low:.12g} to {self.high:.12g}"]
        parts += ["log scale"] if self.log else []
        parts += [f"in steps of {self.step:g}"] if self.step else []
        parts += [] if self.falls_to is None else [f"falling to {self.falls_to:.0%}"]
        return ", ".join(parts)


@dataclass(frozen=True)
class Categorical:
    options: tuple[SpaceNode, ...]

    def distributions(self, path: str) -> dict[str, BaseDistribution]:
        values = [option.value if isinstance(option, Constant) else None for option in self.options]
        numbers: list[Any] = [value for value in values if type(value) in (int, float)]
        last = len(values) - 1
        # Where numbers are listed in order, a good result also speaks for its neighbours.
        is_ordered = last > 1 and sorted(numbers) in (values, values[::-1])
        gene = IntDistribution(0, last) if is_ordered else CategoricalDistribution(range(last + 1))
        found: dict[str, BaseDistribution] = {f"{path}#": gene}
        for index, option in enumerate(self.options):
            found |= option.distributions(f"{path}#{index}")
        return found

    def build(self, path: str, genes: Genes) -> Any:
        index = int(genes[f"{path}#"])
        return self.options[index].build(f"{path}#{index}", genes)

    def examples(self) -> Iterator[Any]:
        return (value for option in self.options for value in option.examples())

    def __str__(self) -> str:
        return " | ".join(map(str, self.options))


@dataclass(frozen=True)
class Stack:
    """A list of layers, each drawn by itself, and then some that are always there."""

    layers: SpaceNode
    each: SpaceNode
    then: tuple[SpaceNode, ...]

    @property
    def _longest(self) -> int:
        return int(max(self.layers.examples()))

    def distributions(self, path: str) -> dict[str, BaseDistribution]:
        found = self.layers.distributions(f"{path}.layers")
        for index, node in enumerate((self.each,) * self._longest + self.then):
            found |= node.distributions(f"{path}.{index}")
        return found

    def build(self, path: str, genes: Genes) -> Any:
        count = self.layers.build(f"{path}.layers", genes)
        layers = [self.each.build(f"{path}.{index}", genes) for index in range(count)]
        return layers + [node.build(f"{path}.{index}", genes) for index, node in enumerate(self.then, self._longest)]

    def examples(self) -> Iterator[Any]:
        return ([value] for node in (self.each, *self.then) for value in node.examples())

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.each}" + "".join(f", then {node}" for node in self.then)


@dataclass(frozen=True)
class Fields:
    """A mapping. The whole space is one, with an empty path."""

    nodes: Mapping[str, SpaceNode]

    def distributions(self, path: str = "") -> dict[str, BaseDistribution]:
        parts = (node.distributions(_joined(path, name)) for name, node in self.nodes.items())
        return {name: distribution for part in parts for name, distribution in part.items()}

    def build(self, path: str, genes: Genes) -> dict[str, Any]:
        return {name: node.build(_joined(path, name), genes) for name, node in self.nodes.items()}

    def examples(self) -> Iterator[dict[str, Any]]:
        first = {name: next(node.examples()) for name, node in self.nodes.items()}
        yield first
        for name, node in self.nodes.items():
            yield from (first | {name: value} for value in list(node.examples())[1:])

    def __str__(self) -> str:
        return "{" + ", ".join(f"{name}: {node}" for name, node in self.nodes.items()) + "}"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
