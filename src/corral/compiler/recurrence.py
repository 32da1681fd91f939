"""An LSTM or a GRU in traced code: the one operation that passes values from a row to the next.

The traced code sees a minibatch's rows step by step. The kernels take them sequence by sequence, so that a chunk or a
shard holds whole sequences. Nothing else that compiles can tell the two orders apart.
"""

import numpy as np
import torch
from torch import Tensor

from corral.compiler.graph import Node, Recurrence, UnsupportedError
from corral.compiler.tracing import Tracer
from corral.compiler.values import MIXES_ROWS
from corral.kernels.recurrent import LSTM_GATES


def trace_scan(tracer: Tracer, fresh: Tensor, weight: Tensor, bias: Tensor, state: Tensor, keep: Tensor) -> Tensor:
    """Add the recurrence to the graph, and return an example of its outputs, as (rows, size).

    Args:
        tracer: The one that is running.
        fresh: (rows, gates): the input's part of the gates.
        weight: (gates, size), of the hidden state.
        bias: (gates,)
        state: (sequences, state size): the first step's rows of a table.
        keep: (steps, sequences): 0 where an episode starts.
    """
    graph, size = tracer.graph, weight.shape[1]
    with tracer.noting_refusals():
        if keep.shape != (graph.sequence_length, len(state)) or keep.numel() != tracer.rows:
            raise UnsupportedError("its memory runs over other sequences than the minibatch's")
        if state.shape[1:] != (size * (2 if len(weight) == LSTM_GATES * size else 1),):
            raise UnsupportedError("its memory gets a state of another shape")
        if (kept := _rows(tracer, keep.flatten())).differentiable:
            raise UnsupportedError("it learns where its memory is reset")
        recurrence = Recurrence(len(weight) // size, size, len(keep), *_table_of(tracer, state))
        scan = graph.node("scan", *_operands(tracer, fresh, weight, bias), kept, detail=recurrence)
    with torch._C._DisableTorchDispatch():
        example = (fresh[:, :size] * weight[0] * bias[0]).contiguous()  # its gradient must lead to the same parameters
    return tracer.standing_for(example, graph.result(scan, "hidden", size))


def trace_step(tracer: Tracer, fresh: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> list[Tensor]:
    """One step from each row's own state, with no gradient. Returns the new hidden state, and an LSTM's cell."""
    graph, size = tracer.graph, weight.shape[1]
    recurrence = Recurrence(len(weight) // size, size, 1, state.shape[1], None)
    names = ("hidden", "cells") if recurrence.gate_count == LSTM_GATES else ("hidden",)
    with tracer.noting_refusals():
        if state.shape != (len(fresh), len(names) * size):
            raise UnsupportedError("its memory gets a state of another shape")
        ones = graph.take(np.array([graph.constant(1).first_id]), per_row=True)
        operands = *_operands(tracer, fresh, weight, bias), ones, _rows(tracer, state)
        scan = graph.node("scan", *operands, detail=recurrence)
    return [tracer.standing_for(torch.zeros(len(fresh), size), graph.result(scan, name, size)) for name in names]


def _operands(tracer: Tracer, fresh: Tensor, weight: Tensor, bias: Tensor) -> tuple[Node, Node, Node]:
    return _rows(tracer, fresh), tracer.value(weight.T).as_weight(), tracer.value(bias).node()


def _rows(tracer: Tracer, tensor: Tensor) -> Node:
    if (value := tracer.value(tensor)).row_axis != 0:
        raise UnsupportedError(MIXES_ROWS)
    return value.node()


def _table_of(tracer: Tracer, state: Tensor) -> tuple[int, int]:
    """The width of the table that these are the first rows of, and the address of their first column."""
    width = state.stride(0)
    if state.storage_offset() < width and state.untyped_storage().nbytes() == 4 * tracer.rows * width:
        node = tracer.value(state.as_strided((tracer.rows, state.shape[1]), state.stride())).node()
        if node.op == "take" and node.inputs[0].op == "table" and [run.step for run in node.detail] == [1]:
            address, table_width = node.inputs[0].detail
            return table_width, address + 4 * node.detail[0].source_start
    raise UnsupportedError("its memory starts from another state than the minibatch's")
