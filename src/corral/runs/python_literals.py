"""Reads the Python expressions in RL Zoo files as data. Nothing in them is imported or run."""

import ast
from typing import Any

from corral.core.errors import InputError

MAX_LENGTH = 4000
MAX_DEPTH = 16


def parse_expression(text: str) -> Any:
    """Literals, lists, `{...}` and `dict(...)`. A name such as `nn.ReLU` becomes its text."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"it is longer than the limit of {MAX_LENGTH:,} characters")
    text = text.replace("\xa0", " ").strip()
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two from deep nesting
        raise InputError("it is not a Python expression") from None
    return _value(tree.body, text, 0)


def _value(node: ast.expr, text: str, depth: int) -> Any:
    def inner(child: ast.expr) -> Any:
        return _value(child, text, depth + 1)

    if depth > MAX_DEPTH:
        raise InputError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [inner(item) for item in items]
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=name):
            return f"{inner(owner)}.{name}"
        case ast.Dict(keys=keys, values=values):
            return _mapping([key and inner(key) for key in keys], list(map(inner, values)))
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return _mapping([item.arg for item in keywords], [inner(item.value) for item in keywords])
    source = " ".join((ast.get_source_segment(text, node) or "").split())
    raise InputError(f"{source[:80]} would have to be run; write its value")


def _mapping(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in keys) or len(set(keys)) < len(keys):
        raise InputError("each key of a dict must be a name, and be given once")
    return dict(zip(keys, values, strict=True))
