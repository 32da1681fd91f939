"""One served world: an env, and the protocol's rules for its episodes."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.engine.envs import Envs
from corral.integrations.dm_env_rpc.client.env import DISCOUNT, INTERRUPTED, RENDER, REWARD, RUNNING, TERMINATED
from corral.integrations.dm_env_rpc.client.served_spaces import ServedSpace, encode_spaces
from corral.integrations.dm_env_rpc.client.tensors import write_tensor
from corral.integrations.dm_env_rpc.server.fields import Field, fields_of, one_number, read_settings, specs_of
from corral.reporting.viewing.pictures import render


class World:
    """Offers an env under the names of its own spaces. A subclass may offer it under others.

    Args:
        open_envs: Opens one env with the given constructor arguments.
        env_kwargs: Those arguments.
        draws: Whether to offer pictures as the observation `render`.
    """

    seed_setting = "seed"

    def __init__(self, open_envs: Callable[[dict[str, Any]], Envs], env_kwargs: Mapping[str, Any], draws: bool) -> None:
        self.envs = envs = open_envs(dict(env_kwargs))
        self._condition = threading.Condition()  # any stream may reset or destroy a world
        self._state, self._reward, self._discount = INTERRUPTED, 0.0, 1.0
        self._latest_observations: list[Array] = []
        self._picture: Array | None = None  # the latest of this episode
        self._seed: int | None = None
        self._at_start = False  # whether the env has already begun the next episode
        self._interruption_pending = False
        self._actions, self._observations = self._fields()
        if draws:
            envs.reset_in_place()
            self._observations.append(Field(RENDER, spaces.Box(0, 255, render(envs, [0])[0].shape, np.uint8)))
        self.specs = specs_of(self._actions, self._observations)

    def _fields(self) -> tuple[list[Field], list[Field]]:
        """The actions and the observations."""
        return fields_of(self.envs.action_layout, "action"), [
            *fields_of(self.envs.observation_layout, "observation", taken=(REWARD, DISCOUNT, RENDER)),
            Field(REWARD, spaces.Box(-np.inf, np.inf, (), np.float64)),
            Field(DISCOUNT, spaces.Box(0, 1, (), np.float64)),
        ]

    def spaces(self) -> bytes:
        """The env's own spaces, for Corral's client."""
        parts = (
            ("action", self.envs.action_layout, self._actions),
            ("observation", self.envs.observation_layout, self._observations),
        )
        return encode_spaces(
            {
                kind: ServedSpace(layout, [field.name for field in fields[: len(layout.leaves)]])
                for kind, layout, fields in parts
            }
        )

    def _observed(self) -> list[Any]:
        """The value of each observation of `_fields`."""
        return [*self._latest_observations, self._reward, 0.0 if self._state == TERMINATED else self._discount]

    def _act(self, actions: list[Array]) -> None:
        for target, action in zip(self.envs.buffers.actions, actions, strict=True):
            target[0] = action

    def _setting_names(self, request: str) -> tuple[str, ...]:
        return () if request == "join_world" else (self.seed_setting,)

    def _apply(self, request: str, settings: Mapping[str, Array]) -> None:
        """Take the settings other than the seed, or raise and change nothing."""

    def configure(self, request: str, settings: Mapping[str, Any]) -> None:
        """Take the settings of a request. The next episode follows them, and any present one ends."""
        values = read_settings(settings, self._setting_names(request))
        with self._condition:
            name = self.seed_setting
            seed = one_number(values.pop(name), name, 0) if name in values else self._seed
            self._apply(request, values)
            self._seed, self._at_start = seed, self._at_start and not settings
            if request == "reset_world":
                self._interruption_pending = self._state == RUNNING
            else:
                self.end_episode()

    def end_episode(self) -> None:
        with self._condition:
            self._state, self._interruption_pending = INTERRUPTED, False
            self._condition.notify_all()

    def await_interruption(self, still_wanted: Callable[[], bool]) -> None:
        """Wait until the joined agent has heard that its episode is over."""
        with self._condition:
            while self._interruption_pending and still_wanted():
                self._condition.wait(0.1)

    def step(self, request: Any, response: Any) -> None:
        wanted = set(request.requested_observations)
        for uid in wanted:
            if not 0 < uid <= len(self._observations):
                raise InputError(f"There is no observation with UID {uid}.")
        with self._condition:
            self._discount = 1.0
            if self._interruption_pending:
                self._reward = 0.0
                self.end_episode()
            elif self._state == RUNNING:
                self._advance(self._read_actions(request.actions))
            else:
                self._start_episode()
            response.state, values = self._state, self._observed()
            for uid in wanted:
                value = values[uid - 1] if uid <= len(values) else self._draw()
                write_tensor(response.observations[uid], np.asarray(value, self._observations[uid - 1].dtype))

    def _draw(self) -> Array:
        """An env that has begun the next episode would show that one, so a last step repeats the picture before."""
        if self._picture is None or not self._at_start:
            self._picture = render(self.envs, [0])[0]
        return self._picture

    def _read_actions(self, tensors: Mapping[int, Any]) -> list[Array]:
        for uid in tensors:
            if not 0 < uid <= len(self._actions):
                raise InputError(f"There is no action with UID {uid}.")
        return [
            field.read(tensors[uid]) if uid in tensors else field.idle for uid, field in enumerate(self._actions, 1)
        ]

    def _start_episode(self) -> None:
        if not self._at_start:
            self.envs.reset_in_place([self._seed])
        self._latest_observations = [leaf[0].copy() for leaf in self.envs.buffers.observations]
        self._state, self._reward, self._seed, self._at_start = RUNNING, 0.0, None, False
        self._picture = None

    def _advance(self, actions: list[Array]) -> None:
        buffers = self.envs.buffers
        self._act(actions)
        self._state = INTERRUPTED  # and so it stays if the env raises
        self.envs.step_in_place()
        self._reward = buffers.rewards[0]
        if self.envs.metadata.get("discounts"):
            (self._discount,) = self.envs.call("pop_discount")
        if not (buffers.terminated[0] or buffers.truncated[0]):
            self._state, self._latest_observations = RUNNING, [leaf[0].copy() for leaf in buffers.observations]
            return
        self.envs.pop_episodes()
        self._state = TERMINATED if buffers.terminated[0] else INTERRUPTED
        self._at_start = self.envs.engine.description.batch_size is None or not buffers.may_await_reset(0)
        if buffers.has_final[0]:
            self._latest_observations = [leaf[0].copy() for leaf in buffers.final_observations]

    def close(self) -> None:
        with self._condition:
            self.end_episode()
            self.envs.close()
