"""Toy envs that several test folders share. Workers import this module, so it stays light."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes 0 after a reset, adds 1 each step and pays 1 a step. `limit` truncates, or terminates."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, limit=3, terminate=False, render_mode=None):
        self.observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.limit, self.terminate, self.render_mode = limit, terminate, render_mode
        self.count = self.renders = 0
        self.resets = []  # (seed, options) of each

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        ended = self.count >= self.limit
        observation = np.array([self.count], np.float32)
        return observation, 1.0, ended and self.terminate, ended and not self.terminate, {}

    def render(self):
        self.renders += 1
        return np.full((16, 16, 3), self.count % 256, np.uint8)


class RandomWalk(gymnasium.Env):
    """A noisy walk that can save its state. It succeeds by leaving on the right."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.position = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        return self.position.astype(np.float32), {"start": self.position[0]}

    def step(self, action):
        self.position += self.np_random.normal(size=2) + (action - 0.5)
        x, y = self.position
        info = {"is_success": bool(x > 0), "episode_metrics": {"height": y}} if abs(x) > 3 else {"x": x}
        return self.position.astype(np.float32), x, abs(x) > 3, False, info

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]
