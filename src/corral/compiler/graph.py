"""The compiler's intermediate form: a graph of float32 matrices.

A node is *per-row*, with `width` values for each row of the minibatch, or *uniform*, with `width` values in all, as a
parameter or a mean over the minibatch is. Every value of every node has a number, its *id*. Reshaping, slicing,
joining and broadcasting only rearrange arrays of ids, and `Graph.take` copies the values when an operation needs them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corral.core.spaces import Array

LEAVES = ("constant", "memory", "table")
PRODUCTS = ("matmul", "scan", "scan_backward")  # each multiplies every row by its second input
REDUCTIONS = ("sum_rows", "outer_sum")  # over the rows of the minibatch


class UnsupportedError(Exception):
    """The kernels cannot run this code. The message says why, as in "it uses aten.sin"."""


class Stride(NamedTuple):
    """Values `start` to `start + length` of a node are values `source_start + j * step` of one of its inputs."""

    source: int
    start: int
    source_start: int
    length: int
    step: int


class Recurrence(NamedTuple):
    """An LSTM or a GRU, as `kernels.recurrent.Scan` describes it."""

    gate_count: int
    size: int
    steps: int
    states_width: int
    table: int | None  # the address of the first states, unless they are the node's last input


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Beside the elementwise formulas there are these, with their inputs and their `detail`:

    constant                          the values' bytes
    memory                            an address, read anew in each step: a parameter or a buffer
    table                             the address and the width of a matrix, whose rows the minibatch chooses
    detach (x)                        x, with no gradient
    take (sources...)                 the runs to copy
    scatter (x)                       the runs to copy back, adding where they overlap
    matmul (x, weight[, bias])        the weight is uniform, and laid out as (x's width, this width)
    transpose (x)                     the height and the width of x, which is uniform
    sum_rows (x), outer_sum (x, y)    x.sum(0) and x.T @ y over the minibatch
    group_sum, argmax, argsort (x)    the size of the groups of neighbouring values that it works on
    pick, unpick (x, indices)         the sizes of a group and of its indices
    standardize (x, epsilon)          the size of a group; also standardize_backward (gradient, x, epsilon)
    scan (fresh, weight, bias, keep[, states])
                                      a `Recurrence`; the gates of each step of the sequences
    scan_backward (gates, transposed weight, keep, before, saved, the hidden state's gradient)
                                      the same; the gradient of `fresh`
    result (x)                        the name of a further matrix that x's instruction writes
    """

    op: str
    inputs: tuple["Node", ...]
    width: int
    per_row: bool
    detail: Any
    differentiable: bool
    first_id: int
    depth: int  # how many reductions over the minibatch must be complete before it is known

    @property
    def ids(self) -> Array:
        return np.arange(self.first_id, self.first_id + self.width)


_NO_GRADIENT = {"detach", "argmax", "argsort", "floor", "trunc", "sign", "lt", "le", "eq", "ne"}


class Graph:
    """Makes each distinct node once. `nodes` lists them so that inputs come first."""

    def __init__(self, sequence_length: int = 1) -> None:
        self.sequence_length = sequence_length  # neighbouring rows that a scan runs over; no pass may part them
        self.nodes: list[Node] = []
        self._known: dict[tuple[Any, ...], Node] = {}
        self._edges = [0]  # each node's first id, and then the next free one

    def node(
        self,
        op: str,
        *inputs: Node,
        width: int | None = None,
        per_row: bool | None = None,
        detail: Any = None,
        differentiable: bool = False,
    ) -> Node:
        """By default it has the width of its first input, and is per-row if that is."""
        width = inputs[0].width if width is None else int(width)
        per_row = inputs[0].per_row if per_row is None else per_row
        differentiable |= op not in _NO_GRADIENT and any(node.differentiable for node in inputs)
        key = op, inputs, width, per_row, detail, differentiable
        if key not in self._known:
            depth = max((node.depth for node in inputs), default=0) + (op in REDUCTIONS)
            self._known[key] = Node(*key, self._edges[-1], depth)
            self.nodes.append(self._known[key])
            self._edges.append(self._edges[-1] + width)
        return self._known[key]

    def constant(self, values: Any) -> Node:
        with np.errstate(over="ignore"):
            values = np.asarray(values).astype(np.float32)
        return self.node("constant", width=values.size, per_row=False, detail=values.tobytes())

    def filled(self, value: float, like: Node) -> Node:
        return self.take(np.full(like.width, self.constant(value).first_id), like.per_row)

    def sum_rows(self, node: Node) -> Node:
        return self.node("sum_rows", node, per_row=False)

    def result(self, node: Node, name: str, width: int) -> Node:
        return self.node("result", node, width=width, detail=name)

    def owners(self, ids: Array) -> Array:
        """The place in `nodes` of the node that each id belongs to."""
        return np.searchsorted(self._edges, ids, side="right") - 1

    def detached(self, ids: Array) -> Array:
        """The ids of the same values, through which no gradient flows."""
        owners, ids = self.owners(ids), ids.copy()
        for owner in np.unique(owners):
            if (node := self.nodes[owner]).differentiable:
                ids[owners == owner] += self.node("detach", node).first_id - node.first_id
        return ids

    def take(self, ids: Array, per_row: bool) -> Node:
        """A node that holds these values side by side, in every row if `per_row`."""
        ids = ids.ravel()
        if not ids.size:
            raise UnsupportedError("it computes with an empty tensor")
        owners = self.owners(ids)
        sources = [self.nodes[owner] for owner in np.unique(owners)]
        only = sources[0]
        if only.per_row == per_row and only.op != "table" and np.array_equal(ids, only.ids):
            return only
        runs = tuple(self._runs(ids, owners, sources))
        return self.node("take", *sources, width=ids.size, per_row=per_row, detail=runs)

    def _runs(self, ids: Array, owners: Array, sources: list[Node]) -> list[Stride]:
        """Cut the ids into runs that lie evenly spaced within one node."""
        steps, runs, start = np.diff(ids), [], 0
        last_of_owner = np.append(np.flatnonzero(np.diff(owners)), len(ids) - 1)
        last_of_step = np.append(np.flatnonzero(np.diff(steps)) + 1, len(ids) - 1)
        while start < len(ids):
            source, last = self.nodes[owners[start]], int(last_of_owner[last_of_owner.searchsorted(start)])
            step = int(steps[start]) if last > start else 1
            if last > start:
                last = min(last, int(last_of_step[last_of_step.searchsorted(start + 1)]))
            runs.append(Stride(sources.index(source), start, int(ids[start]) - source.first_id, last + 1 - start, step))
            start = last + 1
        return runs

    def ancestors(self, outputs: list[Node], is_given: Any = lambda node: False) -> list[Node]:
        """These nodes and all that they are computed from, inputs first. Where `is_given(node)`, the search ends."""
        found, pending = set(), list(outputs)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += () if is_given(node) else node.inputs
        return sorted(found, key=lambda node: node.first_id)

    def signature(self) -> list[tuple[Any, ...]]:
        """Equal for two graphs that compute the same values and gradients from the same memory."""
        return [
            (node.op, [part.first_id for part in node.inputs], node.width, node.detail, node.differentiable)
            for node in self.nodes
        ]
