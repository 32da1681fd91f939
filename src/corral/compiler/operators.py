"""PyTorch's ATen operators in terms of traced values.

Each takes the arguments of its schema, with a `Value` for each tensor.
Views need no entry: the tracer follows them through their strides.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from corral.compiler.graph import UnsupportedError
from corral.compiler.values import Value, concatenate

Dims = int | Sequence[int] | None


def _formula(op: str, swapped: bool = False) -> Callable[..., Value]:
    return lambda x, *others: x.lift(others[0]).apply(op, x) if swapped else x.apply(op, *others)


def _kept(reduced: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return reduced if keepdim else reduced.without(axes)


def _sum(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _kept(x.sum(x.axes(dim)), x.axes(dim), keepdim)


def _mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _kept(x.mean(x.axes(dim)), x.axes(dim), keepdim)


def _var(x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    centered, count = x - x.mean(x.axes(dim)), math.prod(x.shape[axis] for axis in x.axes(dim))
    return _sum(centered * centered, dim, keepdim) / max(count - (1 if correction is None else correction), 0)


def _norm(x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if order not in (1, 2):
        raise UnsupportedError(f"it takes a norm of order {order}")
    if order == 1:
        return _sum(x.apply("abs"), dim, keepdim)
    squares = _sum(x * x, dim, keepdim)
    return squares.apply("where", squares.apply("where", squares, 1).apply("sqrt"), 0)  # with a gradient of 0 at 0


def _extreme(x: Value, dim: Dims, keepdim: bool, largest: bool) -> tuple[Value, Value]:
    """The largest or smallest values along one axis, and their indices."""
    if len(axes := x.axes(dim)) != 1:
        raise UnsupportedError("it takes a maximum or a minimum over several axes")
    indices = (x if largest else -x).reduce("argmax", axes)
    return _kept(x.pick(axes[0], indices), axes, keepdim), _kept(indices, axes, keepdim)


def _max_or_min(largest: bool) -> Callable[..., Value | tuple[Value, Value]]:
    def lower(x: Value, dim: Any = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
        found = _extreme(x, dim, keepdim, largest)
        return found[0] if dim is None else found

    return lower


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Value, Value]:
    axes = x.axes(dim)
    keys = -x if descending else x
    indices = keys.by_groups(axes, [x.shape[dim]], lambda node, size: x.graph.node("argsort", node, detail=size))
    return x.pick(axes[0], indices), indices


def _logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    largest = _extreme(x, dim, True, largest=True)[0].detach()
    return _kept((x - largest).apply("exp").sum(x.axes(dim)).apply("log") + largest, x.axes(dim), keepdim)


def _log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    shifted = x - _extreme(x, dim, True, largest=True)[0].detach()
    return shifted - shifted.apply("exp").sum(x.axes(dim)).apply("log")


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _pow(x: Value | float, exponent: Value | float) -> Value:
    if not isinstance(x, Value) or isinstance(exponent, Value) or abs(exponent) > 16 or exponent % 0.5 or not exponent:
        raise UnsupportedError("it raises to a power that is no small multiple of 0.5")
    if exponent < 0:
        return 1 / _pow(x, -exponent)
    return x.apply("sqrt") if exponent == 0.5 else x if exponent == 1 else x * _pow(x, exponent - 1)


def _sigmoid(x: Value) -> Value:
    return 1 / ((-x).apply("minimum", 80).apply("exp") + 1)


def _log1p(x: Value) -> Value:
    """What rounding takes from a small x in 1 + x is added again."""
    whole = x + 1
    return whole.apply("log") + x.apply("abs").apply("lt", 0.01).apply("where", x - (whole - 1), 0).detach()


def _expm1(x: Value) -> Value:
    """Near 0 it is the series, since exp(x) - 1 would cancel."""
    small = _clamp(x, -0.01, 0.01)
    return x.apply("eq", small).apply("where", small + small * small * (small / 6 + 0.5), x.apply("exp") - 1)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if alpha == scale == input_scale == 1:
        return x.apply("elu")
    negative = ((x.apply("minimum", 0) * input_scale).apply("exp") - 1) * (alpha * scale)
    return x.apply("le", 0).apply("where", negative, x * scale)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") * 0.5 + 0.5)
    return x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = _log1p((x * beta).apply("minimum", threshold).apply("exp")) * (1 / beta)
    return (x * beta).apply("le", threshold).apply("where", smooth, x)


def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> tuple[Value, None, None]:
    axes, small = x.axes(range(-len(shape), 0)), x.graph.constant(epsilon)
    y = x.by_groups(axes, shape, lambda node, size: x.graph.node("standardize", node, small, detail=size))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, None, None


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == 0 else _mean(losses) if reduction == 1 else _sum(losses)


def _huber(x: Value, target: Value, reduction: int = 1, delta: float = 1.0) -> Value:
    error = x - target
    slope = _clamp(error, -delta, delta).detach()  # the loss is stationary in it, so the gradient is exact
    return _reduced(slope * (error - slope * 0.5), reduction)


def _smooth_l1(x: Value, target: Value, reduction: int = 1, beta: float = 1.0) -> Value:
    return _huber(x, target, reduction, beta) * (1 / beta) if beta else _reduced((x - target).apply("abs"), reduction)


def _divide(x: Value, other: Any, rounding_mode: str | None = None) -> Value:
    quotient: Value = x / other
    return quotient.apply(rounding_mode) if rounding_mode else quotient


def _convert(x: Value, dtype: torch.dtype | None = None, **_: Any) -> Value:
    if dtype is None or dtype.is_floating_point:
        return x
    return x.apply("ne", 0) if dtype == torch.bool else x.apply("trunc")


def _index(x: Value, indices: Sequence[Any]) -> Value:
    """`x[:, columns]` and the like, for one tensor of constant indices."""
    *before, chosen = indices
    if any(index is not None for index in before) or chosen.per_row:
        raise UnsupportedError("it indexes with a computed tensor; gather runs on the kernels")
    source, axis = x.graph.take(chosen.expanded(), per_row=False), len(before)
    if [node.op for node in source.inputs or [source]] != ["constant"]:
        raise UnsupportedError("it indexes with a computed tensor; gather runs on the kernels")
    table = (source.inputs or [source])[0]
    places = np.frombuffer(table.detail, np.float32)[chosen.expanded() - table.first_id].astype(np.int64)
    row_axis = x.row_axis if x.row_axis is None or x.row_axis < axis else x.row_axis + places.ndim - 1
    shape = (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    return Value(x.graph, x.expanded([axis]).take(places, axis), shape, row_axis)


def _scaled(x: Value, other: Any, alpha: float) -> Value:
    return x.lift(other) * alpha


OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: _formula(op) for op in ("neg", "abs", "sqrt", "floor", "trunc", "sign", "exp", "log", "erf", "tanh")},
    **{op: _formula(op) for op in ("relu", "mul", "minimum", "maximum", "lt", "le", "eq", "ne", "where")},
    "gt": _formula("lt", swapped=True),
    "ge": _formula("le", swapped=True),
    "add": lambda x, other, alpha=1: x + _scaled(x, other, alpha),
    "sub": lambda x, other, alpha=1: x - _scaled(x, other, alpha),
    "rsub": lambda x, other, alpha=1: x.lift(other) - x * alpha,
    "div": _divide,
    "remainder": lambda x, other: x - (x / other).apply("floor") * other,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "pow": _pow,
    "log1p": _log1p,
    "expm1": _expm1,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "clamp": lambda x, min=None, max=None: _clamp(x, min, max),
    "clamp_min": _formula("maximum"),
    "clamp_max": _formula("minimum"),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "masked_fill": lambda x, mask, value: mask.apply("where", value, x),
    "logical_not": lambda x: x.apply("eq", 0),
    "logical_and": lambda x, other: x.apply("ne", 0) * other.apply("ne", 0),
    "logical_or": lambda x, other: x.apply("ne", 0).apply("maximum", other.apply("ne", 0)),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "elu": _elu,
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "leaky_relu": lambda x, slope=0.01: x.apply("le", 0).apply("where", x * slope, x),
    "all": lambda x, dim=None, keepdim=False: _sum(x.apply("eq", 0), dim, keepdim).apply("eq", 0),
    "any": lambda x, dim=None, keepdim=False: _sum(x.apply("ne", 0), dim, keepdim).apply("ne", 0),
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **kwargs: _var(*args, **kwargs).apply("sqrt"),
    "linalg_vector_norm": _norm,
    "max": _max_or_min(largest=True),
    "min": _max_or_min(largest=False),
    "amax": lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, largest=True)[0],
    "amin": lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, largest=False)[0],
    "argmax": lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, largest=True)[1],
    "argmin": lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, largest=False)[1],
    "sort": _sort,
    "logsumexp": _logsumexp,
    "_log_softmax": _log_softmax,
    "_softmax": lambda x, dim, half_to_float: _log_softmax(x, dim).apply("exp"),
    "native_layer_norm": _layer_norm,
    "mse_loss": lambda x, target, reduction=1: _reduced((x - target) * (x - target), reduction),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "mm": lambda x, weight: x.matmul(weight),
    "addmm": lambda bias, x, weight: x.matmul(weight, bias),
    "gather": lambda x, dim, indices: x.pick(dim % len(x.shape), indices),
    "index": _index,
    "cat": lambda values, dim=0: concatenate(values, dim),
    "stack": lambda values, dim=0: concatenate([value.with_axis(dim) for value in values], dim),
    "clone": lambda x, memory_format=None: x,
    "_to_copy": _convert,
}

# What `&`, `|` and `~` mean for booleans.
BOOLEAN_OPERATORS = {f"bitwise_{name}": OPERATORS[f"logical_{name}"] for name in ("and", "or", "not")}
