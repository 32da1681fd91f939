"""Finds out whether two copies of a simulator can live in one process without disturbing each other.

One spare copy plays the same seeded steps alone, and again while a second is built, reset, stepped and closed.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.engine.faults import is_interruption
from corral.envs.engine.probe import Spare, measure_step
from corral.envs.engine.reach import reach_of, shared_numbers
from corral.envs.engine.timeouts import unless_blocked
from corral.envs.engine.values import as_array
from corral.envs.engine.wrapper_chains import wrapper_chain

_MIN_STEPS, _SHORT_TRIAL, _LONG_TRIAL = 4, 10, 1000  # steps
_BUDGET_SECONDS = 0.1  # of stepping, after which a trial's first play ends early
_SEED, _OTHER_SEED = 1_000_003, 2_000_003
_TRIALS = 4  # that must all agree, so that a rare random event does not pass for a disturbance
_ABOVE_NOISE = 10
_MAX_NUMBERS = 2**16  # of one step

NewSpare = Callable[[int], Spare]  # from 0 for the first copy, and 1 for the second
Trace = list[Array | None]  # the numbers that each step returned, or None where it raised


@dataclass(frozen=True)
class Sharing:
    """Why the copies of an env need a process each."""

    cause: str
    is_certain: bool = True  # otherwise the env cannot be replayed, and its steps change data that all copies see


ONE_WORLD = Sharing("its copies drive one world, such as module-level data or PyBullet's default client")
_SUSPECTED = Sharing("its steps change data that all its copies see", is_certain=False)


class _OnlyOneError(Exception):
    """The second copy could not start while the first was open."""


def find_sharing(build: Callable[[], Any]) -> Sharing | None:
    """Why copies of this env need a process each, if they do. Those that are open already may be disturbed."""

    def new_spare(_: int) -> Spare:
        return Spare(env := build(), reach_of(env))

    started = time.monotonic()
    first = new_spare(0)
    return compare_copies(first, new_spare, time.monotonic() - started)


def compare_copies(first: Spare, new_spare: NewSpare, build_seconds: float) -> Sharing | None:
    """Why copies of this env need a process each, if they do.

    Args:
        first: A copy to play. It is closed afterwards.
        new_spare: Builds further copies.
        build_seconds: How long the first took to build. A second that takes far longer counts as blocked by it.
    """

    def second_copy(spare: Spare) -> Spare:
        return _second_copy(spare, new_spare, build_seconds)

    try:
        with contextlib.closing(first):
            before = shared_numbers(first.env)
            alone = _play(first, _SHORT_TRIAL)
            writes_shared_data = shared_numbers(first.env) != before
            differs = _gaps(alone, _replay(first, alone, second_copy)).any()
            if not differs and writes_shared_data and _reset_restores_shared_data(first):
                alone = _play(first, _LONG_TRIAL)  # such data may show only at the end of an episode
                differs = _gaps(alone, _replay(first, alone, second_copy)).any()
            if not differs:
                if first.needs_more_ticks:
                    measure_step(first)
                return None
        suspects: Any = True
        for trial in range(_TRIALS):
            with contextlib.closing(new_spare(0)) as spare:
                # One more replay each time, so that an env which changes with its episode count is not blamed.
                alone, *replays = (_replay(spare, alone) for _ in range(trial + 2))
                noise = np.max([_gaps(alone, replay) for replay in replays], axis=0)
                suspects &= _gaps(alone, _replay(spare, alone, second_copy)) > _ABOVE_NOISE * noise
            if not suspects.any():
                return _SUSPECTED if writes_shared_data else None
    except _OnlyOneError as error:
        return Sharing(f"only one copy can exist in a process ({str(error).splitlines()[0]})")
    return ONE_WORLD


def _reset_restores_shared_data(spare: Spare) -> bool:
    """Whether data that all copies see belongs to an episode, unlike a count of all steps or a cache."""
    states = [shared_numbers(spare.env)]
    for seed in (_SEED, _OTHER_SEED, _SEED):
        spare.reset(seed)
        states.append(shared_numbers(spare.env))
    return any(
        start == again and (played != start or other_start != start)
        for played, start, other_start, again in itertools.zip_longest(*states)
    )


def _play(spare: Spare, most_steps: int) -> Trace:
    """Play seeded steps, and fewer of them where they are slow."""
    trace: Trace = []
    spare.reset(_SEED)
    seconds = 0.0
    while len(trace) < most_steps and (len(trace) < _MIN_STEPS or seconds < _BUDGET_SECONDS):
        trace.append(_step(spare, len(trace)))
        seconds += sum(spare.walls[-1:])
    return trace


def _replay(spare: Spare, trace: Trace, second_copy: Callable[[Spare], Spare] | None = None) -> Trace:
    """Play the steps of `trace` again. With `second_copy`, another copy is built, played and closed in between."""
    starts = spare.reset(_SEED)
    if second_copy is None:
        return [_step(spare, step) for step in range(len(trace))]
    replay: Trace = []
    with contextlib.closing(second_copy(spare)) as other:
        with unless_blocked(spare.longest_reset):
            other_starts = other.reset(_OTHER_SEED)
        if other_starts is None and starts is not None and other.failure != spare.failure:
            raise _OnlyOneError(other.failure)
        for step in range(len(trace) - 1):
            for turn in range(2):
                if other.needs_reset(other.step()):
                    other.reset(_OTHER_SEED + 2 * step + turn + 1)
            replay.append(_step(spare, step))
    return [*replay, _step(spare, len(replay))]


def _step(spare: Spare, step: int) -> Array | None:
    numbers = _numbers(result := spare.step())
    if spare.needs_reset(result):
        spare.reset(_SEED + step + 1)
    return numbers


def _second_copy(first: Spare, new_spare: NewSpare, build_seconds: float) -> Spare:
    try:
        with unless_blocked(build_seconds):
            second = new_spare(1)
    except BaseException as error:
        if is_interruption(error):
            raise
        raise _OnlyOneError(f"a second raised {type(error).__name__}: {error}") from None
    one, other = (getattr(core := wrapper_chain(spare.env)[-1], "foreign", core) for spare in (first, second))
    if one is not other:
        return second
    kind: Any = type(one)
    if kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__:
        raise InputError("The factory gives the same env each time it is called. It must build a new one.")
    raise _OnlyOneError("its class returns the same object each time")


def _numbers(value: Any) -> Array | None:
    """All the numbers in nested data, as one new vector."""
    if value is None:
        return None
    if isinstance(value, Mapping | tuple):
        parts = map(_numbers, value.values() if isinstance(value, Mapping) else value)
        return np.concatenate([np.zeros(0), *(part for part in parts if part is not None)])
    try:
        array = as_array(value).ravel()
        return array[:: 1 + array.size // _MAX_NUMBERS].astype(np.float64)
    except (TypeError, ValueError):
        return None


def _gaps(first: Trace, second: Trace) -> Array:
    """For each number, the largest difference at any step. The last entry says whether only one of them raised."""
    size = next((len(numbers) for numbers in first if numbers is not None), 0)
    gaps = np.zeros(_MAX_NUMBERS + 1)
    for one, other in zip(first, second, strict=True):
        if one is not None and other is not None and len(one) == len(other) == size:
            if (one == other).all():
                continue
            with np.errstate(invalid="ignore"):
                gap = np.nan_to_num(np.abs(one - other), posinf=1e30)
            np.maximum.at(gaps, np.arange(size) % _MAX_NUMBERS, gap)
        elif (one is None) != (other is None):
            gaps[-1] = 1
    return gaps
