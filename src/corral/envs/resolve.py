"""Turns the user's `env` argument into a `Source`, which builds a Gymnasium env in any process."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from corral.core.errors import InputError
from corral.envs.adapters.contract import Request
from corral.envs.adapters.discounts import TerminateByDiscount
from corral.envs.adapters.known import ADAPTERS, NAME_HOOKS
from corral.envs.adapters.tensors import adapt_tensors
from corral.envs.completion import complete
from corral.envs.engine.reach import reach_of
from corral.envs.engine.sources import Source
from corral.envs.factories import COUNT_PARAMETERS, Factory, check_names, parameters_of, seed_parameter
from corral.envs.locate import anchor, locate_env, locate_object
from corral.envs.masks import ExposeActionMask
from corral.envs.multi_agent.joint import with_state
from corral.envs.multi_agent.petting_zoo import has_several_agents, to_joint
from corral.envs.normalizers import without_normalizers
from corral.envs.registrations import Registrations, portable
from corral.envs.rendering import replace_dummy_driver
from corral.envs.unsized import without_unsized
from corral.envs.wrapping import apply_wrapper, keep_open

TENSOR_ENVS = 256  # of a tensor simulator whose factory has no default of its own
Wrapper = Callable[[Any], Any] | str | Mapping[str, Mapping[str, Any] | None]


def is_instance(env: Any) -> bool:
    """Whether this is a live env, of which there can be only one, and not a way to build envs."""
    if isinstance(env, str | EnvSpec) or inspect.isroutine(env) or inspect.isclass(env):
        return False
    return hasattr(env, "step") or any(adapter.recognises(env) for adapter in ADAPTERS)


def name_of(env: Any) -> str:
    """What plans and errors call an env or a wrapper."""
    if isinstance(env, str):
        return env
    if isinstance(env, functools.partial):
        return name_of(env.func)
    spec = env if isinstance(env, EnvSpec) else getattr(env, "spec", None)
    if isinstance(spec, EnvSpec):
        return spec.id
    return str(getattr(env, "__name__", type(env).__name__)).replace("<lambda>", "lambda")


def tensor_env_count(env: Any) -> int | None:
    """How many envs to ask of a factory that may build a tensor simulator, which pays only for large batches."""
    is_foreign_name = isinstance(env, str) and any(hook.claims(env) for hook in NAME_HOOKS)
    found = locate_env(env) if isinstance(env, str) and not is_foreign_name else env
    parameter = parameters_of(found).get("num_envs") if callable(found) else None
    if parameter is None or not reach_of(None, found).uses_torch:
        return None
    if type(parameter.default) is int and parameter.default > 1:
        return parameter.default
    return TENSOR_ENVS if inspect.isclass(found) else None  # a function may start a process for each, as SB3's do


def resolve(
    env: Any, request: Request, wrappers: Sequence[Wrapper], vector_entry_point: bool, autoreset: str | None
) -> Source:
    """Work out how to build an env. Names are looked up now, so that a mistake shows before any simulator starts.

    Args:
        env: A name, an `EnvSpec`, a class or function, or a live env.
        request: The count, seeds, constructor arguments and render mode.
        wrappers: Callables, dotted paths or `{path: arguments}`, innermost first.
        vector_entry_point: Use a Gymnasium id's own batched env.
        autoreset: The reset rule of a batched env, if the user has named one.
    """
    hook = next((hook for hook in NAME_HOOKS if isinstance(env, str) and hook.claims(env)), None)
    found = locate_env(env) if isinstance(env, str) and hook is None else env
    borrowed = batched = remote = False
    create: Callable[..., Any]
    seed_name = None
    if hook is not None:
        create, batched, remote = functools.partial(_from_hook, hook.build, request), not hook.remote, hook.remote
    elif isinstance(found, EnvSpec):
        batched = vector_entry_point or found.entry_point is None or found.namespace == "corral"
        names_its_module = isinstance(env, str) and ":" in env
        create = functools.partial(_from_spec, anchor(env) if names_its_module else portable(found), request, batched)
    elif is_instance(found):
        if request.kwargs:
            raise InputError(f"{request.name} is built already, so env_kwargs cannot reach it.")
        create, borrowed = (lambda: found), True
    elif callable(found):
        batched = any(name in parameters_of(found) for name in COUNT_PARAMETERS)
        create = Factory(anchor(env) if isinstance(env, str) else found, request)
        seed_name = seed_parameter(found, request.kwargs)
    else:
        raise InputError(f"An env is a name, a function that builds one or an instance, not {found!r}.")
    parsed = [_parse_wrapper(wrapper) for wrapper in wrappers]
    builder = _EnvBuilder(request, create, parsed, seed_name, Registrations(), found if borrowed else None)
    return Source(request.name, builder, borrowed, autoreset, batched, remote)


@dataclass(frozen=True)
class _EnvBuilder:
    """Builds one env with its adapter and wrappers. It is pickled for workers."""

    request: Request
    create: Callable[..., Any]
    wrappers: list[tuple[Callable[..., Any] | str, Mapping[str, Any]]]
    seed_name: str | None  # the argument of `create` that takes a seed
    registrations: Registrations
    live_env: Any | None  # the user's own object, if that is what `create` returns

    def __call__(self, /, **arguments: Any) -> Any:
        self.registrations.install()
        replace_dummy_driver()
        env = self.create(**arguments)
        replace_dummy_driver()  # the env's module may have chosen it as it was imported
        if has_several_agents(env):
            return self._joint(env)
        env = self._keeping_open(to_gymnasium(adapt_tensors(env), self.request.name))
        if (seed_name := self.seed_name) and hasattr(type(env), "rebuild_with"):
            env.rebuild_with(lambda seed: self.create(**arguments, **{seed_name: seed}))
        has_discounts = (getattr(env, "metadata", None) or {}).get("discounts")
        for wrapper, kwargs in self.wrappers:
            wrap = locate_object(wrapper) if isinstance(wrapper, str) else wrapper
            try:
                wrapped = apply_wrapper(wrap, env, kwargs, self.request.name)
            except (NotImplementedError, gymnasium.error.CustomSpaceError):  # it may not know a space, such as text
                if (sized := without_unsized(env)) is env:
                    raise
                wrapped = apply_wrapper(wrap, sized, kwargs, self.request.name)
            env = self._keeping_open(to_gymnasium(wrapped, f"The wrapper {name_of(wrapper)}"))
        env = self._keeping_open(without_unsized(env))
        if has_discounts and not self.request.evaluation and isinstance(env, gymnasium.Env):
            return TerminateByDiscount(env)  # outermost, so that the user's wrappers see whole episodes
        return env

    def _joint(self, env: Any) -> Any:
        """The user's wrappers are PettingZoo's kind, such as SuperSuit's, so they go on before the adapter."""
        for wrapper, kwargs in self.wrappers:
            if wrapper not in (ExposeActionMask, without_normalizers):
                env = (locate_object(wrapper) if isinstance(wrapper, str) else wrapper)(env, **kwargs)
        if not has_several_agents(env):  # a wrapper has made it an ordinary one
            return to_gymnasium(env, self.request.name)
        return to_joint(env, wants_state=any(wrapper is with_state for wrapper, _ in self.wrappers))

    def _keeping_open(self, env: Any) -> Any:
        if self.live_env is not None:
            keep_open(self.live_env, under=env)
        return env


def to_gymnasium(env: Any, name: str) -> Any:
    """The env itself if it has Gymnasium's interface, single or vector, and otherwise an adapter on it."""
    for adapter in ADAPTERS:
        if adapter.recognises(env):
            return adapter.adapt(env)
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    for needed in ("step", "reset", f"{prefix}observation_space", f"{prefix}action_space"):
        if not hasattr(env, needed):
            raise InputError(f"{name} gave a {type(env).__name__}, which is not an env: it has no {needed}.")
    complete(env)
    return env


def as_list(wrappers: Any) -> list[Wrapper]:
    """The `wrappers` argument as a list. It may also be a single wrapper, or None."""
    return list(wrappers) if isinstance(wrappers, list | tuple) else [] if wrappers is None else [wrappers]


def _parse_wrapper(wrapper: Wrapper) -> tuple[Callable[..., Any] | str, Mapping[str, Any]]:
    kwargs: Any = {}
    target: Any = wrapper
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        ((target, kwargs),) = wrapper.items()
    if not (isinstance(target, str) or callable(target)) or not isinstance(kwargs or {}, Mapping):
        raise InputError(f"A wrapper is a callable, a dotted path or {{path: arguments}}, not {wrapper!r}.")
    if isinstance(target, str):
        locate_object(target)  # a wrong name should fail before any simulator starts
        target = anchor(target)
    return target, kwargs or {}


def _from_hook(build: Callable[[Request], Any], request: Request, /, **arguments: Any) -> Any:
    return build(replace(request, kwargs=request.kwargs | arguments))


def _from_spec(named: EnvSpec | str, request: Request, batched: bool, /, **arguments: Any) -> Any:
    spec: EnvSpec = locate_env(named) if isinstance(named, str) else named
    kwargs = request.kwargs | arguments
    if request.render_mode is not None:
        kwargs["render_mode"] = request.render_mode
    entry_point = spec.vector_entry_point if batched else spec.entry_point
    if entry_point is None:
        raise InputError(f"{spec.id} has no vector entry point.")
    try:
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
        check_names(creator, own, spec.id)
        if batched:
            kwargs.pop("num_envs", None)
            return gymnasium.make_vec(spec, request.count, "vector_entry_point", **kwargs)
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"{spec.id} needs another package: {error}") from None
