"""Players that need no training: a user's own controller, random play, and one fixed action."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError, suggestion
from corral.core.seeding import Stream, derive_generator
from corral.core.spaces import Array, Layout, describe
from corral.envs.engine.envs import Envs
from corral.envs.engine.values import as_array, unfit_value
from corral.envs.factories import parameters_of
from corral.nn.action_tables import UNBOUNDED, bounds, choice_sizes
from corral.nn.preprocessing import MASK_KEY
from corral.runs.playing import BasePlayer

RANDOM, NEUTRAL = "random", "neutral"
RANDOM_PLAY, NEUTRAL_ACTION = "random play", "the neutral action"  # as people read them
NewPlayer = Callable[[Envs], BasePlayer]


def check_controller(controller: Any) -> None:
    if isinstance(controller, str):
        if controller not in (RANDOM, NEUTRAL):
            hint = suggestion(controller, (RANDOM, NEUTRAL)) or " For a run or a file, pass corral.load(path)."
            raise InputError(f"As text, a controller is {RANDOM!r} or {NEUTRAL!r}, not {controller!r:.80}.{hint}")
    elif inspect.isclass(controller):
        raise InputError(f"Pass an instance of {controller.__name__}, and not the class.")
    elif not callable(getattr(controller, "predict", controller)):
        raise InputError(
            "A controller is a policy, a function of one observation, an object with predict, or 'random', "
            f"not {type(controller).__name__}."
        )


def neutral_action(layout: Layout) -> list[Array] | None:
    """All zeros, where a zero means no push. Among plain choices, number 0 is like any other."""
    for leaf in layout.leaves:
        low, high = bounds(leaf)
        has_zero = low <= 0 if isinstance(leaf.space, spaces.Box | spaces.MultiBinary) else low < 0
        if not (has_zero & (high >= 0)).all():
            return None
    return layout.allocate()


class FixedPlayer(BasePlayer):
    """Takes one action, given as an array for each leaf, in every step."""

    def __init__(self, envs: Envs, action: list[Array]) -> None:
        super().__init__(envs)
        self._action = action

    def act(self) -> list[Array]:
        return self._action


class RandomActions:
    """Uniform among the actions that the observation's key `mask` allows. Standard normal where there are no bounds."""

    def __init__(self, acted: Layout, observed: Layout, mask: str | None, generator: np.random.Generator) -> None:
        self._generator = generator
        self._leaves = [(leaf, np.clip(bounds(leaf), -1e300, 1e300)) for leaf in acted.leaves]
        choices = (leaf for leaf in acted.leaves if not isinstance(leaf.space, spaces.Box))
        options = sum(int(choice_sizes(leaf).sum()) for leaf in choices)
        self._mask = next(
            (index for index, leaf in enumerate(observed.leaves) if leaf.name == mask and leaf.size == options), None
        )

    def __call__(self, observations: list[Array]) -> list[Array]:
        count, generator, actions, column = len(observations[0]), self._generator, [], 0
        for leaf, (low, high) in self._leaves:
            is_whole, is_bounded = leaf.dtype.kind != "f", high - low < UNBOUNDED
            values = low + (high - low + is_whole) * generator.random((count, leaf.size))
            if isinstance(leaf.space, spaces.Box) and not is_bounded.all():
                normal = np.clip(np.clip(0, low, high) + generator.standard_normal(values.shape), low, high)
                values = np.where(is_bounded, values, normal)
            elif self._mask is not None and not isinstance(leaf.space, spaces.Box):
                for entry, size in enumerate(choice_sizes(leaf).tolist()):
                    is_allowed = observations[self._mask].reshape(count, -1)[:, column : column + size] != 0
                    values[:, entry] = low[entry] + (is_allowed + generator.random((count, size))).argmax(1)
                    column += size
            actions.append((np.floor(values) if is_whole else values).reshape(count, *leaf.shape))
        return actions


class RandomPlayer(BasePlayer):
    def __init__(self, envs: Envs, seed: int, mask: str | None = MASK_KEY) -> None:
        super().__init__(envs)
        generator = derive_generator(seed, Stream.RANDOM_PLAY)
        self._random = RandomActions(envs.action_layout, envs.observation_layout, mask, generator)

    def act(self) -> list[Array]:
        return self._random(self.envs.buffers.observations)


class ControllerCall:
    """Asks a user's function or object for one agent's actions, and carries the state that SB3's `predict` returns."""

    def __init__(self, controller: Any, acted: Layout, deterministic: bool) -> None:
        self._acted, self._deterministic = acted, deterministic
        self._predict = getattr(controller, "predict", controller)
        self._parameters = parameters_of(self._predict) if hasattr(controller, "predict") else {}
        self._state: Any = None
        self._steps = 0

    def __call__(self, observation: Any, is_first: bool) -> list[Array]:
        if is_first:
            self._state, self._steps = None, 0
        offered = {"state": self._state, "episode_start": np.array([is_first]), "deterministic": self._deterministic}
        result = self._predict(observation, **{name: offered[name] for name in offered if name in self._parameters})
        action = _as_action(result, self._acted)
        if isinstance(result, tuple) and len(result) == 2 and (action is None or "state" in self._parameters):
            action, self._state = _as_action(result[0], self._acted), result[1]
        if action is None:
            space = describe(self._acted.space)
            raise InputError(
                f"The controller returned {result!r:.80} at step {self._steps}, which is no action of {space}."
            )
        self._steps += 1
        return action


def reset_controller(controller: Any) -> None:
    if callable(reset := getattr(controller, "reset", None)):
        reset()


class FunctionPlayer(BasePlayer):
    """A function of one observation, or an object with `predict`. It may keep a state, so it plays only env 0."""

    plays_one_env = True

    def __init__(self, controller: Any, envs: Envs, deterministic: bool) -> None:
        super().__init__(envs)
        self._controller, self._call = controller, ControllerCall(controller, envs.action_layout, deterministic)
        self._others = RandomPlayer(envs, 0)  # a batched simulator needs an action for each of its envs

    def reset(self, seeds: list[int] | None) -> None:
        super().reset(seeds)
        reset_controller(self._controller)

    def act(self) -> list[Array]:
        envs = self.envs
        observation = envs.observation_layout.unflatten([leaf[0].copy() for leaf in envs.buffers.observations])
        action = self._call(observation, self.steps == 0)
        if envs.num_envs == 1:
            return action
        actions = self._others.act()
        for rows, own in zip(actions, action, strict=True):
            rows[0] = own
        return actions


def _as_action(value: Any, layout: Layout) -> list[Array] | None:
    """As with a plain loop, it is for the env to clip continuous values."""
    parts = []
    for leaf in layout.leaves:
        try:
            part = as_array(leaf.pick(value)).reshape(leaf.shape)
        except (LookupError, TypeError, ValueError):
            return None
        if part.dtype.kind not in "biuf" or not np.isfinite(part).all() or unfit_value(part, leaf.dtype) is not None:
            return None
        if not (isinstance(leaf.space, spaces.Box) or leaf.space.contains(part.astype(leaf.dtype))):
            return None
        parts.append(part)
    return parts
