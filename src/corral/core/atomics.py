"""Atomic operations on int64 arrays, so that kernels on two threads can hand work over in nanoseconds."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from corral.core.jit import inline, intrinsic

if sys.platform == "win32":
    _system, _NAP = ctypes.windll.kernel32, 1  # ms
    _functions = _system.SwitchToThread, _system.Sleep, ctypes.cdll.ucrtbase._timespec64_get
else:
    _system, _NAP = ctypes.CDLL(None), 50  # µs
    _functions = _system.sched_yield, _system.usleep, _system.timespec_get
# Kernels call them by name, because one that holds an address cannot be cached.
for _name, _function in zip(("corral_yield", "corral_sleep", "corral_time"), _functions, strict=True):
    binding.add_symbol(_name, ctypes.cast(_function, ctypes.c_void_p).value)

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SPINS = 400  # about 10 µs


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
def add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to `array[index]`, after everything that this thread wrote before. Returns what was there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _slot(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.int64(array, types.intp, types.int64), emit


def _call(builder: Any, name: str, *arguments: Any, result: Any = _INT) -> None:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@intrinsic
def yield_core(_: Any) -> Any:
    """Let another thread have this core, if one wants it."""
    return types.void(), lambda context, builder, signature, arguments: _call(builder, "corral_yield")


@intrinsic
def nap(_: Any) -> Any:
    """Sleep for about the shortest time that the system can."""
    return types.void(), lambda context, builder, signature, arguments: _call(builder, "corral_sleep", _INT(_NAP))


@intrinsic
def _pause(_: Any) -> Any:
    """Leave the core's units to its other hardware thread for a moment."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if builder.module.triple.startswith("x86"):
            _call(builder, "llvm.x86.sse2.pause", result=ir.VoidType())
        elif builder.module.triple.startswith(("aarch64", "arm64")):  # its own hint, `yield`, takes no time at all
            _call(builder, "llvm.aarch64.isb", _INT(15), result=ir.VoidType())

    return types.void(), emit


@intrinsic
def _microseconds(_: Any) -> Any:
    """The time of day, which may jump."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        time = cgutils.alloca_once(builder, _LONG, 2)
        _call(builder, "corral_time", time, _INT(1))
        nanoseconds = builder.and_(builder.load(builder.gep(time, [_LONG(1)])), _LONG(2**32 - 1))
        return builder.add(builder.mul(builder.load(time), _LONG(10**6)), builder.udiv(nanoseconds, _LONG(1000)))

    return types.int64(), emit


@inline
def wait_briefly(array: Any, index: int, at_least: int, microseconds: int) -> int:
    """`array[index]`, once it reaches a value or that time has passed. It soon offers its core between looks."""
    spins = started = 0
    value: int = load(array, index)
    while value < at_least:
        spins += 1
        if spins < _SPINS:
            _pause()
        elif spins == _SPINS:
            started = _microseconds()
        elif abs(_microseconds() - started) < microseconds:
            yield_core()
        else:
            break
        value = load(array, index)
    return value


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
