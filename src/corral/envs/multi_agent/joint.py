"""The joint form of a simulator with several agents, which workers, Ray and restarts handle like any other env.

Its action is a tuple with an entry for each possible agent, of which it reads those whose turn it is. Its observation
has `agents`, a tuple of each one's latest observation, `status`, and on request the simulator's `state`. Its reward
is the mean over the agents, and its episode ends when the last of them has. `metadata` has their names: `joint_agents`.

`status` has a row for each agent, with the columns below. An agent's reward is all that it has earned since its last
action, and is shown once: when it must act again, or when its episode ends.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Layout, Space

REWARD, TERMINATED, TRUNCATED, ACTS = range(4)
STATE = "state"
# In the metrics of an episode, with an agent's name and a slash in front of all but the first.
LENGTH, RETURN, SUCCESS = "length", "return", "is_success"


def joint_spaces(
    observations: Sequence[Space], actions: Sequence[Space], state: Space | None = None
) -> tuple[spaces.Dict, Space]:
    low, high = (np.tile(row, (len(actions), 1)) for row in ([-np.inf, 0, 0, 0], [np.inf, 1, 1, 1]))
    parts = [("agents", spaces.Tuple(observations)), ("status", spaces.Box(low, high, dtype=np.float64))]
    return spaces.Dict([*parts, *([] if state is None else [(STATE, state)])]), spaces.Tuple(actions)


def role_of(agent: str) -> str:
    """Its name without the number at the end: `adversary` for `adversary_2`."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


@dataclass(frozen=True)
class Roster:
    """What the joint spaces and the metadata say about the agents."""

    agents: list[str]
    observation_spaces: list[Space]
    action_spaces: list[Space]
    state_space: Space | None
    takes_turns: bool
    is_opposed: bool  # where the simulator declares that each agent plays for itself
    has_masks_in_info: bool  # then each observation is wrapped, as with `action_mask=env`

    @classmethod
    def of(cls, observations: Any, actions: Any, metadata: dict[str, Any]) -> "Roster | None":
        """None for an ordinary env."""
        if not metadata.get("joint_agents"):
            return None
        flags = (bool(metadata.get(name)) for name in ("takes_turns", "is_opposed", "has_masks_in_info"))
        own = list(observations["agents"].spaces), list(actions.spaces), observations.spaces.get(STATE)
        return cls(list(metadata["joint_agents"]), *own, *flags)

    def layouts(self, agent: int) -> tuple[Layout, Layout]:
        return Layout(self.observation_spaces[agent]), Layout(self.action_spaces[agent])


def with_state(env: Any) -> Any:
    """A marker among the wrappers: where `corral.envs.resolve` finds it, the joint form gets the key `state`."""
    return env
