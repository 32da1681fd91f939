"""Small simulators, each with one of the faults that a verdict names."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Signal(gymnasium.Env):
    """Healthy: each step shows a sign, and pays 1 for the action that matches it."""

    observation_space, action_space, length = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def observe(self):
        self.sign = self.np_random.choice([-1.0, 1.0]) * self.np_random.uniform(0.5, 1)
        return np.array([self.sign], np.float32)

    def outcome(self, action):
        """The reward, whether the episode terminates, and the info."""
        return float(action == (self.sign > 0)), False, {}

    def step(self, action):
        self.age += 1
        reward, terminated, info = self.outcome(action)
        return self.observe(), reward, terminated, self.age >= self.length, info


class Battery(Signal):
    """Trading at a price gains less than it wears the battery, unless `wear` is low."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, wear=3.0):
        self.wear = wear

    def outcome(self, action):
        gain, wear = self.sign * float(action[0]), self.wear * abs(float(action[0]))
        return gain - wear - 0.5, False, {"gain": gain, "wear": wear, "price": self.sign, "mode": "trading"}


class Barren(Signal):
    def outcome(self, action):
        return 0.0, False, {}


class Lazy(Signal):
    """One action pays, whatever the observation."""

    def outcome(self, action):
        return float(action == 1), False, {}


class Greedy(Signal):
    """More is always better."""

    action_space = spaces.Box(-1, 1, (1,))

    def outcome(self, action):
        return float(action[0]), False, {}


class Quitter(Signal):
    """Each step costs, and action 1 ends the episode for little."""

    action_space = spaces.Discrete(4)

    def outcome(self, action):
        return -1.0, bool(action == 1), {}


class Drowned(Signal):
    def outcome(self, action):
        terms = {"alive": 100.0, "task": 0.01 * float(action == (self.sign > 0))}
        return sum(terms.values()), False, {"terms": terms}


class DeadSensor(Signal):
    observation_space = spaces.Box(-1, 1, (2,))

    def observe(self):
        return np.append(super().observe(), np.float32(0.25))


class Blind(Signal):
    def observe(self):
        return 0 * super().observe()


class Alternating(Signal):
    """It pays for changing the action, and hides the last one, so only chance can."""

    def outcome(self, action):
        is_new, self.last = self.age > 1 and action != self.last, action
        return float(is_new), False, {}

    def observe(self):
        return 1e-3 * super().observe() if self.age == 0 else np.zeros(1, np.float32)


class Slow(Signal):
    def outcome(self, action):
        time.sleep(0.002)
        return super().outcome(action)


class Strict(Signal):
    """It raises at an action that a trained policy never takes, once `is_strict` is set."""

    is_strict = False

    def outcome(self, action):
        if Strict.is_strict and action != (self.sign > 0):
            raise ValueError("illegal move")
        return super().outcome(action)
