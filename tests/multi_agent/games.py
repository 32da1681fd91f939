"""Small PettingZoo envs whose every number can be worked out by hand."""

import numpy as np
import pytest
from gymnasium import spaces

pettingzoo = pytest.importorskip("pettingzoo")


class Spaces:
    metadata = {"name": "game"}
    observed, acted = spaces.Box(0, 99, (1,)), spaces.Discrete(3)

    def observation_space(self, agent):
        return self.observed

    def action_space(self, agent):
        return self.acted


class Alternate(Spaces, pettingzoo.AECEnv):
    """Five moves, in turns. Move n, counted from 1, pays its mover n and the other 100 n. It forbids action n % 3."""

    possible_agents = ["player_0", "player_1"]

    def reset(self, seed=None, options=None):
        self.agents, self.moves = list(self.possible_agents), 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self._pass_turn()

    def _pass_turn(self):
        self.agent_selection = self.possible_agents[self.moves % 2]
        self.infos = {agent: {"action_mask": np.arange(3) != (self.moves + 1) % 3} for agent in self.agents}

    def observe(self, agent):
        return np.float32([self.moves])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        assert action != self.moves % 3
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: self.moves * (1 if agent == mover else 100) for agent in self.agents}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.moves == 5)
        return self._pass_turn()


class Shifts(Spaces, pettingzoo.ParallelEnv):
    """worker_0 dies in step 2, in which worker_1 joins. Step n pays n, and the fourth is the last."""

    possible_agents = ["worker_0", "worker_1"]

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["worker_0"], 0
        return {"worker_0": self.state()}, {"worker_0": {}}

    def state(self):
        return np.float32([self.steps])

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        told = self.possible_agents if self.steps == 2 else self.agents
        self.agents = [["worker_0"], ["worker_1"], ["worker_1"], []][self.steps - 1]
        return (
            {agent: self.state() + 10 * int(agent[-1]) for agent in told},
            dict.fromkeys(told, self.steps),
            {agent: self.steps == 2 and agent == "worker_0" for agent in told},
            dict.fromkeys(told, self.steps == 4),
            {agent: {} for agent in told},
        )


class Guess(Spaces, pettingzoo.ParallelEnv):
    """Each sees a number from 0 to 2, and scores by saying it; the listener in a larger space. `rivalry` is what the
    other loses by that."""

    possible_agents = ["speaker_0", "listener_0"]

    def __init__(self, rivalry=1):
        self.rivalry = rivalry

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker_0" else 4)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "generator"):
            self.generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.shown = {agent: np.float32([self.generator.integers(3)]) for agent in self.agents}
        return self.shown, {agent: {} for agent in self.agents}

    def step(self, actions):
        first, second = (float(actions[agent] == self.shown[agent][0]) for agent in self.agents)
        rewards = dict(zip(self.agents, (first - self.rivalry * second, second - self.rivalry * first), strict=True))
        self.agents = []
        return self.shown, rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), {}


class Tricks(Alternate):
    """Four players. Each move pays ±1 at random to the even ones, and that times `other_teams` to the odd ones."""

    possible_agents = [f"player_{number}" for number in range(4)]

    def __init__(self, other_teams, moves=8):
        self.other_teams, self.length, self.generator = other_teams, moves, np.random.default_rng(0)

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        super().reset()

    def _pass_turn(self):
        self.agent_selection, self.infos = self.possible_agents[self.moves % 4], {agent: {} for agent in self.agents}

    def step(self, action):
        self.moves, self._cumulative_rewards[self.agent_selection] = self.moves + 1, 0
        paid = self.generator.choice([-1, 1])
        self.rewards = {agent: paid * self.other_teams ** (int(agent[-1]) % 2) for agent in self.agents}
        self._accumulate_rewards()
        self._pass_turn()
        if self.moves == self.length:
            self.agents = []  # with no last turn for anyone
