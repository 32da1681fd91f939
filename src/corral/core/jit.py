"""How Corral compiles with Numba: one set of options, a cache outside the install, and a notice."""

import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
from numba.core import codegen, compiler, event

from corral.core.errors import InputError
from corral.core.kernel_cache import KernelCache
from corral.core.notices import notice

if numba.config.DISABLE_JIT:
    raise InputError("Corral's kernels need Numba's compiler. Unset NUMBA_DISABLE_JIT.")

Function = TypeVar("Function", bound=Callable[..., Any])

# Everything that lets LLVM vectorise, but not the flags that assume away NaN and infinity.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz", "afn"}
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": _FAST_MATH, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return _cached(function, _OPTIONS)


def lean_kernel(function: Function) -> Function:
    """A kernel that allocates nothing. Its arrays go uncounted, so it is cheaper to call and to compile."""
    return _cached(function, {**_OPTIONS, "_nrt": False})


def lean_kernel_with_address(function: Function) -> Function:
    """A lean kernel that other kernels can call as a C function, through `address_of`."""
    return _cached(function, {**_OPTIONS, "_nrt": False, "no_cfunc_wrapper": False})


def address_of(function: Any, arguments: tuple[Any, ...]) -> int:
    """The address of its code for arguments of these types."""
    signature = tuple(map(numba.typeof, arguments))
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def _cached(function: Function, options: dict[str, Any]) -> Function:
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = KernelCache(function, _cache_folder(Path(function.__code__.co_filename).parent))
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call. It is cached as a part of them, and may not allocate.

    Without an allocator there is no reference counting, which threads would contend for.
    """
    return _callee(function)


def inline(function: Function) -> Function:
    """A small subroutine that is always inlined, so that the loop around it can be vectorised."""
    return _callee(function, forceinline=True)


class _CalleeLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Stays LLVM IR. Numba would optimise it and make machine code, and then do both again in each caller above it."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)  # it has no address to hold one at

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CalleeCompiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _CalleeLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def _callee(function: Function, **options: Any) -> Function:
    options |= {"no_cpython_wrapper": True, "_nrt": False, "pipeline_class": _CalleeCompiler}
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    resolve = dispatcher.get_call_template
    # Numba would compile the function again for each constant that it is called with.
    dispatcher.get_call_template = lambda types, named: resolve(tuple(map(numba.types.unliteral, types)), named)
    return cast(Function, dispatcher)


def view(function: Function) -> Function:
    """A helper that returns a part of an array. Only one that Numba pastes into its caller may do so."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


@inline
def is_finite(value: float) -> bool:
    """Numba's `math.isfinite` tests `value - value`, which LLVM may fold to zero where the value is a sum."""
    return abs(value) < math.inf


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.extending.intrinsic`, with a type."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))


@functools.cache
def _cache_folder(package: Path) -> Path:
    """Numba notices a change to a kernel's own file alone; this name changes with any file it may call."""
    digest = hashlib.sha256(numba.__version__.encode())
    core = Path(__file__).parent
    folders = {package, core, *(folder for folder in package.parents if core.parent in folder.parents)}
    for source in sorted(source for folder in folders for source in folder.glob("*.py")):
        text = source.read_bytes()
        if b"jit" in text:
            digest.update(text)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = os.environ.get("CORRAL_CACHE") or Path(user_cache, "corral")
    return Path(root, f"{package.name}-{sys.implementation.cache_tag}-{digest.hexdigest()[:12]}")


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when one of our kernels is not in the cache."""

    given = False

    def on_start(self, compilation: Any) -> None:
        if not self.given and compilation.data["dispatcher"].py_func.__module__.startswith("corral."):
            self.given = True
            notice("Compiling kernels for this machine. Later runs load them from a cache.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
