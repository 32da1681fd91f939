"""Applies a wrapper to a single or a batched env.

Gymnasium's vector observation wrappers refuse an env with same-step resets, because they would not transform its final
observations. Here they take one all the same, and an outer wrapper transforms those.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.adapters.foreign import as_gymnasium_class
from corral.envs.engine.block import Info
from corral.envs.engine.wrapper_chains import wrapper_chain

# These only change how results are handed to a learner, and Corral's learners take Gymnasium's own form.
_FOR_OTHER_LEARNERS = ("DictInfoToList", "NumpyToTorch")


def apply_wrapper(wrap: Callable[..., Any], env: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    """Return the wrapped env.

    A wrapper class for single envs may name its counterpart for batched ones in the attribute `for_batches`.

    Args:
        wrap: A wrapper class, or a function of an env.
        env: A single or batched env with Gymnasium's interface.
        kwargs: The wrapper's other arguments.
        name: What errors call the env.
    """
    batched = hasattr(env, "single_observation_space")
    wrap = getattr(wrap, "for_batches", wrap) if batched else wrap
    if inspect.isclass(wrap) and issubclass(wrap, gymnasium.Wrapper | VectorWrapper):
        if batched and not issubclass(wrap, VectorWrapper):
            raise InputError(
                f"{name} is batched, and {wrap.__name__} wraps single envs. "
                "Use a wrapper from gymnasium.wrappers.vector."
            )
        if not batched and issubclass(wrap, VectorWrapper):
            raise InputError(
                f"{name} is a single env, and {wrap.__name__} wraps batched ones. Use one from gymnasium.wrappers."
            )
        if wrap.__module__.startswith("gymnasium.") and wrap.__name__ in _FOR_OTHER_LEARNERS:
            return env
        env = as_gymnasium_class(env)
    if not batched:
        return wrap(env, **kwargs)
    try:
        wrapped = wrap(env, **kwargs)
    except (AssertionError, ValueError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(half_built := frame.f_locals.get("self"), VectorWrapper):
                keep_open(env, under=half_built)
        if _declared_mode(env) != AutoresetMode.SAME_STEP and _declared_mode(env) != AutoresetMode.DISABLED:
            raise
        with _declaring_next_step(env):  # if the rule was not the cause, this raises again
            wrapped = wrap(env, **kwargs)
    chain = wrapper_chain(wrapped)
    added = chain[: len(chain) - len(wrapper_chain(env))] if any(layer is env for layer in chain) else []
    if any(isinstance(layer, VectorObservationWrapper) for layer in added):
        return _TransformFinals(wrapped, len(added))
    return wrapped


def keep_open(env: Any, under: Any) -> None:
    """Stop the vector layers that were added to an env from closing it, as Gymnasium 1.2's do when collected.

    Args:
        env: The env, whose own wrappers are left as they are.
        under: The outermost of the added layers.
    """
    own = set(map(id, wrapper_chain(env)))
    while isinstance(under, VectorEnv) and id(under) not in own:
        vars(under)["close"] = lambda **_: None
        under = vars(under).get("env")


def _declared_mode(env: Any) -> Any:
    return getattr(env, "metadata", {}).get("autoreset_mode")


@contextlib.contextmanager
def _declaring_next_step(env: Any) -> Iterator[None]:
    metadata = env.metadata
    env.metadata = {**metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
    try:
        yield
    finally:
        env.metadata = metadata


def _leaves_finals_alone(layer: Any) -> bool:
    """Whether it transforms observations, but not those in the info. One with a `step` of its own may do both."""
    has_own_step = not type(layer).step.__module__.startswith("gymnasium.")
    is_same_step = vars(layer).get("autoreset_mode") == AutoresetMode.SAME_STEP
    return isinstance(layer, VectorObservationWrapper) and not (has_own_step or is_same_step)


def _transform(layer: Any, observations: Any) -> Any:
    """Apply the wrapper to extra observations, which must not count in its running statistics."""
    if not getattr(layer, "update_running_mean", False):
        return layer.observations(observations)
    layer.update_running_mean = False
    try:
        return layer.observations(observations)
    finally:
        layer.update_running_mean = True


class _TransformFinals(VectorWrapper):
    """Applies the `depth` wrappers directly inside it to final observations.

    It looks them up each time, because a normaliser among them may have been removed.
    """

    stateless = True

    def __init__(self, env: Any, depth: int) -> None:
        super().__init__(env)
        self._depth = depth

    def _layers(self) -> list[Any]:
        """Innermost first."""
        return wrapper_chain(self.env)[: self._depth][::-1]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask, layers = (options or {}).get("reset_mask"), self._layers()
        if mask is None or mask.all() or not all(map(_leaves_finals_alone, layers)):
            return self.env.reset(seed=seed, options=options)
        # NormalizeObservation refuses to reset some envs only, since it would count the others twice.
        observations, info = layers[0].env.reset(seed=seed, options=options)
        for layer in layers:
            observations = _transform(layer, observations)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        for key in ("final_obs", "final_observation"):
            if key in info:
                finals = info[key]
                for layer in filter(_leaves_finals_alone, self._layers()):
                    finals = self._transform_finals(layer, finals)
                info = {**info, key: finals}
        return observations, rewards, terminated, truncated, info

    def _transform_finals(self, layer: Any, finals: Any) -> Any:
        """`finals` is a dense batch, or has one object for each env and None where no episode ended."""
        if not (isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)):
            return _transform(layer, finals)
        rows = [row for row, final in enumerate(finals) if final is not None]
        if not rows:
            return finals
        space = layer.env.single_observation_space
        filled = [finals[rows[0]] if final is None else final for final in finals]
        empty: Any = create_empty_array(space, len(filled))
        batch = _transform(layer, concatenate(space, filled, empty))
        each = iterate(layer.observation_space, batch)
        return [None if final is None else seen for final, seen in zip(finals, each, strict=True)]
