"""What an LSTM or a GRU computes in one step beside its matrix products, and the gradient, as LLVM vectors.

Each is called as `cell(size, results, operands, scalars)`, where results and operands are tuples of the addresses of
`size` floats. A result may overwrite an operand. Gates have their usual letters, and `d_` marks a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from corral.core.jit import intrinsic
from corral.kernels.elementwise import FORMULAS, VECTOR_BYTES, Vector
from corral.kernels.tile import LANES, Vectors

_LONG = ir.IntType(64)
_tanh = FORMULAS["tanh"]


def _sigmoid(x: Vector) -> Vector:
    return _tanh(x * 0.5) * 0.5 + 0.5


def _elementwise(formula: Callable[[list[Vector]], Sequence[Vector]]) -> Callable[..., None]:
    """`formula` gets the operands and then the scalars, and gives the results."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size, (results, operands, scalars) = arguments[0], (cgutils.unpack_tuple(builder, t) for t in arguments[1:])

        def compute(index: Any, used: Any) -> None:
            simd, offset = Vectors(builder, LANES, used), builder.mul(index, _LONG(VECTOR_BYTES))
            loaded = [simd.load(builder.add(address, offset), 0) for address in operands]
            values = formula([Vector(builder, value) for value in (*loaded, *map(simd.repeat, scalars))])
            for address, value in zip(results, values, strict=True):
                simd.store(value.value, builder.add(address, offset), 0)

        whole, rest = builder.udiv(size, _LONG(LANES)), builder.urem(size, _LONG(LANES))
        with cgutils.for_range(builder, whole) as loop:
            compute(loop.index, None)
        with builder.if_then(builder.icmp_unsigned("!=", rest, _LONG(0))):
            compute(whole, rest)

    def cell(_: Any, size: Any, results: Any, operands: Any, scalars: Any) -> Any:
        return types.void(types.intp, results, operands, scalars), emit

    return intrinsic(cell)


@_elementwise
def scale(values: list[Vector]) -> Sequence[Vector]:
    return [values[0] * values[1]]


@_elementwise
def lstm_forward(values: list[Vector]) -> Sequence[Vector]:
    """Gives the gates, the cell that entered, the new hidden state and the new cell."""
    fresh, recalled, (cell, kept) = values[:4], values[4:8], values[8:]
    i, f, g, o = (a + b for a, b in zip(fresh, recalled, strict=True))
    i, f, g, o = _sigmoid(i), _sigmoid(f), _tanh(g), _sigmoid(o)
    old = cell * kept
    new = f * old + i * g
    return i, f, g, o, old, o * _tanh(new), new


@_elementwise
def lstm_backward(values: list[Vector]) -> Sequence[Vector]:
    """Gives the gradients of the gates' inputs and of the cell that entered."""
    i, f, g, o, old, d_output, d_next_hidden, d_next_cell, kept_next = values
    squashed, d_hidden = _tanh(f * old + i * g), d_output + d_next_hidden * kept_next
    d_cell = d_next_cell * kept_next + d_hidden * o * (1 - squashed * squashed)
    d_i, d_f = d_cell * g * i * (1 - i), d_cell * old * f * (1 - f)
    d_g, d_o = d_cell * i * (1 - g * g), d_hidden * squashed * o * (1 - o)
    return d_i, d_f, d_g, d_o, d_cell * f


@_elementwise
def gru_forward(values: list[Vector]) -> Sequence[Vector]:
    """Gives the gates, the hidden state's part of the candidate, and the new hidden state."""
    fresh, recalled, old = values[:3], values[3:6], values[6]
    r, z = _sigmoid(fresh[0] + recalled[0]), _sigmoid(fresh[1] + recalled[1])
    n = _tanh(fresh[2] + r * recalled[2])
    return r, z, n, recalled[2], n + z * (old - n)


@_elementwise
def gru_backward(values: list[Vector]) -> Sequence[Vector]:
    """Gives the gradients of the input's and the hidden state's parts of the gates, and of the state that is held."""
    r, z, n, old, recalled, d_output, d_next_through, d_next_held, kept_next = values
    d_hidden = d_output + (d_next_through + d_next_held) * kept_next
    d_n, d_z = d_hidden * (1 - z) * (1 - n * n), d_hidden * (old - n) * z * (1 - z)
    d_r = d_n * recalled * r * (1 - r)
    return d_r, d_z, d_n, d_r, d_z, d_n * r, d_hidden * z
