"""Runs several kernels in one call from Python, on arguments that are fixed ahead.

An off-policy step is a dozen small jobs. Calling a kernel or NumPy for each costs more than the jobs do, above all
after an update has pushed Python out of the caches. A sequence holds each kernel's address and its arguments as
machine words, so it runs the very code that a plain call would, and nothing is compiled again.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types

from corral.core.jit import intrinsic, lean_kernel
from corral.core.spaces import Array
from corral.kernels.matrices import strided

# A call's words in a table. Its arguments follow.
_SIZE, _FUNCTION, _IS_CHECKED, _USUAL, _RESULT, _EXCEPTION, _ARGUMENTS = range(7)
# Every call passes one of these numbers of words. In C's calling conventions a function ignores those beyond its own.
_FEW_WORDS, _MANY_WORDS = 48, 224
# Apple's convention for Arm puts neighbouring booleans or short integers into one word of the stack.
_PACKS_NARROW_ARGUMENTS = binding.get_process_triple().startswith(("arm64-apple", "aarch64-apple"))


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a lean kernel, which returns an integer, a boolean or nothing."""

    kernel: Any
    arguments: tuple[Any, ...]  # arrays, integers, booleans and plain tuples of them
    on_unusual: Callable[[int], object] | None = None  # gets a result other than the usual one, before the next call
    usual: int = 0

    def __call__(self) -> None:
        result = self.kernel(*self.arguments)
        if self.on_unusual and result != self.usual:
            self.on_unusual(result)


Job = Callable[[], object]  # a `Call`, or any Python function for what no kernel does


class CallSequence:
    """Call it to do the jobs in order. It is built at the first call, and their arrays must stay where they are."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.jobs = list(jobs)
        self._parts: list[Job] | None = None

    def __call__(self) -> None:
        for part in self._join() if self._parts is None else self._parts:
            part()

    def _join(self) -> list[Job]:
        """Make one table of each run of kernels."""
        parts: list[Job] = []
        run: list[tuple[Call, list[int]]] = []
        for job in [*self.jobs, None]:
            if isinstance(job, Call) and (words := _words_of(job)):
                run.append((job, words))
                continue
            parts += [_Table(run).run] if run else []
            parts += [job] if job else []
            run = []
        self._parts = parts
        return parts


class _Table:
    def __init__(self, calls: list[tuple[Call, list[int]]]) -> None:
        self._calls: dict[int, Call] = {}  # by where they start
        table: list[int] = []
        for call, words in calls:
            self._calls[len(table)] = call
            table += words
        self._words = np.array([*table, *[0] * _MANY_WORDS], np.int64)
        self._run = _run_calls.compile((numba.typeof(self._words), types.int64))  # type: ignore[attr-defined]

    def run(self) -> None:
        start = self._run(self._words, 0)
        while start >= 0:
            self._calls[start].on_unusual(int(self._words[start + _RESULT]))  # type: ignore[misc]
            start = self._run(self._words, start + int(self._words[start + _SIZE]))


def _words_of(call: Call) -> list[int] | None:
    """None unless the kernel takes exactly the words that Numba is expected to take. Then Python makes the call."""
    arguments = list(_flatten(call.arguments))
    function, word_count = _compiled(call.kernel, tuple(map(numba.typeof, call.arguments)))
    if word_count != len(arguments) or word_count > _MANY_WORDS:
        return None
    return [_ARGUMENTS + word_count, function, call.on_unusual is not None, call.usual, 0, 0, *arguments]


@functools.cache
def _compiled(kernel: Any, signature: tuple[Any, ...]) -> tuple[int, int | None]:
    """The address of its code, and how many words that takes after its two outputs; None if they are not words."""
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    expected = compiled.target_context.call_conv.get_function_type(compiled.signature.return_type, signature).args
    takes_words = all(isinstance(one, ir.PointerType | ir.IntType) for one in expected)
    if _PACKS_NARROW_ARGUMENTS:
        is_narrow = [isinstance(one, ir.IntType) and one.width < 64 for one in expected]
        takes_words &= not any(map(all, itertools.pairwise(is_narrow)))
    function = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return function, len(expected) - 2 if takes_words else None


def _flatten(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flatten(item)
    elif isinstance(value, np.ndarray):  # as Numba's `arystruct_t`, with no owner
        yield from (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
    else:
        yield int(value)


def _caller(count: int) -> Callable[..., Any]:
    """Calls the function whose row of a table is at that address, as Numba does: result, exception, arguments."""

    def definition(_: Any, row: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            long = ir.IntType(64)
            words = builder.inttoptr(values[0], long.as_pointer())
            function, *arguments = (
                builder.load(builder.gep(words, [long(place)]))
                for place in (_FUNCTION, *range(_ARGUMENTS, _ARGUMENTS + count))
            )
            outputs = [builder.add(values[0], long(8 * place)) for place in (_RESULT, _EXCEPTION)]
            function_type = ir.FunctionType(ir.IntType(32), [long] * (2 + count))
            builder.call(builder.inttoptr(function, function_type.as_pointer()), [*outputs, *arguments])

        return types.void(types.int64), emit

    return intrinsic(definition)


_call_with_few, _call_with_many = _caller(_FEW_WORDS), _caller(_MANY_WORDS)


@lean_kernel
def _run_calls(words: Array, start: int) -> int:
    """Make the calls from this one on. Returns the start of the first whose result is unusual, or -1."""
    while words[start + _SIZE]:
        words[start + _RESULT] = 0  # a boolean fills only its first byte
        if words[start + _SIZE] <= _ARGUMENTS + _FEW_WORDS:
            _call_with_few(strided(words)[0] + 8 * start)
        else:
            _call_with_many(strided(words)[0] + 8 * start)
        if words[start + _IS_CHECKED] and words[start + _RESULT] != words[start + _USUAL]:
            return start
        start += words[start + _SIZE]
    return -1
