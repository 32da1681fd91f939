"""A home battery that trades on the power market: corral train examples/battery.py:Battery --time 20s

With the default wear, no trade pays, and the run's verdict says so. docs/tutorial.md goes on from there.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

HOURS = 48


class Battery(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (3,))  # the price, its trend and the charge
    action_space = spaces.Box(-1, 1, (1,))  # sell, or buy

    def __init__(self, wear=1.0):
        self.wear = wear

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.phase = 0, 0.0, self.np_random.uniform(0, 2 * np.pi)
        return self.observe(), {}

    def observe(self):
        angle = self.phase + self.hour * np.pi / 12
        self.price = 1 + 0.6 * np.sin(angle) + self.np_random.normal(0, 0.05)
        return np.array([self.price, np.cos(angle), self.charge], np.float32)

    def step(self, action):
        power = float(action[0])
        bought = np.clip(self.charge + power / 2, 0, 2) - self.charge
        self.hour, self.charge = self.hour + 1, self.charge + bought
        terms = {"trading": -self.price * bought, "wear": -self.wear * abs(power), "standby": -0.1}
        return self.observe(), sum(terms.values()), False, self.hour == HOURS, {**terms, "charge": self.charge}
