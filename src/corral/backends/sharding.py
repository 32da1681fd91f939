"""How a gradient step is cut up. That depends on the loss and the size of the minibatch, and never on the threads."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from corral.backends.optimizer import Optimizer
from corral.compiler.graph import PRODUCTS, Graph, Node
from corral.kernels.memory import CACHE_LINE_FLOATS, padded
from corral.kernels.update import MOST_THREADS

# Work is counted in multiply-adds. Below these, handing it to another core costs more than it saves.
WORTH_A_SHARD, WORTH_A_TASK = 2 * 10**6, 4 * 10**5
MEMORY_PASS = 20  # what it costs to read and write one value that is not in the nearest cache

_FEWEST_ROWS, _FEWEST_ROWS_OF_SEQUENCES = 16, 64  # in a shard
_FEWEST_VALUES = 256  # in a piece of a parameter

Owner = TypeVar("Owner")


class Place(NamedTuple):
    """Where a gradient term goes: the optimiser, the parameter's span in its vectors, and the term's own offset."""

    optimizer: Optimizer
    span: range
    offset: int


class Sum(NamedTuple):
    """A reduction over the rows. With a place it is added straight to a gradient, and otherwise it is kept."""

    node: Node
    place: Place | None


def _products(graph: Graph, sums: Iterable[Sum]) -> list[Node]:
    return [node for node in graph.ancestors([node for node, _ in sums]) if node.op in (*PRODUCTS, "outer_sum")]


def multiply_adds(graph: Graph, sums: Iterable[Sum]) -> int:
    """For one row."""
    return sum(node.inputs[1].width if node.op in PRODUCTS else node.width for node in _products(graph, sums))


def independent_groups(graph: Graph, sums: list[Sum]) -> list[list[Sum]]:
    """Two groups of similar cost that share no matrix product and no parameter, as actor and critic do; or else one."""
    connected: list[tuple[set[Any], list[Sum]]] = []
    for one in sums:
        uses: set[Any] = {*_products(graph, [one]), *([one.place[:2]] if one.place else [])}
        touched = [entry for entry in connected if entry[0] & uses]
        connected = [entry for entry in connected if not entry[0] & uses]
        connected.append((uses.union(*(used for used, _ in touched)), [*(s for _, own in touched for s in own), one]))
    groups: list[list[Sum]] = [[], []]
    for _, members in sorted(connected, key=lambda entry: -multiply_adds(graph, entry[1])):
        min(groups, key=lambda group: multiply_adds(graph, group)).extend(members)
    costs = [multiply_adds(graph, group) for group in groups]
    if 4 * min(costs) <= max(costs):
        return [sums]
    # In the order of their parameters, so that a thread steps those that it has just used.
    return sorted(groups, key=lambda group: min((place.offset for _, place in group if place), default=0))


def task_count(work: float, worth: float) -> int:
    """A power of two, which comes out even on most machines."""
    return min(1 << max(int(work // worth).bit_length() - 1, 0), MOST_THREADS)


def row_shards(rows: int, sequence_length: int, work: int, groups: int) -> list[range]:
    """The rows of each shard of each group. All but the last are of one size, and hold whole sequences."""
    unit, fewest = (_FEWEST_ROWS,) * 2 if sequence_length == 1 else (sequence_length, _FEWEST_ROWS_OF_SEQUENCES)
    count = max(task_count(work, WORTH_A_SHARD) // groups, 1)
    size = math.ceil(max(rows / count, fewest) / unit) * unit
    return [range(first, min(first + size, rows)) for first in range(0, rows, size)]


def is_summed_later(one: Sum, shard_rows: int, sequence_length: int) -> bool:
    """Whether a weight's gradient is taken over all rows at once, after the shards have left its two factors.

    That moves less data between cores than a gradient for each shard, where the shards have few rows for its size.
    """
    node, place = one
    if node.op != "outer_sum" or not place or place.offset != place.span.start:
        return False
    if sequence_length > 1 and sequence_length % CACHE_LINE_FLOATS:  # formulas would write past a shard's last row
        return False
    return node.width > shard_rows * sum(factor.width for factor in node.inputs)


def pieces(size: int, unit: int = CACHE_LINE_FLOATS) -> list[range]:
    """Cut that many values at multiples of `unit`, finely enough to be dealt out evenly."""
    step = math.ceil(padded(max(size // (4 * MOST_THREADS), _FEWEST_VALUES)) / unit) * unit
    return [range(first, min(first + step, size)) for first in range(0, size, step)]


def deal(parts: Sequence[tuple[Owner, range, float]]) -> list[list[tuple[Owner, range]]]:
    """Deal ranges, each with its cost for one value, in their order to as many tasks of similar cost as pay."""
    costs = [len(part) * cost for _, part, cost in parts]
    total = sum(costs)
    tasks: list[list[tuple[Owner, range]]] = [[] for _ in range(task_count(total, WORTH_A_TASK))]
    for (owner, part, _), cost, end in zip(parts, costs, itertools.accumulate(costs), strict=True):
        tasks[int((end - cost / 2) / total * len(tasks))].append((owner, part))
    return [list(joined(task)) for task in tasks if task] or [[]]


def joined(parts: Iterable[tuple[Owner, range]]) -> Iterator[tuple[Owner, range]]:
    """With each run of neighbours made one."""
    for owner, own in itertools.groupby(parts, key=lambda part: part[0]):
        merged: list[range] = []
        for _, part in own:
            is_neighbour = merged and merged[-1].stop == part.start
            merged.append(range(merged.pop().start, part.stop) if is_neighbour else part)
        yield from ((owner, part) for part in merged)
