"""A simulator of your own, trained and scored. Run it with `python examples/own_simulator.py`, or:

corral check examples/own_simulator.py:Dock
corral train examples/own_simulator.py:Dock --time 30s --out runs/dock    # Ctrl-C saves and exits
corral resume runs/dock
corral video runs/dock
corral export runs/dock
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import corral


class Dock(gymnasium.Env):
    """Bring a drifting boat to rest at the centre."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, current=0.1, render_mode=None):
        self.observation_space = spaces.Dict(position=spaces.Box(-2, 2, (2,)), velocity=spaces.Box(-2, 2, (2,)))
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)  # thrust
        self.current, self.render_mode = current, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # seeds self.np_random
        self.position, self.velocity, self.steps = self.np_random.uniform(-1, 1, 2), np.zeros(2), 0
        return self.observe(), {}

    def step(self, action):
        self.velocity = (0.9 * self.velocity + 0.1 * (action + self.np_random.normal(0, self.current, 2))).clip(-2, 2)
        self.position = (self.position + 0.1 * self.velocity).clip(-2, 2)
        self.steps += 1
        distance = np.linalg.norm(self.position)
        docked = bool(distance < 0.15 and np.linalg.norm(self.velocity) < 0.4)
        out_of_time = self.steps >= 100  # the task is not over, so this truncates and does not terminate
        return self.observe(), -distance, docked, out_of_time, {"is_success": docked}

    def observe(self):
        return {"position": np.float32(self.position), "velocity": np.float32(self.velocity)}

    def render(self):
        frame = np.full((128, 128, 3), (20, 60, 110), np.uint8)
        frame[60:68, 60:68] = 200, 160, 90
        column, row = (64 + 30 * self.position).astype(int)
        frame[row - 3 : row + 3, column - 3 : column + 3] = 255
        return frame


if __name__ == "__main__":
    with corral.Trainer(Dock, env_kwargs={"current": 0.2}, seed=0) as trainer:
        trainer.learn(50_000)
        print(trainer.evaluate(episodes=20))
