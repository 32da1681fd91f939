"""LayerNorm (Ba et al. 2016, arXiv:1607.06450) before its gain and bias, on groups of `size` neighbouring floats.

Groups are short, so the loops are written as whole vectors: Numba's own spend longer starting and ending than working.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from corral.core.jit import intrinsic
from corral.kernels.elementwise import VECTOR_BYTES, Vector
from corral.kernels.tile import LANES, Vectors

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class _Group:
    """Emits loops over one group of each of some matrices, which are given by their addresses."""

    def __init__(self, builder: Any, size: Any, index: Any) -> None:
        self.builder, self.size = builder, size
        self.start = builder.mul(builder.mul(index, size), _LONG(4))
        self.share = 1 / self.repeat(builder.sitofp(size, _FLOAT))

    def repeat(self, scalar: Any) -> Vector:
        return Vector(self.builder, Vectors(self.builder, LANES, None).repeat(scalar))

    def first(self, address: Any) -> Vector:
        builder = self.builder
        return self.repeat(builder.load(builder.inttoptr(builder.add(address, self.start), _FLOAT.as_pointer())))

    def _for_each_vector(self, addresses: list[Any], body: Callable[[Vectors, Any, list[Vector]], None]) -> None:
        builder = self.builder
        whole, rest = builder.udiv(self.size, _LONG(LANES)), builder.urem(self.size, _LONG(LANES))

        def visit(index: Any, used: Any) -> None:
            simd, offset = (
                Vectors(builder, LANES, used),
                builder.add(self.start, builder.mul(index, _LONG(VECTOR_BYTES))),
            )
            body(simd, offset, [Vector(builder, simd.load(builder.add(one, offset), 0)) for one in addresses])

        with cgutils.for_range(builder, whole) as loop:
            visit(loop.index, None)
        with builder.if_then(builder.icmp_unsigned("!=", rest, _LONG(0))):
            visit(whole, rest)

    def means(self, addresses: list[Any], count: int, terms: Callable[..., list[Vector]]) -> list[Vector]:
        """The mean over the group of each of `count` terms, in every lane."""
        builder = self.builder
        sums = [cgutils.alloca_once_value(builder, Vectors(builder, LANES, None).zero) for _ in range(count)]

        def add(simd: Vectors, offset: Any, values: list[Vector]) -> None:
            for total, term in zip(sums, terms(*values), strict=True):
                inside = (
                    term if simd.mask is None else Vector(builder, builder.select(simd.mask, term.value, simd.zero))
                )
                builder.store((inside + Vector(builder, builder.load(total))).value, total)

        self._for_each_vector(addresses, add)
        return [self._sum_of_lanes(Vector(builder, builder.load(total))) * self.share for total in sums]

    def _sum_of_lanes(self, vector: Vector) -> Vector:
        for bit in range(LANES.bit_length() - 1):
            partners = ir.Constant(ir.VectorType(_INT, LANES), [lane ^ (1 << bit) for lane in range(LANES)])
            vector += Vector(self.builder, self.builder.shuffle_vector(vector.value, vector.value, partners))
        return vector

    def write(self, out: Any, addresses: list[Any], formula: Callable[..., Vector]) -> None:
        def store(simd: Vectors, offset: Any, values: list[Vector]) -> None:
            simd.store(formula(*values).value, self.builder.add(out, offset), 0)

        self._for_each_vector(addresses, store)

    def scale(self, mean: Vector, mean_square: Vector, epsilon: Any) -> Vector:
        """1 / sqrt(variance + epsilon). It is computed in one lane, since wide roots and divisions are slow."""
        builder, variance = self.builder, mean_square - mean * mean
        scalar = builder.fadd(builder.extract_element(variance.where("<", 0, 0, variance).value, _INT(0)), epsilon)
        root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_FLOAT, [_FLOAT]), "llvm.sqrt.f32")
        return self.repeat(builder.fdiv(_FLOAT(1), builder.call(root, [scalar])))


# Both measure the values from the group's first one, so that the variance survives a large common offset.


@intrinsic
def standardize(_: Any, out: Any, source: Any, epsilon: Any, size: Any, groups: Any) -> Any:
    """y = (x - mean) / sqrt(variance + epsilon)"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, source, epsilon, size, groups = arguments
        with cgutils.for_range(builder, groups) as loop:
            group = _Group(builder, size, loop.index)
            origin = group.first(source)
            mean, mean_square = group.means([source], 2, lambda x: [x - origin, (x - origin) * (x - origin)])
            scale = group.scale(mean, mean_square, epsilon)
            group.write(out, [source], lambda x: (x - origin - mean) * scale)

    return types.void(types.intp, types.intp, types.float32, types.intp, types.intp), emit


@intrinsic
def standardize_backward(_: Any, out: Any, gradient: Any, source: Any, epsilon: Any, size: Any, groups: Any) -> Any:
    """dx = (dy - mean(dy) - y * mean(dy * y)) / sqrt(variance + epsilon)"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, gradient, source, epsilon, size, groups = arguments
        with cgutils.for_range(builder, groups) as loop:
            group = _Group(builder, size, loop.index)
            origin = group.first(source)
            mean, mean_square, mean_dy, mean_product = group.means(
                [source, gradient], 4, lambda x, dy: [x - origin, (x - origin) * (x - origin), dy, dy * (x - origin)]
            )
            scale = group.scale(mean, mean_square, epsilon)
            slope = (mean_product - mean_dy * mean) * scale * scale
            group.write(out, [source, gradient], lambda x, dy: (dy - mean_dy - (x - origin - mean) * slope) * scale)

    return types.void(*[types.intp] * 3, types.float32, types.intp, types.intp), emit
