"""Each agent's part of the buffers of joint envs."""

from collections.abc import Sequence

import numpy as np

from corral.core.spaces import Array, Leaf
from corral.envs.engine.envs import Envs
from corral.envs.multi_agent.joint import STATE, Roster


def roster_of(envs: Envs) -> Roster | None:
    return Roster.of(envs.single_observation_space, envs.single_action_space, envs.metadata)


class AgentViews:
    """Lists by agent, of an array for each leaf of its space with a row for each env.

    Attributes:
        status: Of (envs, agents, columns). `final_status` is that of a step which ended an env's episode.
        state: The leaves of the simulator's state, if it was asked for.
    """

    def __init__(self, envs: Envs) -> None:
        roster = roster_of(envs)
        assert roster
        self.roster, self.buffers = roster, envs.buffers

        def part(arrays: list[Array], leaves: Sequence[Leaf], *path: object) -> list[Array]:
            return [array for array, leaf in zip(arrays, leaves, strict=True) if leaf.path[: len(path)] == path]

        seen, agents, buffers = envs.observation_layout.leaves, range(len(roster.agents)), envs.buffers
        self.observations, self.finals = (
            [part(arrays, seen, "agents", agent) for agent in agents]
            for arrays in (buffers.observations, buffers.final_observations)
        )
        self.actions = [part(buffers.actions, envs.action_layout.leaves, agent) for agent in agents]
        (self.status,), (self.final_status,) = (
            part(one, seen, "status") for one in (buffers.observations, buffers.final_observations)
        )
        self.state, self.final_state = (
            part(one, seen, STATE) for one in (buffers.observations, buffers.final_observations)
        )

    def status_of_step(self) -> tuple[Array, Array]:
        """Which envs' episodes the latest step has ended, and the agents' status after it, before any reset."""
        is_over = self.buffers.terminated | self.buffers.truncated
        return is_over, np.where(is_over[:, None, None], self.final_status, self.status)
