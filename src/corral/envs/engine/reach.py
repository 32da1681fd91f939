"""Reads a simulator's code, without running it, for what it can reach outside its own object.

The answers err towards "may". They decide only which checks and safeguards an env pays for.
"""

import collections
import contextlib
import dis
import enum
import functools
import itertools
import random
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

# Packages that keep each simulator's state in its own object, and do not draw from the global generators.
_KNOWN = (sys.stdlib_module_names - {"ctypes", "_ctypes"}) | {
    *("corral", "gymnasium", "gym", "gym3", "stable_baselines3", "dm_env", "numpy", "cv2", "PIL", "pygame"),
    *("ale_py", "envpool", "procgen", "mujoco", "dm_control", "Box2D", "matplotlib", "seaborn", "typing_extensions"),
}
# Those of them that reach no device, server or other process, and hold nothing native.
_SELF_CONTAINED = {
    *("corral", "gymnasium", "gym", "numpy", "builtins", "abc", "typing", "types", "dataclasses", "enum", "copy"),
    *("math", "cmath", "random", "statistics", "collections", "itertools", "functools", "operator", "_operator"),
    *("heapq", "_heapq", "bisect", "_bisect", "_functools", "warnings", "_warnings", "pygame", "matplotlib", "PIL"),
}
_TORCH_USERS = {"torch", "isaaclab", "isaaclab_tasks", "mjlab", "rsl_rl", "vmas"}
_BUILTINS_THAT_LOOK_OUTSIDE = {"open", "input", "eval", "exec", "globals", "__import__", "id", "hash"}
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_CONSTANTS = (int, float, complex, str, bytes, np.generic, enum.Enum, type(None), gymnasium.Space)
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_LOCK_TYPES = ("lock", "Lock", "Semaphore", "BoundedSemaphore")  # one copy may hold one against the others
_MAX_FUNCTIONS, _MAX_OBJECTS, _MAX_ITEMS = 200, 5000, 32


@dataclass(frozen=True)
class Reach:
    """What an env's code can reach outside its own object."""

    is_known: bool = True  # all its code is from packages that need no check
    is_opaque: bool = False  # some is native, or there is too much to read
    shares: bool = False  # it uses data that every copy in the process sees and could change
    draws: bool = False  # from generators that every copy in the process uses
    uses_torch: bool = False
    generators: tuple[Any, ...] = ()  # of its own module or class
    uses_random: bool = False  # Python's module of that name
    looks_outside: bool = False  # it may use files, sockets, the clock or native code, or tell objects by identity

    @property
    def is_self_contained(self) -> bool:
        """Whether the env only computes on its own data, so that copies of it can be made and moved freely."""
        return not (self.may_share or self.looks_outside)

    @property
    def may_share(self) -> bool:
        return self.shares or self.is_opaque

    @property
    def may_draw(self) -> bool:
        return self.draws or self.is_opaque


def reach_of(env: Any, *shared: Any) -> Reach:
    """Read the code of an env. `shared` are the things that every copy gets, such as its factory and arguments."""
    walk = _Walk(env, shared)
    shares = walk.shares or bool(walk.stored_names & walk.class_data)
    draws = walk.draws, walk.uses_torch, tuple(walk.generators), walk.uses_random
    return Reach(walk.is_known, walk.is_opaque, shares, *draws, walk.looks_outside)


def shared_numbers(env: Any) -> list[str]:
    """The present values of the numbers that all copies of an env see, for telling whether they change."""
    return _Walk(env, ()).numbers


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return str(name or type(thing).__module__).partition(".")[0]


class _Walk:
    """A breadth-first search from an env through its attributes, classes, functions and their globals."""

    def __init__(self, env: Any, shared: Iterable[Any]) -> None:
        self.is_known = True
        self.is_opaque = self.shares = self.draws = self.uses_torch = self.uses_random = self.looks_outside = False
        self.generators: list[Any] = []
        self.numbers: list[str] = []
        self.stored_names: set[str] = set()
        self.class_data: set[str] = set()
        self._functions = 0
        self._queue = collections.deque([(env, False), *((thing, True) for thing in shared)])
        seen: dict[tuple[int, bool], Any] = {}  # holds the objects too, so that no id is used again
        while self._queue and len(seen) < _MAX_OBJECTS:
            value, is_shared = self._queue.popleft()
            if issubclass(type(value), _CONSTANTS):
                if is_shared and isinstance(value, int | float | np.number):
                    self.numbers.append(repr(value))
            elif (id(value), is_shared) not in seen:
                seen[id(value), is_shared] = value
                try:
                    self._visit(value, is_shared)
                except Exception:  # a proxy may raise anything when it is looked at
                    self.is_opaque = True
        self.is_opaque |= bool(self._queue)
        self.is_known &= not self.is_opaque

    def _add(self, values: Iterable[Any], is_shared: bool = True) -> None:
        self._queue.extend((value, is_shared) for value in values)

    def _visit(self, value: Any, is_shared: bool) -> None:
        self._note_package(_package(value))
        if isinstance(value, GENERATOR_TYPES):
            is_pythons = value is vars(random)["_inst"]
            is_global = is_pythons or value is np.random.mtrand._rand
            self.uses_random |= is_pythons
            self.draws |= is_global or is_shared
            if is_shared and not is_global and not isinstance(value, random.SystemRandom):
                self.generators.append(value)
        elif isinstance(value, np.ndarray):
            self.shares |= is_shared
            if is_shared:
                self.numbers.append(repr(value.flat[:_MAX_OBJECTS].tobytes()))
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            self.shares |= is_shared and isinstance(value, _CONTAINERS)
            self._add(itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS), is_shared)
        elif isinstance(value, functools.partial):
            self._add([value.func, *value.args, *value.keywords.values()], is_shared or self._functions == 0)
        elif isinstance(value, staticmethod | classmethod):
            self._add([value.__func__])
        elif isinstance(value, property):
            self._add([value.fget, value.fset])
        elif isinstance(value, types.MethodType):
            self._add([value.__func__, value.__self__], is_shared)
        elif isinstance(value, EnvSpec):
            if is_shared:
                self._visit_spec(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value.__name__)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        else:
            self._visit_object(value, is_shared)

    def _note_package(self, package: str) -> None:
        """Any other package is read, or else makes the env opaque."""
        self.looks_outside |= package == "torch" or (_is_known(package) and package not in _SELF_CONTAINED)

    def _visit_spec(self, spec: EnvSpec) -> None:
        for entry_point in filter(None, (spec.entry_point, spec.vector_entry_point)):
            if not isinstance(entry_point, str):
                self._add([entry_point])
            elif entry_point.partition(".")[0] not in _KNOWN - {"__main__"}:
                self._add([load_env_creator(entry_point)])

    def _visit_module(self, name: str) -> None:
        """Note a module that the code holds or imports, and so may use in any way."""
        package = name.partition(".")[0]
        self._note_package(package)
        self.uses_torch |= package in _TORCH_USERS
        self.uses_random |= name == "random"
        self.shares |= package == "fcntl"
        self.draws |= name in ("random", "numpy.random") or package in _TORCH_USERS
        self.is_opaque |= package != "torch" and not _is_known(package)

    def _visit_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            self._note_package(_package(base))
            if _package(base) == "torch":
                self._visit_module("torch")
            elif not _is_known(_package(base)):
                self.is_known = False
                is_enum = issubclass(base, enum.Enum)  # whose data never changes
                for name, value in list(vars(base).items()):
                    is_code = callable(value) or hasattr(value, "__get__")
                    if is_code and not isinstance(value, types.GetSetDescriptorType | types.MemberDescriptorType):
                        self._visit_method(value)
                    elif not (is_code or is_enum or name.startswith(("__", "_abc_")) or name == "metadata"):
                        self.class_data.add(name)
                        self._add([value])

    def _visit_method(self, method: Any) -> None:
        if isinstance(method, types.MethodDescriptorType):
            self.is_opaque |= method.__objclass__ not in (int, str, object)  # an enum borrows methods from these
        else:
            self._add([method])

    def _visit_object(self, value: Any, is_shared: bool) -> None:
        package = _package(value)
        if callable(value) and (owner := getattr(value, "__self__", None)) is not None:
            self._add([] if isinstance(owner, types.ModuleType) else [owner], is_shared)
        if getattr(value, "__module__", None) in ("numpy.random", "numpy.random.mtrand"):
            self.draws |= getattr(value, "__name__", None) != "default_rng"
        if (inner := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            self.shares |= hasattr(value, "cache_info") and not _is_known(package)  # it may cache a world
            self._add([inner])
        self.shares |= package == "fcntl" or (is_shared and type(value).__name__ in _LOCK_TYPES)
        is_namespace = isinstance(value, types.SimpleNamespace)
        if package == "torch":
            self._visit_module(package)
        elif is_namespace or not _is_known(package) or hasattr(type(value), "step"):
            is_native = not hasattr(value, "__dict__") or not hasattr(type(value), "__module__") or _is_native(value)
            self.is_opaque |= is_native
            self.shares |= is_shared
            self._add([type(value)])
            self._add(list(getattr(value, "__dict__", {}).values()), is_shared)

    def _visit_function(self, function: types.FunctionType) -> None:
        package = _package(function)
        if _is_known(package) or package == "torch":
            self._visit_module("torch" if package == "torch" else "gymnasium")
            self.is_opaque |= package in ("gymnasium", "gym") and function.__name__ in ("make", "make_vec")
            self._add([getattr(function, "__wrapped__", None)])
            return
        self.is_known = False
        self._functions += 1
        if self._functions > _MAX_FUNCTIONS:
            self.is_opaque = True
            return
        code, names = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                names[name] = cell.cell_contents
        uses = _uses(code)
        self.shares |= uses.rebinds
        self.looks_outside |= uses.looks_outside
        self.stored_names |= uses.stored_names
        self._add([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        self._add(gymnasium.registry[text] for text in uses.texts if text in gymnasium.registry)
        for module in uses.imports:
            self._visit_module("numpy.random" if module == "numpy" and "random" in code.co_names else module)
        for (is_global, name, *attributes), is_stored_to in uses.paths:
            value = (function.__globals__ if is_global else names).get(name)
            while attributes and isinstance(value, types.ModuleType):
                value = getattr(value, attributes.pop(0), None)
            self.shares |= is_stored_to and isinstance(value, type | types.FunctionType)
            self._add([value])


def _is_known(package: str) -> bool:
    return package in _KNOWN and package != "__main__"


def _is_native(value: Any) -> bool:
    """A compiled function or a loaded library, whose type comes from another package than its code."""
    return _package(type(value)) in ("builtins", "ctypes", "_ctypes") or "cython" in type(value).__name__


@dataclass
class _Uses:
    """What one function's bytecode names, with that of the functions inside it."""

    paths: list[tuple[list[Any], bool]]  # [is it global, its name, attributes...], and whether it is assigned to
    imports: list[str]
    texts: list[str]
    stored_names: set[str]
    rebinds: bool  # a global variable, or one of an enclosing function
    looks_outside: bool = False


@functools.lru_cache(4096)
def _uses(outermost: types.CodeType) -> _Uses:
    uses, codes = _Uses([], [], [], set(), False), [outermost]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        uses.texts += [constant for constant in code.co_consts if isinstance(constant, str)]
        path: list[Any] = []
        previous = ""
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation == "EXTENDED_ARG":
                continue
            uses.looks_outside |= operation == "IS_OP" and previous != "LOAD_CONST"
            uses.looks_outside |= operation == "LOAD_GLOBAL" and name in _BUILTINS_THAT_LOOK_OUTSIDE
            previous = operation
            if path and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(name)
                continue
            if path:
                uses.paths.append((path, operation == "STORE_ATTR"))
            path = [operation == "LOAD_GLOBAL", name] if operation in ("LOAD_GLOBAL", "LOAD_DEREF") else []
            uses.rebinds |= operation == "STORE_GLOBAL" or (
                operation == "STORE_DEREF" and name in outermost.co_freevars
            )
            if operation == "STORE_ATTR":
                uses.stored_names.add(name)
            elif operation == "IMPORT_NAME":
                uses.imports.append(name)
    return uses
