"""Builds one simulator, with the global generators seeded for it."""

from dataclasses import replace
from typing import Any

from corral.envs.engine.generators import PrivateGenerators
from corral.envs.engine.reach import Reach, reach_of
from corral.envs.engine.sources import Source

_CONSTRUCTOR, _UNTIL_SEEDED = 1, 2


def build_env(source: Source, index: int, /, **arguments: Any) -> Any:
    # A generator that the user made and seeded may be meant to give every copy the same task.
    generators = PrivateGenerators(replace(source.reach, generators=()))
    generators.seed(source.seed_of(index), _CONSTRUCTOR)
    with generators:
        return (source.builds[index] if source.builds else source.build)(**arguments)


def reach_of_copy(source: Source, env: Any) -> Reach:
    """Now that an env is built, it shows what its factory's code may have hidden."""
    if source.remote:  # such envs wait in threads, which must not take turns
        return Reach(looks_outside=True)
    own, given = reach_of(env), source.reach.generators
    shares, draws = own.shares or source.reach.shares, own.draws or bool(given)
    outside = own.looks_outside or source.reach.looks_outside
    return replace(own, shares=shares, draws=draws, generators=(*own.generators, *given), looks_outside=outside)


def generators_for(source: Source, reach: Reach, index: int) -> PrivateGenerators:
    generators = PrivateGenerators(reach)
    generators.seed(source.seed_of(index), _UNTIL_SEEDED)
    return generators
