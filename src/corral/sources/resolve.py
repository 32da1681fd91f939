"""From whatever the user passed to a `Source`: a recipe that builds a Gymnasium env in any process."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from corral.core.errors import InputError, suggestion
from corral.sources.adapters import ADAPTERS, NAME_HOOKS
from corral.sources.contract import Request
from corral.sources.locate import anchor, locate_env, locate_object
from corral.vector.block import Source

Wrapper = Callable[[Any], Any] | str | Mapping[str, Mapping[str, Any] | None]
COUNT_PARAMETERS = ("num_envs", "num")
SEED_PARAMETERS = ("seed", "rand_seed")


def is_instance(env: Any) -> bool:
    """Whether this is a live env, of which there can be only one, and not a way to build envs."""
    if isinstance(env, str | EnvSpec) or inspect.isroutine(env) or inspect.isclass(env):
        return False
    return hasattr(env, "step") or any(adapter.recognises(env) for adapter in ADAPTERS)


def name_of(env: Any) -> str:
    if isinstance(env, str):
        return env
    if isinstance(env, functools.partial):
        return name_of(env.func)
    spec = env if isinstance(env, EnvSpec) else getattr(env, "spec", None)
    if isinstance(spec, EnvSpec):
        return spec.id
    return str(getattr(env, "__name__", type(env).__name__)).replace("<lambda>", "lambda")


def resolve(
    env: Any, request: Request, wrappers: Sequence[Wrapper], vector_entry_point: bool, autoreset: str | None
) -> Source:
    hook = next((hook for hook in NAME_HOOKS if isinstance(env, str) and hook.claims(env)), None)
    found = locate_env(env) if isinstance(env, str) and hook is None else env
    borrowed = batched = remote = False
    create: Callable[[], Any]
    create_seeded = None
    if hook is not None:
        create, batched, remote = functools.partial(hook.build, request), not hook.remote, hook.remote
    elif isinstance(found, EnvSpec):
        batched = vector_entry_point or found.entry_point is None or found.namespace == "corral"
        if isinstance(found.entry_point, str) and found.entry_point.startswith("__main__:"):
            creator: Any = load_env_creator(found.entry_point)  # a worker cannot import the script
            found = replace(found, entry_point=creator)
        names_its_module = isinstance(env, str) and ":" in env
        create = functools.partial(_from_spec, anchor(env) if names_its_module else found, request, batched)
    elif is_instance(found):
        if request.kwargs:
            raise InputError(f"{request.name} is built already, so env_kwargs cannot reach it.")
        create, borrowed = (lambda: found), True
    elif callable(found):
        batched = any(name in _parameters(found) for name in COUNT_PARAMETERS)
        factory, specs = (anchor(env), []) if isinstance(env, str) else (found, registered_here())
        create = functools.partial(_from_factory, factory, request, specs)
        seed_name = next((name for name in SEED_PARAMETERS if name in _parameters(found)), None)
        if seed_name and seed_name not in request.kwargs:
            create_seeded = functools.partial(_with_seed, factory, request, specs, seed_name)
    else:
        raise InputError(f"An env is a name, a function that builds one or an instance, not {found!r}.")
    recipe = _Recipe(request.name, create, [_normalise_wrapper(wrapper) for wrapper in wrappers], create_seeded)
    return Source(request.name, recipe, borrowed, autoreset, batched, remote)


@dataclass(frozen=True)
class _Recipe:
    name: str
    create: Callable[[], Any]
    wrappers: list[tuple[Callable[..., Any] | str, Mapping[str, Any]]]
    create_seeded: Callable[[int], Any] | None

    def __call__(self) -> Any:
        env = to_gymnasium(self.create(), self.name)
        if self.create_seeded and hasattr(type(env), "rebuild_with"):
            env.rebuild_with(self.create_seeded)
        for wrapper, kwargs in self.wrappers:
            wrap = locate_object(wrapper) if isinstance(wrapper, str) else wrapper
            is_for_single = inspect.isclass(wrap) and issubclass(wrap, gymnasium.Wrapper)
            if is_for_single and hasattr(env, "single_observation_space"):
                raise InputError(
                    f"{self.name} is batched, and {wrap.__name__} wraps single envs. "
                    "Use a wrapper from gymnasium.wrappers.vector."
                )
            env = to_gymnasium(wrap(env, **kwargs), f"The wrapper {name_of(wrapper)}")
        return env


def to_gymnasium(env: Any, name: str) -> Any:
    """The env itself if it has Gymnasium's interface, single or vector, and otherwise an adapter on it."""
    for adapter in ADAPTERS:
        if adapter.recognises(env):
            return adapter.adapt(env)
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    for needed in ("step", "reset", f"{prefix}observation_space", f"{prefix}action_space"):
        if not hasattr(env, needed):
            raise InputError(f"{name} gave a {type(env).__name__}, which is no env: it has no {needed}.")
    return env


def as_list(wrappers: Any) -> list[Wrapper]:
    """One wrapper, or None, may stand for the list."""
    return list(wrappers) if isinstance(wrappers, list | tuple) else [] if wrappers is None else [wrappers]


def _normalise_wrapper(wrapper: Wrapper) -> tuple[Callable[..., Any] | str, Mapping[str, Any]]:
    kwargs: Any = {}
    target: Any = wrapper
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        ((target, kwargs),) = wrapper.items()
    if not (isinstance(target, str) or callable(target)) or not isinstance(kwargs or {}, Mapping):
        raise InputError(f"A wrapper is a callable, a dotted path or {{path: arguments}}, not {wrapper!r}.")
    if isinstance(target, str):
        locate_object(target)  # fail now, before any simulator starts
        target = anchor(target)
    return target, kwargs or {}


def _from_spec(named: EnvSpec | str, request: Request, batched: bool) -> Any:
    spec: EnvSpec = locate_env(named) if isinstance(named, str) else named
    kwargs = dict(request.kwargs)
    if request.render_mode is not None:
        kwargs["render_mode"] = request.render_mode
    entry_point = spec.vector_entry_point if batched else spec.entry_point
    if entry_point is None:
        raise InputError(f"{spec.id} has no vector entry point.")
    try:
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
        _check_names(creator, own, spec.id)
        if batched:
            kwargs.pop("num_envs", None)
            return gymnasium.make_vec(spec, request.count, "vector_entry_point", **kwargs)
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"{spec.id} needs another package: {error}") from None


def registered_here() -> list[EnvSpec]:
    """Ids that a script's factory may count on, and that a new process would not know."""
    return [
        spec
        for spec in gymnasium.registry.values()
        if (isinstance(spec.entry_point, str) and not spec.entry_point.startswith(("gymnasium.", "__main__:")))
        or getattr(spec.entry_point, "__module__", None) == "__main__"
    ]


def _from_factory(factory: Any, request: Request, specs: list[EnvSpec]) -> Any:
    for spec in specs:
        gymnasium.registry.setdefault(spec.id, spec)
    factory = locate_env(factory) if isinstance(factory, str) else factory
    parameters, kwargs = _parameters(factory), dict(request.kwargs)
    if count_name := next((name for name in COUNT_PARAMETERS if name in parameters), None):
        kwargs.setdefault(count_name, request.count)
    if request.render_mode is not None and ("render_mode" in parameters or _takes_any(parameters)):
        kwargs["render_mode"] = request.render_mode
    _check_names(factory, kwargs, request.name)
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and name not in kwargs:
            raise InputError(f"{request.name} needs {name!r}. Give it in env_kwargs, or --env-arg {name}=...")
    return factory(**kwargs)


def _with_seed(factory: Any, request: Request, specs: list[EnvSpec], name: str, seed: int) -> Any:
    return _from_factory(factory, replace(request, kwargs={**request.kwargs, name: seed}), specs)


def _parameters(factory: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except (TypeError, ValueError):  # native code need not say
        return {}


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _check_names(factory: Any, kwargs: Mapping[str, Any], name: str) -> None:
    parameters = _parameters(factory)
    if parameters and not _takes_any(parameters):
        for key in kwargs:
            if key not in parameters:
                hint = suggestion(key, parameters) or f" It takes {', '.join(parameters)}."
                raise InputError(f"{name} takes no argument {key!r}.{hint}")
