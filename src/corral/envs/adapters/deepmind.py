"""DeepMind's `dm_env`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Space
from corral.envs.adapters.foreign import ForeignEnv
from corral.envs.unsized import Unsized


def is_dm_env(env: Any) -> bool:
    """Recognises a dm_env by its methods, since many wrappers have no base class."""
    return not hasattr(env, "action_space") and all(
        callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec", "step")
    )


def convert_spec(spec: Any, is_action: bool, is_part: bool = False) -> Space:
    """The Gymnasium space for a dm_env spec.

    Args:
        spec: An array spec, or a mapping or sequence of specs.
        is_action: Whether it describes actions, in which bounded integers are discrete choices.
        is_part: Whether it lies within another spec. An observation of no fixed size is then left out.
    """
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, convert_spec(child, is_action, True)) for key, child in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple(convert_spec(child, is_action, True) for child in spec)
    dtype, shape = np.dtype(spec.dtype), tuple(spec.shape)
    if dtype.kind not in "biuf" or any(length < 0 for length in shape):
        if is_part and not is_action:
            return Unsized()
        raise InputError(f"Corral takes arrays of numbers with a fixed shape, not {spec}.")
    if hasattr(spec, "num_values"):
        return spaces.Discrete(int(spec.num_values))
    if dtype.kind == "b":
        return spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
    if not hasattr(spec, "minimum"):
        least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return spaces.Box(least, most, shape, dtype.type)
    low, high = (np.broadcast_to(bound, shape).copy() for bound in (spec.minimum, spec.maximum))
    if is_action and dtype.kind != "f":  # whole numbers between bounds are choices
        counts = high.astype(np.int64) - low + 1
        return spaces.MultiDiscrete(counts, start=low) if shape else spaces.Discrete(int(counts), start=int(low))
    return spaces.Box(low, high, shape, dtype.type)


def _as_specified(value: Any, spec: Any) -> Any:
    """The action with the spec's own dtypes and container types, about which dm_env is strict."""
    if isinstance(spec, Mapping):
        return {key: _as_specified(value[key], child) for key, child in spec.items()}
    if isinstance(spec, list | tuple):
        parts = [_as_specified(part, child) for part, child in zip(value, spec, strict=True)]
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    return np.asarray(value, spec.dtype)[()]


def _largest_discount(discount: Any) -> float:
    """There is one reward, so of several discounts the largest counts: the future is worthless only if all are 0."""
    if isinstance(discount, Mapping | list | tuple):
        return max(map(_largest_discount, discount.values() if isinstance(discount, Mapping) else discount))
    return float(np.max(discount))


def _find_renderer(env: Any) -> Any:
    return getattr(env, "render", None) or getattr(getattr(env, "physics", None), "render", None)


class DmEnv(ForeignEnv):
    """A last step with discount 0 is a termination, and with any other a truncation. `view` goes to `render`."""

    def __init__(self, env: Any, view: Mapping[str, Any] | None = None) -> None:
        self._view, self._discount = view or {}, 1.0
        self._action_spec = env.action_spec()
        self.observation_space = convert_spec(env.observation_spec(), is_action=False)
        self.action_space = convert_spec(self._action_spec, is_action=True)
        # The API has no seeds and no pictures. These are where dm_control keeps them.
        generators = getattr(getattr(env, "task", None), "random", None), getattr(env, "random_state", None)
        seeders = (getattr(owner, "seed", None) for owner in (env, *generators))
        self._seed = next(filter(callable, seeders), None)
        self._draw = _find_renderer(env)
        self.render_mode = "rgb_array" if self._draw else None
        self.metadata = {"render_modes": ["rgb_array"] if self._draw else [], "seedable": bool(self._seed)}
        self.metadata["discounts"] = True
        if not self._seed:
            self.metadata["plan"] = ["this dm_env has no seed method, so the run's seed does not reach it"]
        self.foreign = env

    def rebuild_with(self, build: Callable[[int], Any]) -> None:
        def rebuild(seed: int) -> None:
            self.close()
            self.foreign = build(seed)
            self._draw = _find_renderer(self.foreign)

        if not self._seed:
            self._seed = rebuild
            self.metadata |= {"seedable": True, "plan": []}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise InputError("A dm_env takes no reset options.")
        if seed is not None and self._seed:
            self._seed(seed)
        return self.foreign.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self.foreign.step(_as_specified(action, self._action_spec))
        last = bool(step.last())
        discount = float(not last) if step.discount is None else _largest_discount(step.discount)
        self._discount *= discount
        terminated = last and discount == 0
        return (
            step.observation,
            0.0 if step.reward is None else step.reward,
            terminated,
            last and not terminated,
            {},
        )

    def pop_discount(self) -> float:
        """The product of the discounts since the last call."""
        discount, self._discount = self._discount, 1.0
        return discount

    def render(self) -> Any:
        return self._draw(**self._view) if self._draw else None
