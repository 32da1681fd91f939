"""The trials of whether a run repeats: from a seed, and from a saved state."""

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.envs.checker.findings import CheckFinding, UncheckableError
from corral.envs.checker.subject import Subject
from corral.envs.checker.trials import bounded_steps
from corral.envs.engine.generators import PrivateGenerators
from corral.envs.engine.simulator_state import restore_simulator, save_simulator
from corral.envs.engine.wrapper_chains import wrapper_chain

_REPLAYED_STEPS, _STEPS_BEFORE_SAVING = 200, 7

Trajectory = list[list[Array]]
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_GENERATOR_NAMES = {"numpy": "np.random", "python": "Python's random", "torch": "PyTorch's global generator"}


def _seeded_globals(subject: Subject, seed: int) -> PrivateGenerators:
    """Inside `with`, the generators that all copies share have seeded states of their own, as in training."""
    generators = PrivateGenerators(subject.reach)
    generators.seed(seed)
    return generators


def _global_states(subject: Subject, call: Callable[[], Any], seed: int) -> dict[str, bytes]:
    """The state in which a call leaves each of those generators."""
    generators = _seeded_globals(subject, seed)
    with generators:
        call()
    states = {key.rpartition("/")[2]: state.tobytes() for key, state in generators.get_state("").items()}
    states.pop("entropy", None)  # it seeds new generators, and many envs make one that they never draw from
    return states


def _in_words(names: list[str]) -> str:
    return " and ".join(dict.fromkeys(_GENERATOR_NAMES.get(name, "a module's generator") for name in names))


def _alike(first: dict[str, bytes], second: dict[str, bytes]) -> list[str]:
    return [name for name in first if first[name] == second.get(name)]


def _play(subject: Subject, most: int, seconds: float) -> Trajectory:
    steps = (subject.advance() for _ in bounded_steps(most, seconds))
    return [[*step.observations, step.rewards, step.terminated, step.truncated] for step in steps]


def _first_difference(first: Trajectory, second: Trajectory) -> int | None:
    for number, (before, now) in enumerate(zip(first, second, strict=False)):
        for one, other in zip(before, now, strict=True):
            if not np.allclose(one, other, 1e-5 if one.dtype.itemsize < 8 else 1e-9, 1e-6, equal_nan=True):
                return number
    return None


def _first_diverging_step(subject: Subject, seconds: float, second_global_seed: int = 1) -> int | None:
    with _seeded_globals(subject, 1):
        first = [subject.reset(1), *_play(subject, _REPLAYED_STEPS, seconds / 2)]
    with _seeded_globals(subject, second_global_seed):
        return _first_difference(first, [subject.reset(1), *_play(subject, len(first) - 1, seconds)])


def try_seeds(subject: Subject, seconds: float) -> None:
    if not getattr(subject.env, "metadata", {}).get("seedable", True):
        cure = "Seed it in its constructor, through env_kwargs."
        subject.note(CheckFinding("seed", "Its API takes no seeds, so runs will not repeat.", False, cure))
        return
    subject.note(*_judge_generators(subject, seconds / 4))
    if (number := _first_diverging_step(subject, seconds / 2)) is None:
        if subject.reach.may_draw and _first_diverging_step(subject, seconds / 4, 2) is not None:
            subject.note(CheckFinding("global-random", "It draws from a generator that it makes with no seed.", False))
        subject.note(*_judge_rows(subject))
        return
    # Blame the innermost layer whose runs differ.
    *wrappers, core = wrapper_chain(subject.env)
    for layer in (core, *reversed(wrappers)) if wrappers else ():
        if _first_diverging_step(Subject(layer, subject.declared_rule, subject.reach, {}), seconds / 4) is not None:
            if layer is core:
                break
            problem = f"Its wrapper {type(layer).__name__} gives other values each time that one run is repeated."
            subject.note(CheckFinding("running-statistics", problem))
            return
    when = f"at step {number}" if number else "from the first observation"
    subject.note(CheckFinding("seed", f"Two runs with the same seed and the same actions differ {when}."))


def _judge_generators(subject: Subject, seconds: float) -> Iterator[CheckFinding]:
    untouched = _global_states(subject, lambda: None, 1)
    played = _global_states(subject, lambda: (subject.reset(3), _play(subject, _REPLAYED_STEPS, seconds)), 1)
    if used := [name for name in untouched if name not in _alike(untouched, played)]:
        seeded = _alike(*(_global_states(subject, lambda: subject.reset(3), seed) for seed in (1, 2)))
        verb, names = ("Its reset seeds", seeded) if seeded else ("It draws from", used)
        problem = f"{verb} {_in_words(names)}, which all its copies would share."
        yield CheckFinding("global-random", problem, is_fault=False)

    restarted = _alike(*(_global_states(subject, subject.reset, seed) for seed in (1, 2))) if used else []
    core, states = wrapper_chain(subject.env)[-1], list[str]()
    while isinstance(getattr(core, "_np_random", None), np.random.Generator) and len(states) < 2:
        core._np_random.random()
        _global_states(subject, subject.reset, len(states))
        states.append(repr(core._np_random.bit_generator.state))
    if name := "self.np_random" if len(set(states)) < len(states) else _in_words(restarted):
        problem = f"Every reset gives {name} the same seed, so all episodes draw the same numbers."
        yield CheckFinding("seed", problem, own_cure="Seed only when reset is given a seed, and with that one.")
    else:
        yield from _judge_own_generators(subject, seconds)


def _judge_own_generators(subject: Subject, seconds: float) -> Iterator[CheckFinding]:
    """Finds a generator in one of the env's attributes that every reset seeds alike. A fixed layout may be meant."""
    core, outcomes = wrapper_chain(subject.env)[-1], []
    for seed in (1, 2):
        with _seeded_globals(subject, seed):
            subject.reset(seed)
            subject.reset()
        attributes = getattr(core, "__dict__", {})
        own = {name: value for name, value in attributes.items() if type(value) in _GENERATOR_TYPES}
        outcomes.append({name: pickle.dumps(value) for name, value in own.items() if name != "_np_random"})
        _play(subject, _STEPS_BEFORE_SAVING, seconds)
    for name in _alike(*outcomes):
        if pickle.dumps(getattr(core, name)) != outcomes[1][name]:  # its steps draw from it
            problem = f"Every reset gives self.{name} the same seed, so all episodes draw the same numbers from it."
            yield CheckFinding("seed", problem, False, "Seed only when reset is given a seed, and with that one.")


def _judge_rows(subject: Subject) -> Iterator[CheckFinding]:
    """A batch whose starts vary with the seed, but not from env to env."""
    if subject.count < 4:
        return
    starts = []
    for seed in range(0, 4 * subject.count, subject.count):
        with _seeded_globals(subject, seed):
            observations = subject.reset(seed)
        if not all((leaf == leaf[0]).all() for leaf in observations):
            return
        starts.append(b"".join(leaf.tobytes() for leaf in observations))
    if len(set(starts)) == len(starts):
        problem = "The seed changes how episodes start, but all envs of the batch start alike."
        yield CheckFinding("seed", problem, own_cure="Draw each env's start by itself.")


def try_saved_state(subject: Subject, reopen: Callable[[], Subject], seconds: float) -> None:
    """As a resume does: save in mid-episode, and restore into the env that `reopen` gives."""
    *wrappers, core = wrapper_chain(subject.env)
    with _seeded_globals(subject, 1):
        subject.reset(4)
        _play(subject, _STEPS_BEFORE_SAVING, seconds)
    subject.call = "get_state()"
    if (state := save_simulator(subject.env, "env")) is None:
        is_wrappers = bool(wrappers) and save_simulator(core, "env") is not None
        what = "A wrapper's state is unknown" if is_wrappers else "get_state does not return a dict of plain data"
        cure = "Set stateless = True on a wrapper that keeps nothing between steps." if is_wrappers else None
        subject.note(CheckFinding("state", f"{what}, so a resumed run starts fresh episodes.", False, cure))
        return
    position = subject.get_position()
    with _seeded_globals(subject, 2):
        expected = _play(subject, _REPLAYED_STEPS, seconds / 2)
    subject = reopen()
    with _seeded_globals(subject, 3):
        subject.reset(5)
    subject.call = "set_state()"
    try:
        restore_simulator(subject.env, "env", state)
    except Exception as error:
        raise UncheckableError("state", f"set_state raised {error!r} on what get_state had returned.") from None
    subject.set_position(position)
    with _seeded_globals(subject, 2):
        number = _first_difference(expected, _play(subject, len(expected), seconds))
    if number is not None:
        subject.note(CheckFinding("state", f"After set_state, step {number + 1} differs from the one after get_state."))
