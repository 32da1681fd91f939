"""Elementwise operations on float32 arrays, written as LLVM vectors.

Numba would compile each as a loop with overlap checks and a scalar remainder, which takes seconds to compile and
falls back to scalar code when an array is updated in place.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from corral.core.jit import intrinsic
from corral.kernels.tile import LANES, Vectors

VECTOR_BYTES = 4 * LANES

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class Vector:
    """One register of floats. Arithmetic on it emits instructions, and a comparison gives a mask for `where`."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def operand(self, other: "Vector | float") -> Any:
        return other.value if isinstance(other, Vector) else ir.Constant(_FLOATS, [float(other)] * LANES)

    def _arithmetic(self, name: str, left: "Vector | float", right: "Vector | float") -> "Vector":
        emit = getattr(self.builder, name)
        return Vector(self.builder, emit(self.operand(left), self.operand(right), flags=("contract",)))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fadd", self, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fsub", self, other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fmul", self, other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fdiv", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._arithmetic("fsub", other, self)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._arithmetic("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def compare(self, operator: str, other: "Vector | float") -> Any:
        """As in Python, only `!=` holds for a NaN."""
        emit = self.builder.fcmp_unordered if operator == "!=" else self.builder.fcmp_ordered
        return emit(operator, self.value, self.operand(other))

    def where(self, operator: str, other: "Vector | float", then: "Vector | float", otherwise: "Vector | float") -> Any:
        """`then` in the lanes where `self OPERATOR other` holds, else `otherwise`."""
        chosen = self.builder.select(self.compare(operator, other), self.operand(then), self.operand(otherwise))
        return Vector(self.builder, chosen)

    def clamp(self, low: float, high: float) -> "Vector":
        """A NaN passes through."""
        below_high = self.where(">", high, high, self)
        return below_high.where("<", low, low, below_high)

    def call(self, name: str) -> "Vector":
        signature = ir.FunctionType(_FLOATS, [_FLOATS])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return Vector(self.builder, self.builder.call(function, [self.value]))

    def root(self) -> "Vector":
        """The square root of a finite number. With AVX-512, Newton's method is faster than the instruction."""
        if LANES != 16:
            return self.call("sqrt")
        mask = ir.IntType(16)
        signature = ir.FunctionType(_FLOATS, [_FLOATS, _FLOATS, mask])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.x86.avx512.rsqrt14.ps.512")
        positive = self.where(">", 1e-37, self, 1e-37).value
        inverse = Vector(self.builder, self.builder.call(function, [positive, positive, mask(-1)]))
        estimate = self * inverse
        return estimate * (1.5 - estimate * inverse * 0.5)

    def polynomial(self, *coefficients: float) -> "Vector":
        """Horner's rule. The constant term comes first."""
        result = self * coefficients[-1]
        for coefficient in reversed(coefficients[1:-1]):
            result = (result + coefficient) * self
        return result + coefficients[0]


def _ints(value: int) -> Any:
    return ir.Constant(_INTS, [value] * LANES)


_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def _exp(x: Vector) -> Vector:
    """2^n * exp(r), with |r| <= ln(2) / 2. Results below the normal floats are 0, since denormals are slow."""
    builder, bounded = x.builder, x.clamp(-86.5, 89)
    n = (bounded * (1 / math.log(2))).call("rint")
    r = bounded - n * _LN2_HIGH - n * _LN2_LOW
    exponent = builder.add(builder.fptosi(n.where("==", n, n, 0).value, _INTS), _ints(126))
    half_power = Vector(builder, builder.bitcast(builder.shl(exponent, _ints(23)), _FLOATS))
    series = r.polynomial(*(2 / math.factorial(k) for k in range(8)))
    return x.where("<", -86.5, 0, series * half_power)


def _log(x: Vector) -> Vector:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), for x = m * 2^n with m between sqrt(1/2) and sqrt(2)."""
    builder = x.builder
    bits = builder.bitcast(x.value, _INTS)
    exponent = builder.ashr(builder.sub(bits, _ints(0x3F3504F3)), _ints(23))  # the bits of sqrt(1/2)
    m = Vector(builder, builder.bitcast(builder.sub(bits, builder.shl(exponent, _ints(23))), _FLOATS))
    n, s = Vector(builder, builder.sitofp(exponent, _FLOATS)), (m - 1) / (m + 1)
    finite = s * (s * s).polynomial(*(2 / k for k in (1, 3, 5, 7, 9))) + n * _LN2_LOW + n * _LN2_HIGH
    return x.where(">", 0, x.where("<", math.inf, finite, x), x.where("==", 0, -math.inf, math.nan))


def _tanh(x: Vector) -> Vector:
    """A minimax rational fit on [-8, 8], good to float32 rounding."""
    x = x.clamp(-8, 8)
    square = x * x
    numerator = square.polynomial(1, 0.134467931, 3.57431069e-3, 2.19390788e-5, 1.52923919e-8)
    denominator = square.polynomial(1, 0.467801224, 2.61747939e-2, 3.41571422e-4, 8.54766753e-7)
    return (x * numerator / denominator).clamp(-1, 1)


def _erf(x: Vector) -> Vector:
    """Abramowitz and Stegun 1964, formula 7.1.26. Its error is below 1.5e-7."""
    t = 1 / (x.call("fabs") * 0.3275911 + 1)
    tail = t * t.polynomial(0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429) * _exp(-(x * x))
    return x.where("<", 0, tail - 1, 1 - tail)


# Booleans are 0 and 1. Like PyTorch's, `minimum`, `maximum` and `relu` pass a NaN on.
FORMULAS: dict[str, Callable[..., Vector]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "abs": lambda a: a.call("fabs"),
    "sqrt": lambda a: a.call("sqrt"),
    "floor": lambda a: a.call("floor"),
    "trunc": lambda a: a.call("trunc"),
    "sign": lambda a: a.where(">", 0, 1, a.where("<", 0, -1, 0)),
    "exp": _exp,
    "log": _log,
    "erf": _erf,
    "tanh": _tanh,
    "tanh_backward": lambda gradient, output: gradient * (1 - output * output),
    "relu": lambda a: a.where("<", 0, 0, a),
    "relu_backward": lambda gradient, output: output.where(">", 0, gradient, 0),
    "elu": lambda a: a.where("<=", 0, _exp(a) - 1, a),
    "elu_backward": lambda gradient, output: output.where(">", 0, gradient, gradient * (output + 1)),
    "minimum": lambda a, b: a.where("<=", b, a, a.where("!=", a, a, b)),
    "maximum": lambda a, b: a.where(">=", b, a, a.where("!=", a, a, b)),
    "lt": lambda a, b: a.where("<", b, 1, 0),
    "le": lambda a, b: a.where("<=", b, 1, 0),
    "eq": lambda a, b: a.where("==", b, 1, 0),
    "ne": lambda a, b: a.where("!=", b, 1, 0),
    "where": lambda condition, a, b: condition.where("!=", 0, a, b),
}
CODES = {name: code for code, name in enumerate(FORMULAS)}


@intrinsic
def apply_formula(_: Any, code: Any, count: Any, out: Any, operands: Any, steps: Any) -> Any:
    """Compute `count` floats with the formula of this code, rounded up to whole vectors.

    `out` and the three `operands` are addresses. An operand's step is `VECTOR_BYTES`, or 0 to repeat its first vector.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses, strides = (cgutils.unpack_tuple(builder, triple) for triple in arguments[3:])
        vectors = builder.udiv(builder.add(arguments[1], _LONG(LANES - 1)), _LONG(LANES))

        def pointer(address: Any, step: Any, index: Any) -> Any:
            return builder.inttoptr(builder.add(address, builder.mul(step, index)), _FLOATS.as_pointer())

        done = builder.append_basic_block("done")
        switch = builder.switch(arguments[0], done)
        for name, formula in FORMULAS.items():
            case = builder.append_basic_block(name)
            switch.add_case(_LONG(CODES[name]), case)
            builder.position_at_end(case)
            with cgutils.for_range(builder, vectors) as loop:
                inputs = [
                    Vector(builder, builder.load(pointer(addresses[k], strides[k], loop.index), align=4))
                    for k in range(len(inspect.signature(formula).parameters))
                ]
                builder.store(formula(*inputs).value, pointer(arguments[2], _LONG(VECTOR_BYTES), loop.index), align=4)
            builder.branch(done)
        builder.position_at_end(done)

    triple = types.UniTuple(types.intp, 3)
    return types.void(types.intp, types.intp, types.intp, triple, triple), emit


def in_place(formula: Callable[..., tuple["Vector | float", ...]], arrays: int, numbers: int) -> Callable[..., None]:
    """A function of (size, the addresses of some arrays, some numbers) that applies `formula` to `size` values of each.

    The formula takes the arrays and then the numbers, and returns the new values of the first arrays.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size, whole, simd = arguments[0], builder.and_(arguments[0], _LONG(-LANES)), Vectors(builder, LANES, None)
        addresses, scalars = (cgutils.unpack_tuple(builder, values) for values in arguments[1:])
        repeated = [simd.repeat(builder.fptrunc(scalar, ir.FloatType())) for scalar in scalars]

        def apply(simd: Vectors, first: Any) -> None:
            places = [builder.add(address, builder.mul(first, _LONG(4))) for address in addresses]
            inputs = [Vector(builder, value) for value in (*(simd.load(place, 0) for place in places), *repeated)]
            for place, result in zip(places, formula(*inputs), strict=False):
                simd.store(inputs[0].operand(result), place, 0)

        with cgutils.for_range_slice(builder, _LONG(0), whole, _LONG(LANES)) as (first, _):
            apply(simd, first)
        with builder.if_then(builder.icmp_signed("<", whole, size)):
            apply(Vectors(builder, LANES, builder.sub(size, whole)), whole)

    signature = types.void(types.intp, types.UniTuple(types.intp, arrays), types.Tuple([types.float64] * numbers))
    return intrinsic(lambda _, size, addresses, scalars: (signature, emit))
