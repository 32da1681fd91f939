"""Tasks of the DeepMind Control Suite by name: `dm_control:cartpole-swingup`, or Shimmy's form of it."""

import functools
import os
import re
import warnings
from ctypes.util import find_library
from importlib import import_module
from typing import Any

import gymnasium

from corral.core.errors import InputError, MissingExtraError, suggestion
from corral.envs.adapters.contract import Request
from corral.envs.adapters.deepmind import DmEnv
from corral.envs.factories import check_names

_NAME = re.compile(r"dm_control(?:[:/]|:dm_control/)(\w+)[-/](?!v\d+$)(\w+)(?:-v0)?")
_RENDER_ARGUMENTS = ("camera_id", "height", "width")


def is_control_task(name: str) -> bool:
    """Whether the name is a task's. An id that Shimmy has registered in this process is left to Shimmy."""
    return _NAME.fullmatch(name) is not None and name not in gymnasium.registry


@functools.cache
def _import_suite() -> Any:
    try:
        with warnings.catch_warnings():
            # Without a display GLFW only warns, and dm_control keeps it. On an error it goes on to EGL.
            may_use_egl = "MUJOCO_GL" not in os.environ and find_library("EGL")
            warnings.filterwarnings("error" if may_use_egl else "ignore", module="glfw")
            return import_module("dm_control.suite")
    except ModuleNotFoundError as error:
        if error.name != "dm_control":
            raise
        raise MissingExtraError("dm_control is not installed. Run: pip install dm_control") from None


def build_control_task(request: Request) -> DmEnv:
    suite = _import_suite()
    match = _NAME.fullmatch(request.name)
    assert match
    domain, task = match.groups()
    if (domain, task) not in suite.ALL_TASKS:
        hint = suggestion(f"{domain}-{task}", map("-".join, suite.ALL_TASKS))
        raise InputError(f"dm_control has no task '{domain}-{task}'.{hint}")
    kwargs: dict[str, Any] = {key: value for key, value in request.kwargs.items() if key != "num_envs"}
    view = {"camera_id": 0} | {key: kwargs.pop(key) for key in _RENDER_ARGUMENTS if key in kwargs}
    create = getattr(suite, domain).SUITE[task]
    check_names(create, kwargs, request.name)
    # The lqr tasks draw their bodies when they are built, and all envs must have the same ones.
    env = create(**{"random": 0, **kwargs})
    env.task.random.seed()
    adapted = DmEnv(env, view if env.physics.model.ncam else view | {"camera_id": -1})
    adapted.metadata["render_fps"] = 1 / env.control_timestep()
    return adapted
