"""Gives an env its own states of the global generators: NumPy's, Python's and PyTorch's.

They are swapped in for each call to the env. So its draws depend on its seed alone, in whatever process and beside
whatever other envs, and an env that seeds a global generator rewinds nobody else.
"""

import ctypes
import functools
import importlib.util
import itertools
import random
import struct
import sys
import threading
import zlib
from collections.abc import Callable
from operator import call
from typing import Any, NamedTuple

import numpy as np

from corral.core.cores import TORCH_GENERATOR_LOCK, TORCH_GENERATOR_USERS
from corral.core.spaces import Array
from corral.envs.engine.packing import pack, unpack
from corral.envs.engine.reach import Reach

_LOCK = threading.RLock()
_LOCK_SECONDS = 10  # an env that hangs in one thread must not stop those of the others for good
_unseeded = itertools.count()


class _Slot(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


class _Generator(NamedTuple):
    state: _Slot  # as plain data
    seed: Callable[[int], Any]
    quick: tuple[_Slot, ...] = ()  # the same state, in a form that is faster to swap


class PrivateGenerators:
    """Inside `with`, the global generators have this env's states. For an env that cannot draw, nothing happens."""

    def __init__(self, reach: Reach) -> None:
        self._generators = _generators_of(reach) if reach.may_draw else {}
        slots = [slot for one in self._generators.values() for slot in one.quick or [one.state]]
        self._getters, self._setters = [slot.get for slot in slots], [slot.set for slot in slots]
        self._own = [get() for get in self._getters]
        if self._generators and hasattr(np.random.bit_generator, "randbits"):
            # NumPy's source of fresh seeds, as for `np.random.seed(seed)` in a reset that has none.
            source, entropy = _attribute(np.random.bit_generator, "randbits"), random.Random()
            self._generators["entropy"] = _describe(entropy)
            self._getters.append(source.get)
            self._setters.append(source.set)
            self._own.append(entropy.getrandbits)
        self._outside: list[Any] | None = None
        self._uses_torch = "torch" in self._generators
        # Threads take turns. An env that is not known to draw never waits, and nor does one that has once waited in
        # vain, because the env in the other thread may be waiting for this one.
        self._patience = _LOCK_SECONDS if reach.draws else 0

    def __bool__(self) -> bool:
        return bool(self._generators)

    def _take_torchs_generator(self) -> bool:
        """An update that overlaps stepping may hold it for long, and is always worth the wait."""
        while not TORCH_GENERATOR_LOCK.acquire(True, self._patience or (0.01 if TORCH_GENERATOR_USERS else 0)):
            if not TORCH_GENERATOR_USERS:
                return TORCH_GENERATOR_LOCK.acquire(False)
        return True

    def __enter__(self) -> None:
        if not self._generators:
            return
        if self._uses_torch and not self._take_torchs_generator():
            self._patience = 0
        elif _LOCK.acquire(True, self._patience):
            self._outside = [*map(call, self._getters)]
            list(map(call, self._setters, self._own))
        else:
            self._patience = 0
            if self._uses_torch:
                TORCH_GENERATOR_LOCK.release()

    def __exit__(self, *_: object) -> None:
        if self._outside is not None:
            self._own = [*map(call, self._getters)]
            list(map(call, self._setters, self._outside))
            self._outside = None
            _LOCK.release()
            if self._uses_torch:
                TORCH_GENERATOR_LOCK.release()

    def seed(self, seed: int | None, purpose: int = 0) -> None:
        """Seed this env's states.

        Args:
            seed: With None they follow from NumPy's global state, which the program may have seeded.
            purpose: Gives other streams for the same seed, such as one for the constructor.
        """
        if not self._generators:
            return
        entropy = [seed] if seed is not None else [zlib.crc32(repr(np.random.get_state()).encode()), next(_unseeded)]
        with self:
            for name, generator in self._generators.items() if self._outside is not None else ():
                sequence = np.random.SeedSequence(entropy, spawn_key=(purpose, zlib.crc32(name.encode())))
                generator.seed(int(sequence.generate_state(1)[0]))

    def get_state(self, prefix: str) -> dict[str, Array]:
        with self:
            states = {name: pack(generator.state.get()) for name, generator in self._generators.items()}
        return {f"{prefix}/generators/{name}": state for name, state in states.items() if state is not None}

    def set_state(self, prefix: str, state: dict[str, Array]) -> None:
        with self:
            for name, generator in self._generators.items() if self._outside is not None else ():
                if (packed := state.get(f"{prefix}/generators/{name}")) is not None:
                    generator.state.set(unpack(packed))


def _generators_of(reach: Reach) -> dict[str, _Generator]:
    numpy_global = np.random.mtrand._rand
    found = {"numpy": _describe(numpy_global)._replace(quick=_numpy_memory(numpy_global._bit_generator))}
    if reach.uses_random or reach.is_opaque:
        found["python"] = _describe(vars(random)["_inst"])._replace(quick=_python_memory())
    if reach.uses_torch and ("torch" in sys.modules or importlib.util.find_spec("torch")):
        torch = importlib.import_module("torch")  # now, in case the env's constructor is the first to import it
        default = torch.default_generator
        as_data = _Slot(lambda: default.get_state().numpy(), lambda state: default.set_state(torch.tensor(state)))
        found["torch"] = _Generator(as_data, default.manual_seed, (_Slot(default.get_state, default.set_state),))
    distinct = {id(generator): generator for generator in reach.generators}.values()
    return found | {f"own{number}": _describe(generator) for number, generator in enumerate(distinct)}


def _describe(generator: Any) -> _Generator:
    if isinstance(generator, random.Random):
        return _Generator(_Slot(generator.getstate, generator.setstate), generator.seed)
    if isinstance(generator, np.random.RandomState):
        return _Generator(
            _Slot(functools.partial(generator.get_state, legacy=False), generator.set_state), generator.seed
        )
    bits = generator.bit_generator
    state = _attribute(bits, "state")
    return _Generator(state, lambda seed: state.set(type(bits)(seed).state))


def _attribute(owner: Any, name: str) -> _Slot:
    return _Slot(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


# The public functions convert a Mersenne Twister's 624 words one by one, which takes many times as long as a small
# env's step. So the words are copied as memory. Where they lie is found by searching a spare generator for a state
# that is known; if the search fails, the public functions are used.


@functools.lru_cache(1)
def _numpy_memory(bits: Any) -> tuple[_Slot, ...]:
    spare, pending_normal = np.random.RandomState(0), 0.123456789
    spare.set_state(spare.get_state(legacy=False) | {"has_gauss": 1, "gauss": pending_normal})
    cache = _memory_like(np.random.mtrand._rand, spare, struct.pack("id", 1, pending_normal))
    if cache is None or type(bits) is not np.random.MT19937:
        return ()
    return _memory(bits.ctypes.state_address, struct.calcsize("624Ii")), cache


@functools.cache
def _python_memory() -> tuple[_Slot, ...]:
    spare, generator = random.Random(0), vars(random)["_inst"]
    *words, position = spare.getstate()[1]
    memory = _memory_like(generator, spare, struct.pack("i624I", position, *words))
    return () if memory is None else (memory, _attribute(generator, "gauss_next"))


def _memory_like(target: Any, spare: Any, content: bytes) -> _Slot | None:
    """The part of `target` in which `spare`, an object of the same type, holds `content`."""
    if sys.implementation.name != "cpython" or type(target) is not type(spare):
        return None
    offset = ctypes.string_at(id(spare), type(spare).__basicsize__).find(content)
    return None if offset < 0 else _memory(id(target) + offset, len(content))


def _memory(address: int, size: int) -> _Slot:
    view = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
    return _Slot(view.tobytes, functools.partial(view.__setitem__, slice(None)))
