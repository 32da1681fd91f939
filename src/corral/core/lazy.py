"""A mapping that is worked out only if somebody reads it, as few of an off-policy run's updates are logged."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")


class LazyMapping(Mapping[str, Value]):
    """What `compute(*arguments)` returns."""

    def __init__(self, compute: Callable[..., Mapping[str, Value]], *arguments: Any) -> None:
        self._compute, self._arguments = compute, arguments

    @cached_property
    def _items(self) -> Mapping[str, Value]:
        return self._compute(*self._arguments)

    def __getitem__(self, key: str) -> Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
