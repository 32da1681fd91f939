"""Tasks of the DeepMind Control Suite by name: `dm_control:cartpole-swingup`, or Shimmy's form of it."""

import re
import warnings
from importlib import import_module
from typing import Any

import gymnasium

from corral.core.errors import InputError, MissingExtraError, suggestion
from corral.sources.contract import Request
from corral.sources.deepmind import DmEnv
from corral.sources.factories import check_names

_NAME = re.compile(r"dm_control(?:[:/]|:dm_control/)(\w+)[-/](?!v\d+$)(\w+)(?:-v0)?")
_RENDER_ARGUMENTS = ("camera_id", "height", "width")


def is_control_task(name: str) -> bool:
    """An id that Shimmy has registered in this process stays Shimmy's."""
    return _NAME.fullmatch(name) is not None and name not in gymnasium.registry


def build_control_task(request: Request) -> DmEnv:
    try:
        with warnings.catch_warnings():  # where GLFW finds no display, dm_control goes on to EGL
            warnings.filterwarnings("ignore", module="glfw")
            suite = import_module("dm_control.suite")
    except ModuleNotFoundError as error:
        if error.name != "dm_control":
            raise
        raise MissingExtraError(f"{request.name} needs dm_control. Run: pip install dm_control") from None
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
