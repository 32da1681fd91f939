"""Sixteen numbers that Numba treats as one, so that plain arithmetic compiles to vector instructions.

LLVM splits a vector to fit any CPU. Unlike a loop that is left to the auto-vectoriser there is no scalar
remainder, so a result never depends on which lane it was computed in. Scalars mix freely with lanes.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from corral.core.jit import intrinsic

WIDTH = 16

Lanes: TypeAlias = Any  # exists only in compiled code

_INT32 = ir.IntType(32)
_FUSE = ("contract",)  # multiply-adds may fuse, but nothing is reordered


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, _vector(manager.lookup(lanes.element).get_value_type()))


_FLOATS, _INTEGERS, _FLAGS = map(_LanesType, (types.float32, types.int32, types.boolean))


def _vector(element: Any) -> Any:
    return ir.VectorType(element, WIDTH)


def _constant(element: Any, value: float) -> Any:
    return _vector(element)([element(value)] * WIDTH)


def _spread(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(_vector(scalar.type)(None), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, _vector(_INT32)(None))


def _operands(context: Any, builder: Any, kinds: Any, values: Any, lanes: _LanesType) -> list[Any]:
    return [
        value if isinstance(kind, _LanesType) else _spread(builder, context.cast(builder, value, kind, lanes.element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _define_binary(function: Any, emitters: dict[_LanesType, Callable[..., Any]], result: Any = None) -> None:
    def shared_type(*kinds: Any) -> Any:
        found = {kind for kind in kinds if isinstance(kind, _LanesType)}
        return found.pop() if len(found) == 1 and found <= emitters.keys() else None

    def result_type(left: Any, right: Any) -> Any:
        lanes = shared_type(left, right)
        return lanes and (result or lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = shared_type(*signature.args)
        return emitters[lanes](builder, *_operands(context, builder, signature.args, values, lanes))

    type_callable(function)(lambda _: result_type)
    for kinds in (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType):
        lower_builtin(function, *kinds)(emit)


def _instruction(name: str, *leading: str, **options: Any) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*leading, *values, **options)


for _function, _name in (operator.add, "add"), (operator.sub, "sub"), (operator.mul, "mul"):
    _define_binary(_function, {_FLOATS: _instruction(f"f{_name}", flags=_FUSE), _INTEGERS: _instruction(_name)})
for _function, _name in (operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.ge, ">="):
    _define_binary(_function, {_FLOATS: _instruction("fcmp_ordered", _name, flags=_FUSE)}, _FLAGS)
_define_binary(operator.truediv, {_FLOATS: _instruction("fdiv", flags=_FUSE)})
_define_binary(operator.and_, {_FLAGS: _instruction("and_")})
_define_binary(operator.or_, {_FLAGS: _instruction("or_")})


def _elementwise(emitter: Callable[..., Any], result: Any, *parameters: Any) -> Callable[..., Lanes]:
    """A function of lanes that also takes scalars, which it spreads over every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(signature.args, values, parameters, strict=True)
        return emitter(builder, *(_operands(context, builder, [k], [v], p)[0] for k, v, p in triples))

    def typed(*kinds: Any) -> Any:
        pairs = zip(kinds, parameters, strict=True)
        fits = all(kind == wanted or isinstance(kind, types.Number) for kind, wanted in pairs)
        return (result(*kinds), emit) if fits else None

    definitions: list[Callable[..., Any]] = [
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
    ]
    return intrinsic(definitions[len(parameters) - 1])


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *values: _call(builder, f"llvm.{name}.v{WIDTH}f32", values[0].type, *values)


def _pick(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b, flags=_FUSE), a, b)


def _any(builder: Any, flags: Any) -> Any:
    bits = builder.bitcast(flags, ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


spread = _elementwise(lambda _, value: value, _FLOATS, _FLOATS)
absolute = _elementwise(_llvm("fabs"), _FLOATS, _FLOATS)
floor = _elementwise(_llvm("floor"), _FLOATS, _FLOATS)
sqrt = _elementwise(_llvm("sqrt"), _FLOATS, _FLOATS)
copysign = _elementwise(_llvm("copysign"), _FLOATS, _FLOATS, _FLOATS)
minimum = _elementwise(_pick("<"), _FLOATS, _FLOATS, _FLOATS)  # the second, if either is NaN
maximum = _elementwise(_pick(">"), _FLOATS, _FLOATS, _FLOATS)  # likewise
where = _elementwise(_instruction("select"), _FLOATS, _FLAGS, _FLOATS, _FLOATS)
any_lane = _elementwise(_any, types.boolean, _FLAGS)
to_integers = _elementwise(lambda builder, a: builder.fptosi(a, _vector(_INT32)), _INTEGERS, _FLOATS)


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """The polynomial with this tuple of coefficients, highest power first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalars = cgutils.unpack_tuple(builder, values[1])
        total, *rest = _operands(context, builder, coefficients, scalars, _FLOATS)
        for term in rest:
            total = builder.fadd(builder.fmul(total, values[0], flags=_FUSE), term, flags=_FUSE)
        return total

    return _FLOATS(x, coefficients), emit


def _pointers(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> list[Any]:
    """Where each lane lies in a one-dimensional array."""
    view = context.make_array(kind)(context, builder, array)
    indices = (builder.add(start, start.type(lane)) for lane in range(WIDTH))
    return [cgutils.get_item_pointer(context, builder, kind, view, [index]) for index in indices]


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """`array[start : start + WIDTH]`, of an array with any stride."""
    lanes = _INTEGERS if array.dtype == types.int32 else _FLOATS

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers, vector = _pointers(context, builder, array, *values), context.get_value_type(lanes)
        if array.layout == "C" and array.dtype == lanes.element:
            return builder.load(builder.bitcast(pointers[0], vector.as_pointer()), align=4)
        result = vector(None)
        for lane, pointer in enumerate(pointers):
            value = context.cast(builder, builder.load(pointer), array.dtype, lanes.element)
            result = builder.insert_element(result, value, _INT32(lane))
        return result

    return lanes(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + WIDTH] = lanes`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers, vector = _pointers(context, builder, array, *values[:2]), values[2]
        if array.layout == "C" and array.dtype == lanes.element:
            builder.store(vector, builder.bitcast(pointers[0], vector.type.as_pointer()), align=4)
            return
        for lane, pointer in enumerate(pointers):
            value = builder.extract_element(vector, _INT32(lane))
            builder.store(context.cast(builder, value, lanes.element, array.dtype), pointer)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def gather_bytes(_: Any, array: Any, start: Any, offsets: Any) -> Any:
    """`array[start + offsets]` of a uint8 array, as floats. It reads three bytes past each of them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        # One base and a vector of offsets is the form that becomes a gather instruction.
        pointers = builder.gep(base, [_INT32(0)])
        pointers.indices, pointers.type = [values[2]], _vector(base.type)
        pointers.operands = [base, values[2]]
        pointers = builder.bitcast(pointers, _vector(_INT32.as_pointer()))
        every_lane, words = _constant(ir.IntType(1), 1), _vector(_INT32)
        name = f"llvm.masked.gather.v{WIDTH}i32.v{WIDTH}p0"
        found = _call(builder, name, words, pointers, _INT32(1), every_lane, words(None))
        return builder.sitofp(builder.and_(found, _constant(_INT32, 0xFF)), _vector(ir.FloatType()))

    return _FLOATS(array, types.intp, _INTEGERS), emit
