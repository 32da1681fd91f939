"""A dm_env_rpc world as a Gymnasium env."""

import functools
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from corral.core.errors import InputError, SimulatorError
from corral.core.spaces import Array
from corral.integrations.dm_env_rpc.client.options import RemoteOptions
from corral.integrations.dm_env_rpc.client.session import Session
from corral.integrations.dm_env_rpc.client.specs import Slot
from corral.integrations.dm_env_rpc.client.tensors import TensorError, read_flat, read_tensor, write_tensor

REWARD, DISCOUNT, RENDER = "reward", "discount", "render"
RUNNING, TERMINATED, INTERRUPTED = pb.RUNNING, pb.TERMINATED, pb.INTERRUPTED
Info = dict[str, Any]


class SessionEnv(gymnasium.Env[Any, Any]):
    """Episodes, action repeat and the time limit. A subclass builds the requests and reads the replies."""

    def __init__(self, session: Session, options: RemoteOptions, can_draw: bool, plan: list[str]) -> None:
        self.session = session
        self._repeat, self._limit = options.action_repeat, options.max_episode_steps
        self._has_reset_settings = bool(options.reset)
        self._running = False  # as the server sees it
        self._steps = 0
        self.render_mode = "rgb_array" if can_draw else None
        plan = plan + ([f"each action is repeated {self._repeat} times"] if self._repeat > 1 else [])
        plan += [f"game logs go to {session.game.log.parent}"] if session.game else []
        plan += [] if session.seed_setting else ["no seed_setting, so the run's seed does not reach the server"]
        modes = ["rgb_array"] if can_draw else []
        self.metadata = {"render_modes": modes, "seedable": bool(session.seed_setting), "plan": plan}

    def _request(self, action: Any | None) -> Any:
        """The step that applies this action. With None, the one that starts an episode."""
        raise NotImplementedError

    def _outcome(self, reply: Any) -> tuple[float, bool, bool]:
        """The reward, and whether the episode terminated or was truncated."""
        raise NotImplementedError

    def _observe(self, reply: Any) -> Any:
        raise NotImplementedError

    def _before_episode(self) -> None:
        pass

    def _last_info(self, reward: float) -> Info:
        return {}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        if options:
            raise InputError("A dm_env_rpc env takes no reset options. Give reset settings in env_kwargs.")
        self._before_episode()
        if self._running or self._has_reset_settings or (seed is not None and self.session.seed_setting):
            self.session.reset(seed)
        reply = self.session.call(self._request(None))
        if reply.state != RUNNING:
            raise SimulatorError("The server did not start an episode: its first step is not RUNNING.")
        self._running, self._steps = True, 0
        return self._observe(reply), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        request, total = self._request(action), 0.0
        for _ in range(self._repeat):
            reply = self.session.call(request)
            reward, terminated, truncated = self._outcome(reply)
            total += reward
            if terminated or truncated:
                self._running = False
                break
        self._steps += 1
        truncated |= self._limit is not None and self._steps >= self._limit and not terminated
        return (
            self._observe(reply),
            total,
            terminated,
            truncated,
            self._last_info(total) if terminated or truncated else {},
        )

    def close(self) -> None:
        self.session.close()


class RemoteEnv(SessionEnv):
    """The env of a server that follows the protocol, with spaces made from its specs."""

    def __init__(self, session: Session, options: RemoteOptions, render_mode: str | None) -> None:
        offered = session.observations
        reward = options.reward or (REWARD if REWARD in offered.usable else None)
        self._reward = offered.slot(reward) if reward else None
        discounts = [name for name in offered.usable if name.partition(".")[0] == DISCOUNT]
        self._discounts = [offered.slot(name) for name in discounts]
        names = options.observations or [name for name in offered.usable if name not in (reward, *discounts, RENDER)]
        is_whole = offered.served and not options.observations and reward not in offered.served.names
        self._observation_layout, self._observed = (
            offered.as_served() if is_whole else offered.choose(dict.fromkeys(names))
        )
        # A mask has the order of the server's actions.
        actions, is_masked = session.actions, any(name.endswith("action_mask") for name in names)
        self._action_layout, self._acted = (
            actions.as_served()
            if actions.served and not options.actions
            else actions.choose(
                options.actions or dict.fromkeys(actions.usable), is_masked and options.profile != "none"
            )
        )
        self.observation_space, self.action_space = self._observation_layout.space, self._action_layout.space

        candidates = [name for name in (RENDER, *names, *offered.usable) if name in offered.usable]
        pictures = [offered.slot(options.picture)] if options.picture else map(offered.slot, candidates)
        self._picture = next((slot for slot in pictures if options.picture or _is_picture(slot)), None)
        self._always_draws, self._was_drawn = render_mode is not None, False
        self._last_picture: Any = None  # the latest reply that holds one
        self._request_for_choice = functools.lru_cache(self._new_request)
        self._uids = _uids([*self._observed, self._reward, *self._discounts])
        self._uids_with_picture = _uids([*self._observed, self._reward, *self._discounts, self._picture])

        left_out = ([] if options.observations else offered.unusable) + ([] if options.actions else actions.unusable)
        plan = [f"left out, as not numbers of a fixed shape: {', '.join(left_out)}"] if left_out else []
        plan += [] if reward else ["the server gives no rewards"]
        super().__init__(session, options, self._picture is not None, plan)
        self.metadata["discounts"] = bool(discounts)
        self._discount_so_far = 1.0

    def pop_discount(self) -> float:
        discount, self._discount_so_far = self._discount_so_far, 1.0
        return discount

    def _request(self, action: Any | None) -> Any:
        # A picture comes only with a step. Request one when an episode starts, and whenever the last one was rendered.
        draws, self._was_drawn = action is None or self._was_drawn or self._always_draws, False
        if isinstance(action, np.integer):
            return self._request_for_choice(int(action), draws)
        return self._new_request(action, draws)

    def _new_request(self, action: Any | None, draws: bool) -> Any:
        request = pb.EnvironmentRequest()
        request.step.requested_observations.extend(self._uids_with_picture if draws else self._uids)
        if action is not None:
            for slot, part in zip(self._acted, self._action_layout.flatten(action), strict=True):
                write_tensor(request.step.actions[slot.uid], np.asarray(part, slot.dtype).reshape(slot.shape))
        return request

    def _outcome(self, reply: Any) -> tuple[float, bool, bool]:
        reward = read_number(reply, self._reward) if self._reward else 0.0
        # Of several discounts the largest counts, as in a dm_env.
        discounts = (float(read_slot(reply, slot, flat=True).max(initial=0)) for slot in self._discounts)
        discount = max(discounts, default=float(reply.state != TERMINATED))
        self._discount_so_far *= discount
        if reply.state == RUNNING:
            return reward, False, False
        if reply.state not in (TERMINATED, INTERRUPTED):
            raise SimulatorError("The server's step has no state: it must be RUNNING, TERMINATED or INTERRUPTED.")
        return reward, discount == 0, discount != 0

    def _observe(self, reply: Any) -> Any:
        if self._picture and self._picture.uid in reply.observations:
            self._last_picture = reply
        parts = [
            np.array(read_slot(reply, slot), leaf.dtype)
            for slot, leaf in zip(self._observed, self._observation_layout.leaves, strict=True)
        ]
        return self._observation_layout.unflatten(parts)

    def render(self) -> Any:
        if self._picture is None:
            raise InputError("The server offers no picture. Name an observation with picture=, or serve with --render.")
        self._was_drawn = True
        return None if self._last_picture is None else read_slot(self._last_picture, self._picture).copy()


def _is_picture(slot: Slot) -> bool:
    return slot.dtype == np.uint8 and len(slot.shape) == 3 and slot.shape[2] in (1, 3, 4)


def _uids(slots: Iterable[Slot | None]) -> list[int]:
    return sorted({slot.uid for slot in slots if slot})


def read_slot(reply: Any, slot: Slot, flat: bool = False) -> Array:
    if slot.uid not in reply.observations:
        raise SimulatorError(f"The server's step lacks the observation {slot.name!r}.")
    try:
        tensor = reply.observations[slot.uid]
        return read_flat(tensor) if flat else read_tensor(tensor, slot.shape)
    except TensorError as error:
        raise SimulatorError(f"The server's observation {slot.name!r} {error}.") from None


def read_number(reply: Any, slot: Slot) -> float:
    values = read_slot(reply, slot, flat=True)
    if values.size != 1:
        raise SimulatorError(f"The server's observation {slot.name!r} has {values.size} values, not one.")
    return float(values[0])
