"""Calls a user's class or function, and gives it the count of envs only where it builds a batch."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from corral.core.errors import InputError, suggestion
from corral.envs.adapters.contract import Request
from corral.envs.adapters.gym_three import is_gym3
from corral.envs.adapters.tensor_apis import tensor_api_of
from corral.envs.locate import locate_env

COUNT_PARAMETERS = ("num_envs", "num")  # Gymnasium's and gym3's
_SEED_PARAMETERS = ("seed", "rand_seed")


class Factory:
    """Builds envs from a class or function.

    A parameter's name does not prove its meaning: `num` may count a single env's actions. So the first env that is
    built decides whether that parameter gets the count of envs.

    Args:
        function: The class or function, or its name.
        request: The count, the arguments and the render mode.
    """

    def __init__(self, function: Callable[..., Any] | str, request: Request) -> None:
        self._function, self._request = function, request
        self._takes_count: bool | None = None  # unknown until one env has been built

    def __call__(self, /, **extra: Any) -> Any:
        request = self._request
        function = locate_env(self._function) if isinstance(self._function, str) else self._function
        parameters, kwargs = parameters_of(function), request.kwargs | extra
        if request.render_mode is not None and ("render_mode" in parameters or _takes_any(parameters)):
            kwargs["render_mode"] = request.render_mode
        check_names(function, kwargs, request.name)
        count_name = next((name for name in COUNT_PARAMETERS if name in parameters), None)
        for name, parameter in parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in (*kwargs, count_name):
                raise self._missing(name)
        build = partial(function, **kwargs)
        if count_name is None or count_name in kwargs:
            return build()
        if self._takes_count is None:
            return self._first_build(build, parameters[count_name])
        return build(**{count_name: request.count}) if self._takes_count else build()

    def _first_build(self, build: Callable[..., Any], parameter: inspect.Parameter) -> Any:
        """Try the likelier meaning, and build again if the env shows that it was the wrong one."""
        count, is_required = self._request.count, parameter.default is parameter.empty
        with_count = partial(build, **{parameter.name: count})
        counted = is_required or parameter.name == "num_envs" or parameter.default is None
        try:
            env = with_count() if counted else build()
        except Exception:  # a single env may refuse the count as a value of its own parameter
            if is_required or not counted or (env := _single_env_from(build)) is None:
                raise
            counted = False
        size = _batch_size(env)
        takes_count = size is not None and (counted or is_gym3(env) or size == parameter.default)
        if takes_count != counted and count != parameter.default:
            if hasattr(env, "close"):
                env.close()
            if is_required:
                raise self._missing(parameter.name)
            env = with_count() if takes_count else build()
        self._takes_count = takes_count
        return env

    def _missing(self, name: str) -> InputError:
        return InputError(f"{self._request.name} needs {name!r}. Give it in env_kwargs, or --env-arg {name}=...")


def _single_env_from(build: Callable[[], Any]) -> Any | None:
    """What `build` returns, unless it fails or returns a batch."""
    with contextlib.suppress(Exception):
        if _batch_size(env := build()) is None:
            return env
        env.close()
    return None


def _batch_size(env: Any) -> int | None:
    if is_gym3(env):
        return int(env.num)
    is_batched = hasattr(env, "single_observation_space") or hasattr(env, "step_async") or hasattr(env, "all_env_ids")
    if is_batched:
        return int(getattr(env, "num_envs", 0))
    return api.count if (api := tensor_api_of(env)) else None


def seed_parameter(function: Any, given: Mapping[str, Any]) -> str | None:
    """The parameter that takes a random seed, unless the user has fixed its value."""
    fixed = {**(function.keywords if isinstance(function, partial) else {}), **given}
    for name, parameter in parameters_of(function).items():
        if name in _SEED_PARAMETERS and name not in fixed:
            default = parameter.default
            return name if default is None or default is parameter.empty or type(default) is int else None
    return None


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # native code may have no signature
        return {}


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def check_names(function: Any, kwargs: Mapping[str, Any], name: str) -> None:
    """Refuse an argument that the function does not take. `name` is what the error calls the function."""
    parameters = parameters_of(function)
    if parameters and not _takes_any(parameters):
        for key in kwargs:
            if key not in parameters:
                hint = suggestion(key, parameters) or f" It takes {', '.join(parameters)}."
                raise InputError(f"{name} takes no argument {key!r}.{hint}")
