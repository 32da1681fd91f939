"""LSTM and GRU through time, forward and backward, with resets in mid-sequence.

The caller multiplies the inputs by their weights for all steps at once, and sums the weights' gradients; only the
recurrence is left here. The interpreter calls it by its address, so a run without memory never compiles it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import float32, types

from corral.core.jit import address_of, inline, intrinsic, lean_kernel_with_address, subroutine
from corral.kernels import cells
from corral.kernels.matrices import ZEROS, multiply
from corral.kernels.memory import floats_at, longs_at
from corral.kernels.rows import fill_zeros

LSTM_GATES, GRU_GATES = 4, 3


class Scan(NamedTuple):
    """One pass's sizes, and the addresses of its matrices. Those have a row for each step of each sequence."""

    gate_count: int  # tells the two kinds apart; gates are in PyTorch's order
    size: int
    steps: int
    step_stride: int  # rows between two steps of a sequence
    sequence_stride: int  # rows between the first steps of two sequences
    weight: int  # of the hidden state: (size, gates) forward, and (gates, size) backward
    keep: int  # 0 where an episode starts, else 1
    # The forward pass writes these three, and the backward pass reads them.
    gates: int  # after their activations
    before: int  # the hidden state that entered the step
    saved: int  # the cell that entered an LSTM's step, or the hidden state's part of a GRU's candidate
    # Forward, the first is read and the second is written. Backward, they are gradients, and it is the other way round.
    fresh: int  # the input's part of the gates; may be `gates`
    hidden: int
    scratch: int  # room for the gates of one step of each sequence
    # Forward only.
    bias: int = 0
    states: int = 0  # the state that enters each sequence
    states_width: int = 0
    states_in_table: int = 0  # whether `states` is a table, with each in the row of its sequence's first step
    cells: int = 0  # an LSTM's cell after each sequence's latest step
    # Backward only.
    recalled: int = 0  # the gradient of the hidden state's part of the gates; in an LSTM it is `fresh`


@intrinsic
def _scan_at(_: Any, address: Any) -> Any:
    result = types.NamedUniTuple(types.int64, len(Scan._fields), Scan)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(result).as_pointer()))

    return result(types.intp), emit


@lean_kernel_with_address
def run_scan(arguments: int, rows: int, order: int) -> int:
    """Run the `Scan` at that address over `rows` rows, whose rows of the tables are listed at `order`."""
    scan = _scan_at(arguments)
    if scan.recalled:
        _backward(scan, rows // scan.steps)
    else:
        _forward(scan, rows // scan.steps, order)
    return 0


@functools.cache
def scan_address() -> int:
    return address_of(run_scan, (0, 0, 0))


def scan_from_python(scan: Scan, sequences: int) -> None:
    arguments = np.array(scan, np.int64)
    run_scan(arguments.ctypes.data, sequences * scan.steps, 0)


@inline
def _three(address: int, part: int) -> tuple[int, int, int]:
    return address, address + part, address + 2 * part


@inline
def _four(address: int, part: int) -> tuple[int, int, int, int]:
    return address, address + part, address + 2 * part, address + 3 * part


@inline
def _kept(scan: Scan, row: int) -> float:
    kept: float = floats_at(scan.keep + 4 * row, 1)[0]
    return kept


@inline
def _first_state(scan: Scan, order: int, sequence: int) -> int:
    row: int = longs_at(order + 8 * sequence * scan.sequence_stride, 1)[0] if scan.states_in_table else sequence
    return scan.states + 4 * scan.states_width * row


@subroutine
def _forward(scan: Scan, sequences: int, order: int) -> None:
    size, width = scan.size, scan.gate_count * scan.size
    narrow, wide = 4 * size, 4 * width  # bytes in a row
    for step in range(scan.steps):
        first = step * scan.step_stride
        for sequence in range(sequences):
            row = first + sequence * scan.sequence_stride
            source = scan.hidden + (row - scan.step_stride) * narrow if step else _first_state(scan, order, sequence)
            cells.scale(size, (scan.before + row * narrow,), (source,), (_kept(scan, row),))
        before = scan.before + first * narrow, scan.sequence_stride * narrow, 4
        multiply((scan.scratch, wide, 4), (scan.bias, 0, 4), before, (scan.weight, wide, 4), sequences, width, size)
        for sequence in range(sequences):
            row = first + sequence * scan.sequence_stride
            fresh, gates, recalled = scan.fresh + row * wide, scan.gates + row * wide, scan.scratch + sequence * wide
            results = scan.saved + row * narrow, scan.hidden + row * narrow
            if scan.gate_count == LSTM_GATES:
                cell = scan.cells + sequence * narrow
                old = cell if step else _first_state(scan, order, sequence) + narrow
                operands = (*_four(fresh, narrow), *_four(recalled, narrow), old)
                cells.lstm_forward(size, (*_four(gates, narrow), *results, cell), operands, (_kept(scan, row),))
            else:
                gru_operands = (*_three(fresh, narrow), *_three(recalled, narrow), scan.before + row * narrow)
                cells.gru_forward(size, (*_three(gates, narrow), *results), gru_operands, ())


@subroutine
def _backward(scan: Scan, sequences: int) -> None:
    size, width = scan.size, scan.gate_count * scan.size
    narrow, wide = 4 * size, 4 * width
    # The gradient of the state that entered the next step: the part through the weight, and the part beside it.
    all_through, all_beside = scan.scratch, scan.scratch + sequences * narrow
    fill_zeros(scan.scratch, 2 * sequences * size)
    for step in range(scan.steps - 1, -1, -1):
        first = step * scan.step_stride
        for sequence in range(sequences):
            row = first + sequence * scan.sequence_stride
            gates, fresh, beside = scan.gates + row * wide, scan.fresh + row * wide, all_beside + sequence * narrow
            shared = scan.saved + row * narrow, scan.hidden + row * narrow, all_through + sequence * narrow, beside
            kept_next = (_kept(scan, row + scan.step_stride) if step + 1 < scan.steps else float32(0),)
            if scan.gate_count == LSTM_GATES:
                cells.lstm_backward(size, (*_four(fresh, narrow), beside), (*_four(gates, narrow), *shared), kept_next)
            else:
                results = (*_three(fresh, narrow), *_three(scan.recalled + row * wide, narrow), beside)
                operands = (*_three(gates, narrow), scan.before + row * narrow, *shared)
                cells.gru_backward(size, results, operands, kept_next)
        if step:
            recalled = scan.recalled + first * wide, scan.sequence_stride * wide, 4
            multiply((all_through, narrow, 4), ZEROS, recalled, (scan.weight, narrow, 4), sequences, size, width)
