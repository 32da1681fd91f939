"""One `Source` from an env or a list of them, with what can be told of it before anything is built."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from corral.core.errors import InputError
from corral.envs.adapters.contract import Request
from corral.envs.adapters.known import NAME_HOOKS
from corral.envs.adapters.legacy_gym import is_gym_name
from corral.envs.engine.reach import GENERATOR_TYPES, reach_of
from corral.envs.engine.sources import Source
from corral.envs.locate import locate_env
from corral.envs.resolve import Wrapper, name_of, resolve


def compose(
    env: Any, request: Request, wrappers: Sequence[Wrapper], vector_entry_point: bool, autoreset: str | None
) -> Source:
    """The source for the arguments of `make`.

    Args:
        env: Anything that `make` takes. In a list, entry i builds env i.
        request: The count, the seeds and the constructor's arguments.
        wrappers: Applied to each env, innermost first.
        vector_entry_point: Whether to use a Gymnasium id's own batched env.
        autoreset: A batched env's reset rule, where the user has stated it.
    """
    entries = list(env) if isinstance(env, list | tuple) else [env]
    if isinstance(env, list | tuple):
        sources = [
            resolve(entry, _for_one(request, entry, index), wrappers, vector_entry_point, autoreset)
            for index, entry in enumerate(entries)
        ]
        source = _joined(sources)
    else:
        source = resolve(env, request, wrappers, vector_entry_point, autoreset)
    if source.remote:
        return source
    found = [located(entry) for entry in entries]
    reach = reach_of(None, *found, *request.kwargs.values(), *(wrapper for wrapper in wrappers if callable(wrapper)))
    reach = replace(
        reach,
        is_opaque=reach.is_opaque or any(isinstance(entry, str) and is_gym_name(entry) for entry in entries),
        generators=tuple(value for value in request.kwargs.values() if isinstance(value, GENERATOR_TYPES)),
    )
    return replace(source, reach=reach, code=None if reach.is_known or source.borrowed else _script_code(env, found[0]))


def _for_one(request: Request, entry: Any, index: int) -> Request:
    return replace(request, name=name_of(entry), count=1, seeds=request.seeds and [request.seeds[index]])


def _joined(sources: list[Source]) -> Source:
    if len({source.borrowed for source in sources}) > 1:
        raise InputError("A list of envs holds either live envs or ways to build them, not both.")
    names = list(dict.fromkeys(source.name for source in sources))
    name = names[0] if len(names) == 1 else f"[{names[0]}, {'..., ' if len(names) > 2 else ''}{names[-1]}]"
    builds, remote = tuple(source.build for source in sources), all(source.remote for source in sources)
    return replace(sources[0], name=name, builds=builds, remote=remote, batched=False)


def located(env: Any) -> Any:
    """The spec, class or function that a name stands for, where Python code builds it."""
    return locate_env(env) if isinstance(env, str) and not any(hook.claims(env) for hook in NAME_HOOKS) else env


def _script_code(env: Any, found: Any) -> Any:
    """The class or function that a worker may get as a copy. None where it imports the env by name."""
    if not isinstance(found, EnvSpec):
        return env if callable(env) else None
    if isinstance(found.entry_point, str):
        return load_env_creator(found.entry_point) if found.entry_point.startswith("__main__:") else None
    return found.entry_point
