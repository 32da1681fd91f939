"""Atomic operations on int64 arrays, so that kernels on two threads can hand work over in nanoseconds."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from corral.core.jit import inline, intrinsic

if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
# Kernels call it by name, because one that holds an address cannot be cached.
binding.add_symbol("corral_yield", ctypes.cast(_yield_function, ctypes.c_void_p).value)


def _slot(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`, along with everything that its writer wrote before it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_slot(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """`array[index] = value`, after everything that this thread wrote before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[2], _slot(context, builder, signature, arguments), "release", 8)

    return types.void(array, types.intp, types.int64), emit


@intrinsic
def swap_if(_: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set `array[index]` to `value` if it holds `expected`, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = _slot(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(slot, arguments[2], arguments[3], "seq_cst"), 1)

    return types.boolean(array, types.intp, types.int64, types.int64), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """Let another thread have this core, if one wants it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "corral_yield"), [])

    return types.void(), emit


@inline
def wait_for(array: Any, index: int, at_least: int, spins: int) -> int:
    """Wait until `array[index]` reaches a value, and return it. After `spins` looks, yield between looks."""
    value: int = load(array, index)
    while value < at_least:
        spins -= 1
        if spins < 0:
            yield_core()
        value = load(array, index)
    return value
