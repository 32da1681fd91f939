"""Gymnasium's batched infos: an array for each key, with a mask under the key's name after an underscore."""

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.envs.engine.block import Info, InfoTable
from corral.envs.engine.values import as_array

_NUMBER = (int, float, np.number, np.bool_)
# Where a source reports whole games, their totals travel among the metrics under these names.
GAME_RETURN, GAME_LENGTH = "episode/r", "episode/l"
PARTIAL_EPISODE = "episode/partial"  # a metric that marks an episode whose start was not played, and so has no score
STEP_INFO = "episode/info"  # and so does the summary of the numbers in the steps' infos


def batch_infos(infos: Mapping[int, Info], count: int) -> Info:
    """One batched info from the infos of some rows."""
    columns: dict[str, dict[int, Any]] = {}
    for row, info in infos.items():
        for key, value in info.items():
            if key in columns:
                columns[key][row] = value
            else:
                columns[key] = {row: value}
    batch: Info = {}
    for key, column in columns.items():
        mask = np.zeros(count, bool)
        mask[slice(None) if len(column) == count else list(column)] = True
        batch[key], batch[f"_{key}"] = _batch_column(column, mask), mask
    return batch


def _batch_column(column: dict[int, Any], mask: Array) -> Any:
    values = list(column.values())
    kinds = set(map(type, values))
    if all(issubclass(kind, _NUMBER) for kind in kinds) or (
        kinds == {np.ndarray} and len({value.shape for value in values}) == 1
    ):
        stacked = np.array(values)
        if len(values) == len(mask):
            return stacked
        array = _blank(stacked, len(mask))
        array[mask] = stacked
        return array
    if all(issubclass(kind, dict) for kind in kinds):
        return batch_infos(column, len(mask))
    array = np.full(len(mask), None, object)
    for row, value in column.items():
        array[row] = value
    return array


def _blank(like: Array, count: int) -> Array:
    shape = (count, *like.shape[1:])
    return np.full(shape, None, object) if like.dtype == object else np.zeros(shape, like.dtype)


def pack_infos(infos: Mapping[int, Info], count: int) -> Info | InfoTable:
    """Most infos are the same few numbers for every env. As a table they cost far less to send and join."""
    if len(infos) == count:
        shapes = {(*info, *map(type, info.values())) for info in infos.values()}
        if len(shapes) == 1 and (columns := _columns(shapes.pop())):
            records = [tuple(info.values()) for info in infos.values()]
            try:
                return *columns, np.array(records, _record_type(columns[1])).tobytes()
            except OverflowError:
                pass
    return batch_infos(infos, count)


@functools.lru_cache(64)
def _columns(keys_then_kinds: tuple[Any, ...]) -> tuple[tuple[str, ...], str] | None:
    half = len(keys_then_kinds) // 2
    keys, kinds = keys_then_kinds[:half], keys_then_kinds[half:]
    if not keys or not all(kind in (int, float, bool) or issubclass(kind, np.number | np.bool_) for kind in kinds):
        return None
    return keys, "".join(np.dtype(kind).char for kind in kinds)


@functools.lru_cache(64)
def _record_type(codes: str) -> np.dtype[Any]:
    return np.dtype([("", code) for code in codes])


def _unpack(keys: tuple[str, ...], codes: str, records: bytes) -> Info:
    table = np.frombuffer(records, _record_type(codes))
    everywhere = np.ones(len(table), bool)
    info = {}
    for key, column in zip(keys, table.dtype.names or (), strict=True):
        info[key], info[f"_{key}"] = table[column].copy(), everywhere.copy()
    return info


def join_infos(parts: Sequence[Info | InfoTable], counts: Sequence[int]) -> Info:
    """One batched info from those of neighbouring blocks."""
    tables = [part for part in parts if isinstance(part, tuple)]
    if len(tables) == len(parts) and len({table[:2] for table in tables}) == 1:
        return _unpack(*tables[0][:2], b"".join([table[2] for table in tables]))
    if not any(parts):
        return {}
    return _concatenate([_unpack(*part) if isinstance(part, tuple) else part for part in parts], counts)


def _concatenate(infos: Sequence[Info], counts: Sequence[int]) -> Info:
    if len(infos) == 1:
        return infos[0]
    joined: Info = {}
    for key, like in {key: value for info in infos for key, value in info.items()}.items():
        try:
            if isinstance(like, dict):
                joined[key] = _concatenate([info.get(key, {}) for info in infos], counts)
            else:
                pairs = zip(infos, counts, strict=True)
                joined[key] = np.concatenate([i[key] if key in i else _blank(like, n) for i, n in pairs])
        except (ValueError, AttributeError):  # the blocks' values differ in shape or kind
            rows = [row for info, n in zip(infos, counts, strict=True) for row in split_info(info, n)]
            return batch_infos(dict(enumerate(rows)), len(rows))
    return joined


def row_of(info: Info, row: int, count: int) -> Info:
    """One env's part of a batched info. A value that is not one for each env goes to all of them."""
    part: Info = {}
    for key, value in info.items():
        mask = info.get(f"_{key}")
        if (str(key).startswith("_") and key[1:] in info) or (mask is not None and not mask[row]):
            continue
        if isinstance(value, dict):
            part[key] = row_of(value, row, count)
        elif isinstance(value, list | tuple) or (hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0):
            part[key] = value[row] if len(value) == count else value
        else:
            part[key] = value
    return part


def split_info(info: Info, count: int) -> list[Info]:
    return [row_of(info, row, count) for row in range(count)]


def choose_infos(mask: Array, chosen: Info, others: Info) -> Info:
    """A batched info with the rows of `chosen` where `mask` is true, and of `others` elsewhere."""
    count = len(mask)
    return batch_infos({i: row_of(chosen if mask[i] else others, i, count) for i in range(count)}, count)


def episode_metrics(info: Info, whole_games: bool) -> dict[str, Any]:
    """The numbers that one env's last info gives about its episode. NaN means not applicable."""
    found = dict(info["episode_metrics"]) if isinstance(info.get("episode_metrics"), Mapping) else {}
    if "is_success" in info:
        found["is_success"] = info["is_success"]
    if whole_games and "episode" in info:
        found[GAME_RETURN], found[GAME_LENGTH] = info["episode"].get("r"), info["episode"].get("l")
    return {str(key): number for key, value in found.items() if not math.isnan(number := _number(value))}


def _number(value: Any) -> float:
    if hasattr(value, "__array__") and (array := as_array(value)).size == 1:
        value = array.item()
    return float(value) if isinstance(value, Real) else math.nan


def snapshot(info: Info) -> Info:
    """A copy of the dicts and arrays that the simulator might write over."""
    return {
        key: snapshot(value) if type(value) is dict else value.copy() if type(value) is np.ndarray else value
        for key, value in info.items()
    }
