"""Runs a function on the envs inside Gymnasium's `AsyncVectorEnv` or SB3's `SubprocVecEnv`, in their processes."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from corral.core.errors import InputError
from corral.envs.adapters.foreign import descends_from

_ATTRIBUTE = "_corral_function"


def has_subprocesses(batch: Any) -> bool:
    return isinstance(batch, AsyncVectorEnv) or descends_from(batch, "stable_baselines3", "SubprocVecEnv")


def call_method(batch: Any, name: str, *args: Any) -> list[Any]:
    """Call a method of every env, and return the results."""
    return list((batch.call if isinstance(batch, AsyncVectorEnv) else batch.env_method)(name, *args))


def apply_to_envs(batch: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Return `function(env)` for the outermost wrapper of every env. The function must be picklable."""
    batch.set_attr(_ATTRIBUTE, _call_with_env)
    results = call_method(batch, _ATTRIBUTE, function)
    for result in results:
        if isinstance(result, InputError):
            raise result
    return results


def _call_with_env(function: Callable[[Any], Any]) -> Any:
    """Runs in the subprocess. An error is returned, because raising it would end the process.

    Both libraries call an env's attribute without passing the env, so it is taken from the caller's variables.
    """
    frame = inspect.currentframe()
    variables = frame.f_back.f_locals.values() if frame and frame.f_back else ()
    env = next((value for value in variables if isinstance(value, gymnasium.Env)), None)
    if env is None:
        return InputError("Corral cannot reach the envs of a custom worker. Pass the function that builds one env.")
    try:
        return function(env)
    except InputError as error:
        return error
