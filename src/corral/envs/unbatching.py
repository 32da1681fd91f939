"""Opens a batched simulator as separate batches of one env, for learners that cannot skip a step.

A filler step is the step that a next-step batch spends on resetting one of its envs. It also moves all the other envs,
so it cannot be hidden from the learner. In a batch of one env, it can.
"""

from typing import Any

import gymnasium

from corral.core.errors import InputError
from corral.envs.engine.block import Info
from corral.envs.engine.envs import Envs
from corral.envs.engine.infos import row_of
from corral.envs.engine.options import EnvCountError
from corral.envs.make import make

_INNER_ARGUMENTS = ("env", "wrappers", "source_autoreset", "render_mode", "vector_entry_point", "evaluation")
_OUTER_ARGUMENTS = ("seed", "backend", "workers", "step_timeout", "max_restarts", "evaluation")
_OF_THE_BATCH = ("single_observation_space", "single_action_space", "num_envs", "get_state", "set_state")


def unbatched(envs: Envs, autoreset: str = "same_step") -> Envs | None:
    """Open each env of a batch alone, and close the batch.

    Args:
        envs: Batched envs from `make`.
        autoreset: The rule that the new envs' `step` follows.

    Returns:
        The new envs. None if the simulator cannot be built with one env, in which case `envs` stay open.
    """
    arguments = envs.arguments
    if arguments is None or envs.engine.borrowed:
        return make(BatchOfOne(make(envs)), autoreset=autoreset) if envs.num_envs == 1 else None
    kwargs = {key: value for key, value in (arguments["env_kwargs"] or {}).items() if key != "num_envs"}
    inner: dict[str, Any] = {name: arguments[name] for name in _INNER_ARGUMENTS} | {"env_kwargs": kwargs}

    def build() -> BatchOfOne:
        return BatchOfOne(make(**inner, n_envs=1, backend="inline"))

    build.__name__ = envs.name  # for errors
    outer = {name: arguments[name] for name in _OUTER_ARGUMENTS}
    try:
        build().close()
    except EnvCountError:
        return None
    separate = make(build, envs.num_envs, autoreset=autoreset, **outer)
    for name, values in envs.engine.attributes.items():
        separate.engine.set_attr(name, values)
    envs.engine.close()
    return separate


def cannot_unbatch(envs: Envs, problem: str) -> InputError:
    return InputError(
        f"{envs.name} {problem}. Pass a class or function that takes num_envs, so that each env can run alone, "
        'or support options["reset_mask"] in reset and set metadata["masked_reset"] = True.'
    )


class BatchOfOne(gymnasium.Env[Any, Any]):
    """Same-step envs with one row, as a single env that has no filler steps. Other attributes are the simulator's."""

    def __init__(self, envs: Envs) -> None:
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.metadata = {key: value for key, value in envs.metadata.items() if key != "autoreset_mode"}
        self.render_mode = envs.render_mode
        self._start: tuple[Any, Info] | None = None  # of the episode that the last step began
        self._actions: Any = None
        self._envs = envs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OF_THE_BATCH:
            raise AttributeError(name)
        return self._envs.get_attr(name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_envs" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self._envs.set_attr(name, [value])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        envs, start, self._start = self._envs, self._start, None
        has_filler = envs.engine.description.has_filler_steps
        is_in_doubt = has_filler is None and envs.buffers.may_await_reset(0)
        if start is None or seed is not None or options or is_in_doubt:
            observations, info = envs.reset(seed=seed, options=options)
        elif has_filler:
            observations, *_, info = envs.step(self._actions)
        else:
            observations, info = start
        own = row_of(info, 0, 1)
        return self._first(observations), {key: own[key] for key in own.keys() - {"final_obs", "final_info", "valid"}}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        envs, layout = self._envs, self._envs.action_layout
        self._actions = layout.unflatten([[leaf] for leaf in layout.flatten(action)])
        observations, rewards, terminated, truncated, info = envs.step(self._actions)
        outcome, own = (float(rewards[0]), bool(terminated[0]), bool(truncated[0])), row_of(info, 0, 1)
        if not (terminated[0] or truncated[0]):
            return self._first(observations), *outcome, own
        self._start = observations, info
        envs.pop_episodes()
        return own["final_obs"], *outcome, own.get("final_info") or {}

    def _first(self, observations: Any) -> Any:
        layout = self._envs.observation_layout
        return layout.unflatten([leaf[0] for leaf in layout.flatten(observations)])

    def render(self) -> Any:
        return self._envs.render()[0]

    def close(self) -> None:
        self._envs.close()
