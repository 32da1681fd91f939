"""An LSTM or a GRU in a loss: the one operation that passes values from a row to the next.

The traced code sees a minibatch's rows step by step. The kernels take them sequence by sequence, so that a chunk or a
shard holds whole sequences. Nothing else that compiles can tell the two orders apart.
"""

import torch
from torch import Tensor

from corral.compiler.graph import Recurrence, UnsupportedError
from corral.compiler.tracing import Tracer
from corral.compiler.values import MIXES_ROWS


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
        gates, kept = tracer.value(fresh), tracer.value(keep.flatten())
        if gates.row_axis != 0 or kept.row_axis != 0:
            raise UnsupportedError(MIXES_ROWS)
        if kept.node().differentiable:
            raise UnsupportedError("it learns where its memory is reset")
        recurrence = Recurrence(len(weight) // size, size, *_table_of(tracer, state))
        operands = gates.node(), tracer.value(weight.T).as_weight(), tracer.value(bias).node(), kept.node()
        hidden = graph.result(graph.node("scan", *operands, detail=recurrence), "hidden", size)
    with torch._C._DisableTorchDispatch():
        example = (fresh[:, :size] * weight[0] * bias[0]).contiguous()  # its gradient must lead to the same parameters
    return tracer.standing_for(example, hidden)


def _table_of(tracer: Tracer, state: Tensor) -> tuple[int, int]:
    """The address of the columns that these are the first rows of, and the width of their table."""
    width = state.stride(0)
    if state.storage_offset() < width and state.untyped_storage().nbytes() == 4 * tracer.rows * width:
        node = tracer.value(state.as_strided((tracer.rows, state.shape[1]), state.stride())).node()
        if node.op == "take" and node.inputs[0].op == "table" and [run.step for run in node.detail] == [1]:
            address, table_width = node.inputs[0].detail
            return address + 4 * node.detail[0].source_start, table_width
    raise UnsupportedError("its memory starts from another state than the minibatch's")
