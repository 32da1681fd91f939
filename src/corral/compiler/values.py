"""A traced tensor, as an array of the graph's ids with the tensor's shape. Its methods add nodes to the graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.compiler.graph import Graph, Node, UnsupportedError
from corral.core.spaces import Array

MIXES_ROWS = "it mixes the rows of a minibatch, other than by a sum or a mean"


class Value:
    """`ids` broadcasts to `shape`. Along any axis on which all values are the same, it has length 1.

    That includes `row_axis`, along which the rows of the minibatch lie. It is None for a uniform value.
    """

    def __init__(self, graph: Graph, ids: Array, shape: Sequence[int], row_axis: int | None) -> None:
        ids = np.asarray(ids).reshape((1,) * (len(shape) - np.ndim(ids)) + np.shape(ids))
        for axis, length in enumerate(ids.shape):
            first = ids[(slice(None),) * axis + (slice(1),)]
            if length > 1 and (not ids.strides[axis] or (ids == first).all()):
                ids = first
        if row_axis is not None and ids.shape[row_axis] > 1:
            raise UnsupportedError(MIXES_ROWS)
        self.graph, self.ids, self.shape, self.row_axis = graph, ids, tuple(shape), row_axis

    @classmethod
    def constant(cls, graph: Graph, values: Any) -> "Value":
        distinct, places = np.unique(values, return_inverse=True)
        return cls(graph, graph.constant(distinct).first_id + places.reshape(np.shape(values)), np.shape(values), None)

    @property
    def per_row(self) -> bool:
        return self.row_axis is not None

    def expanded(self, axes: Sequence[int] | None = None) -> Array:
        """The ids with their full length along these axes; by default along all but the rows."""
        axes = [axis for axis in range(len(self.shape)) if axis != self.row_axis] if axes is None else axes
        if self.row_axis in axes:
            raise UnsupportedError(MIXES_ROWS)
        lengths = [self.shape[axis] if axis in axes else length for axis, length in enumerate(self.ids.shape)]
        return np.broadcast_to(self.ids, lengths)

    def node(self) -> Node:
        """All its values, in the order of a contiguous tensor."""
        return self.graph.take(self.expanded(), self.per_row)

    def detach(self) -> "Value":
        return Value(self.graph, self.graph.detached(self.ids), self.shape, self.row_axis)

    def apply(self, op: str, *others: Any) -> "Value":
        """An elementwise formula of this value and others, which may be numbers. They broadcast."""
        values = [self, *map(self.lift, others)]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        row_axis = _row_axis(values, len(shape))
        ids = np.broadcast_arrays(*(value.ids for value in values))
        node = self.graph.node(op, *(self.graph.take(part, row_axis is not None) for part in ids))
        return Value(self.graph, node.ids.reshape(ids[0].shape), shape, row_axis)

    def lift(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else Value.constant(self.graph, other)

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self if not isinstance(other, Value) and other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.lift(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.lift(other) / self

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """PyTorch's `dim` argument as a sorted list. None and an empty list mean all axes."""
        listed = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        return sorted(dim % len(self.shape) for dim in listed) if self.shape else []

    def by_groups(self, axes: Sequence[int], lengths: Sequence[int], make: Callable[[Node, int], Node]) -> "Value":
        """An operation on each group of values along `axes`, whose result has these `lengths` along them.

        `make` gets a node in which each group's values are neighbours, and the size of a group.
        """
        last = range(len(self.shape) - len(axes), len(self.shape))
        ids = np.moveaxis(self.expanded(axes), axes, last)
        node = make(self.graph.take(ids, self.per_row), math.prod(self.shape[axis] for axis in axes))
        result = np.moveaxis(node.ids.reshape((*ids.shape[: last.start], *lengths)), last, axes)
        shape = [lengths[axes.index(axis)] if axis in axes else length for axis, length in enumerate(self.shape)]
        return Value(self.graph, result, shape, self.row_axis)

    def reduce(self, op: str, axes: Sequence[int]) -> "Value":
        """`group_sum` or `argmax`. The axes stay, with length 1."""

        def make(node: Node, size: int) -> Node:
            is_identity = op == "group_sum" and size == 1
            return node if is_identity else self.graph.node(op, node, width=node.width // size, detail=size)

        return self.by_groups(axes, [1] * len(axes), make)

    def sum(self, axes: Sequence[int]) -> "Value":
        """The axes stay, with length 1."""
        value = self.reduce("group_sum", [axis for axis in axes if axis != self.row_axis])
        if self.row_axis not in axes:
            return value
        total = self.graph.sum_rows(self.graph.take(value.ids, per_row=True))
        shape = [1 if axis in axes else length for axis, length in enumerate(self.shape)]
        return Value(self.graph, total.ids.reshape(value.ids.shape), shape, None)

    def mean(self, axes: Sequence[int]) -> "Value":
        return self.sum(axes) * (1 / math.prod(self.shape[axis] for axis in axes))

    def without(self, axes: Sequence[int]) -> "Value":
        """Less these axes, which have length 1."""
        shape = [length for axis, length in enumerate(self.shape) if axis not in axes]
        row_axis = None if self.row_axis is None else self.row_axis - sum(axis < self.row_axis for axis in axes)
        return Value(self.graph, self.ids.squeeze(tuple(axes)), shape, row_axis)

    def with_axis(self, axis: int) -> "Value":
        axis %= len(self.shape) + 1
        row_axis = None if self.row_axis is None else self.row_axis + (axis <= self.row_axis)
        return Value(self.graph, np.expand_dims(self.ids, axis), (*self.shape[:axis], 1, *self.shape[axis:]), row_axis)

    def pick(self, axis: int, indices: "Value") -> "Value":
        """`torch.gather`, for indices of the same shape along the other axes."""
        others = [other for other in range(len(self.shape)) if other != axis]
        if any(self.shape[other] != indices.shape[other] for other in others):
            raise UnsupportedError("it gathers with indices of another shape")
        row_axis = _row_axis([self, indices], len(self.shape))
        if row_axis == axis:
            raise UnsupportedError(MIXES_ROWS)
        outer = [max(self.ids.shape[other], indices.ids.shape[other]) for other in others]
        parts = [
            np.broadcast_to(np.moveaxis(value.ids, axis, -1), (*outer, value.shape[axis])) for value in (self, indices)
        ]
        nodes = [self.graph.take(part, row_axis is not None) for part in parts]
        node = self.graph.node("pick", *nodes, width=nodes[1].width, detail=(self.shape[axis], indices.shape[axis]))
        return Value(self.graph, np.moveaxis(node.ids.reshape(parts[1].shape), -1, axis), indices.shape, row_axis)

    def as_weight(self) -> Node:
        """This uniform matrix, row after row."""
        ids, (inputs, outputs) = self.expanded(), self.shape
        stored_flipped = min(inputs, outputs) > 1 and ids[1, 0] - ids[0, 0] == 1
        matrix = self.graph.take(ids.T if stored_flipped else ids, per_row=False)
        return self.graph.node("transpose", matrix, detail=(outputs, inputs)) if stored_flipped else matrix

    def matmul(self, weight: "Value", bias: "Value | None" = None) -> "Value":
        """(rows, inputs) @ (inputs, outputs) + (outputs,)"""
        if self.row_axis != 0 or weight.per_row or len(self.shape) != 2:
            raise UnsupportedError("it multiplies matrices other than a minibatch by a weight")
        graph, matrix, outputs = self.graph, weight.as_weight(), weight.shape[1]
        fused = [bias.node()] if bias is not None and bias.shape == (outputs,) and not bias.per_row else []
        node = graph.node("matmul", self.node(), matrix, *fused, width=outputs)
        product = Value(graph, node.ids, (self.shape[0], outputs), 0)
        return product if fused or bias is None else product + bias


def concatenate(values: Sequence[Value], axis: int) -> Value:
    values = [value for value in values if math.prod(value.shape)] or values[:1]
    axis %= len(values[0].shape)
    row_axis = _row_axis(values, len(values[0].shape))
    if row_axis == axis and len(values) > 1:
        raise UnsupportedError(MIXES_ROWS)
    shape = list(values[0].shape)
    lengths = np.max([value.ids.shape for value in values], axis=0)
    parts = [np.broadcast_to(value.ids, [*lengths[:axis], value.shape[axis], *lengths[axis + 1 :]]) for value in values]
    shape[axis] = sum(value.shape[axis] for value in values)
    return Value(values[0].graph, np.concatenate(parts, axis), shape, row_axis)


def _row_axis(values: Sequence[Value], dimensions: int) -> int | None:
    """Where the rows lie once these values are broadcast to that many dimensions."""
    axes = {value.row_axis + dimensions - len(value.shape) for value in values if value.row_axis is not None}
    if len(axes) > 1:
        raise UnsupportedError(MIXES_ROWS)
    return axes.pop() if axes else None
