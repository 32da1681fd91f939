"""Envs whose returns depend on the level alone, so that tests know what a curriculum must find."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Rungs:
    def __init__(self, count=10**6):
        self.count = count

    def generate(self, seed):
        return {"rung": np.int64(seed % self.count)}

    def mutate(self, level, seed):
        level["rung"] += 1
        return level

    def measure(self, level):
        return {"rung": level["rung"]}


def payout(level):
    return 1 / (1 + level["rung"] % 16)


class Ladder(gymnasium.Env):
    """An episode takes 3 to 7 steps by its level, and then pays `payout`. It can save its state, but not its level."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, count=10**6, simplest=None, continuous=False):
        self.level_space = Rungs(count)
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))
        if simplest is not None:
            self.level_space.simplest = lambda: {"rung": simplest}
        self.loaded, self.played = None, []

    def load_level(self, level):
        self.loaded = level["rung"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung, self.steps = self.loaded or 0, 0
        self.played.append(self.loaded)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps >= 3 + self.rung % 5
        return self.observe(), payout({"rung": self.rung}) * ended, ended, False, {}

    def observe(self):
        return np.array([self.rung % 16, self.steps], np.float32)

    def get_state(self):
        return {"place": np.array([self.rung, self.steps])}

    def set_state(self, state):
        self.rung, self.steps = state["place"].tolist()


class OneLadderForAll(VectorEnv):
    """Batched, with a `load_level` that reaches every env."""

    level_space = Rungs()

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = Ladder.observation_space, Ladder.action_space
        self.observation_space = batch_space(Ladder.observation_space, num_envs)
        self.action_space = batch_space(Ladder.action_space, num_envs)

    def load_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.num_envs, 2), np.float32), {}

    def step(self, actions):
        ended = np.ones(self.num_envs, bool)
        return self.reset()[0], ended * payout(self.level), ended, ~ended, {}
