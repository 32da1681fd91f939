"""One race, with PettingZoo's parallel API."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.core.errors import InputError, import_extra
from corral.core.spaces import Layout, Space
from corral.envs.multi_agent.joint import ACTS, REWARD, SUCCESS, TERMINATED, TRUNCATED
from corral.sims.racer.race import RaceVectorEnv
from corral.sims.vector_env import Info


class RaceEnv(import_extra("pettingzoo", "pettingzoo").ParallelEnv):  # type: ignore[misc]
    """`corral/Race-v0` for other libraries. It takes that env's arguments, such as `cars` and `map`."""

    def __init__(self, **arguments: Any) -> None:
        self._races = races = RaceVectorEnv(1, **arguments)
        self.possible_agents, self.agents, self.render_mode = list(races.agents), list[str](), races.render_mode
        self.metadata = {name: races.metadata[name] for name in ("render_modes", "render_fps", "is_opposed")}
        self.metadata["name"] = "corral/Race-v0"
        self._observed, self._acted = races.single_observation_space["agents"][0], races.single_action_space[0]  # type: ignore[index]

    def observation_space(self, agent: str) -> Space:
        return self._observed  # type: ignore[no-any-return]

    def action_space(self, agent: str) -> Space:
        return self._acted  # type: ignore[no-any-return]

    def _first_row(self, joint: Any) -> Any:
        layout = Layout(self._races.single_observation_space)
        return layout.unflatten([leaf[0] for leaf in layout.flatten(joint)])

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        self.agents = list(self.possible_agents)
        observations = self._first_row(self._races.reset(seed=seed)[0])["agents"]
        return dict(zip(self.agents, observations, strict=True)), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Info, Info, Info, Info, Info]:
        if missing := [agent for agent in self.agents if agent not in actions]:
            raise InputError(f"The race needs an action for {missing[0]}.")
        if not self.agents:
            return {}, {}, {}, {}, {}
        given = [[actions[agent] if agent in self.agents else np.zeros(2)] for agent in self.possible_agents]
        joint, *_, info = self._races.step(given)
        joint = info["final_obs"][0] if "final_obs" in info else self._first_row(joint)
        cars = {agent: self.possible_agents.index(agent) for agent in self.agents}
        status, has_won = joint["status"], self._races.winners(is_over="final_obs" in info)[0]
        self.agents = [agent for agent, car in cars.items() if status[car, ACTS]]
        return (
            {agent: joint["agents"][car] for agent, car in cars.items()},
            {agent: float(status[car, REWARD]) for agent, car in cars.items()},
            {agent: bool(status[car, TERMINATED]) for agent, car in cars.items()},
            {agent: bool(status[car, TRUNCATED]) for agent, car in cars.items()},
            {agent: {} if status[car, ACTS] else {SUCCESS: bool(has_won[car])} for agent, car in cars.items()},
        )

    def render(self) -> Any:
        return self._races.render_envs([0])[0] if self.render_mode else None

    def close(self) -> None:
        self._races.close()
