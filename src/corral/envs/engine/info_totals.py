"""Adds up the numbers in each step's info over an episode, in the process that steps the env."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.envs.engine.block import Info, State
from corral.envs.engine.infos import batch_infos
from corral.envs.engine.values import as_array

MAX_NAMES = 64
Totals = dict[str, list[float]]  # by name: the sum, the number of steps that had a value, and the latest value
InfoSummary = dict[str, tuple[float, float, float]]  # by name: the sum, the mean and the last value

_SCALARS = frozenset({int, float, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_DEEPEST = 2  # levels of dicts within an info
# These describe whole episodes or the batch, and not a step.
_SKIPPED = frozenset(
    {"episode", "episode_metrics", "is_success", "TimeLimit.truncated", "env_id", "players"}
    | {"final_info", "final_obs", "final_observation", "terminal_observation"}
)


def _is_wanted(key: Any) -> bool:
    return isinstance(key, str) and key not in _SKIPPED and key[:1] not in ("", "_")


def add_numbers(totals: Totals, info: Mapping[Any, Any], depth: int = 0) -> None:
    """Count one step of one env. It runs in every step, so the usual case comes first and calls nothing."""
    for name, value in info.items():
        if type(value) not in _SCALARS:
            if isinstance(value, dict) and depth < _DEEPEST and _is_wanted(name):
                add_numbers(totals, {f"{name}.{key}": item for key, item in value.items()}, depth + 1)
            has_one_value = hasattr(value, "item") and getattr(value, "shape", None) in ((), (1,))
            if not has_one_value or type(value := value.item()) not in _SCALARS:
                continue
        try:
            number = float(value)
        except OverflowError:  # such as a board in the bits of an integer
            number = math.inf
        if entry := totals.get(name):
            entry[0] += number
            entry[1] += 1
            entry[2] = number
        elif len(totals) < MAX_NAMES and _is_wanted(name):
            totals[name] = [number, 1, number]


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    add_numbers(totals := Totals(), info)
    return {name: entry[0] for name, entry in totals.items()}


def summary_of(totals: Mapping[str, Any]) -> InfoSummary:
    """Without the names that were NaN or infinite in any step."""
    entries = totals.items()
    return {
        name: (total, total / steps, last) for name, (total, steps, last) in entries if steps and math.isfinite(total)
    }


def totals_to_state(totals: Any, key: str) -> State:
    return {key: np.frombuffer(json.dumps(totals).encode(), np.uint8)} if totals else {}


def totals_from_state(state: State, key: str) -> Any:
    return json.loads(state[key].tobytes()) if key in state else {}


class BatchTotals:
    """The same for a batched env of `count` rows. Each name has a sum, a count and a latest value for each row."""

    def __init__(self, count: int) -> None:
        self.count, self.columns = count, dict[str, tuple[Array, ...]]()

    def add(self, info: Info, valid: Array, ended: Array) -> Info:
        """Count the valid rows of a step, and return their numbers as a flat, batched info."""
        final, numbers = info.get("final_info"), Info()
        parts = [(info, valid)]
        if final is not None and ended.any():  # the rest of those rows' info is that of their reset
            if not isinstance(final, dict):
                final = batch_infos({row: final[row] or {} for row in ended.nonzero()[0].tolist()}, self.count)
            parts = [(info, valid & ~ended), (final, ended)]
        for part, rows in parts:
            for name, values, present in self._columns_in(part, rows):
                if name not in self.columns and len(self.columns) < MAX_NAMES:
                    self.columns[name] = tuple(np.zeros((3, self.count)))
                if name in self.columns:
                    sums, steps, latest = self.columns[name]
                    np.copyto(latest, values, where=present)
                    np.add(sums, latest, out=sums, where=present)
                    steps += present
                    mask = f"_{name}"
                    numbers[name], numbers[mask] = latest, numbers[mask] | present if mask in numbers else present
        return numbers

    def _columns_in(
        self, info: Info, rows: Array, prefix: str = "", depth: int = 0
    ) -> Iterator[tuple[str, Array, Array]]:
        shapes = (), (self.count,), (self.count, 1)
        for key, values in info.items():
            if not _is_wanted(key):
                continue
            mask = info.get(f"_{key}")
            present = rows & mask if isinstance(mask, np.ndarray) and mask.dtype == bool else rows
            if isinstance(values, dict) and depth < _DEEPEST:
                yield from self._columns_in(values, present, f"{prefix}{key}.", depth + 1)
            elif type(values) in _SCALARS or (hasattr(values, "item") and getattr(values, "shape", None) in shapes):
                array = as_array(values).ravel()
                if array.dtype.kind in "biuf":
                    yield prefix + key, array, present

    def summary(self, row: int) -> InfoSummary:
        return summary_of({name: [part.item(row) for part in parts] for name, parts in self.columns.items()})

    def clear(self, rows: Array | int) -> None:
        for sums, steps, _ in self.columns.values():
            sums[rows] = steps[rows] = 0

    def get_state(self) -> State:
        return totals_to_state({name: np.array(parts).tolist() for name, parts in self.columns.items()}, "batch/info")

    def set_state(self, state: State) -> None:
        self.columns = {name: tuple(np.array(parts)) for name, parts in totals_from_state(state, "batch/info").items()}
