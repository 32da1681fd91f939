"""A batch of planar drones in PyTorch, with the conventions of Isaac Lab. Each must fly to the origin in a wind.

corral check examples/tensor_simulator.py:Drones
corral train examples/tensor_simulator.py:Drones --time 30s --out runs/drones
corral export runs/drones
"""

import math

import torch
from gymnasium import spaces

import corral


class Drones:
    max_episode_length = 150

    def __init__(self, num_envs: int = 1024, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        # The wind is for the critic only: a real drone could not measure it.
        groups = {"policy": spaces.Box(-math.inf, math.inf, (7,)), "critic": spaces.Box(-math.inf, math.inf, (2,))}
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = spaces.Box(-math.inf, math.inf, (2,))
        self.generator = torch.Generator(device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.state = torch.zeros(num_envs, 8, device=device)  # position, velocity, angle, spin, wind
        self.spread = torch.tensor([2, 2, 0.5, 0.5, 0.5, 0.5, 1, 1], device=device)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self._restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self._observe(), {}

    def step(self, actions):
        left, right = (4.905 * (1 + actions.clamp(-1, 1))).unbind(1)  # 0 hovers
        position, velocity, angle, spin, wind = self.state.split([2, 2, 1, 1, 2], dim=1)
        for _ in range(2):
            acceleration = (left + right)[:, None] * torch.cat([-angle.sin(), angle.cos()], dim=1)
            acceleration[:, 1] -= 9.81
            velocity += 0.02 * (acceleration + 0.5 * (wind - velocity))
            spin += 0.02 * (2 * (right - left)[:, None] - spin)
            position += 0.02 * velocity
            angle += 0.02 * spin
        self.episode_length_buf += 1
        distance = position.norm(dim=1)
        rewards = 1 / (1 + distance.square())
        terminated = (distance > 5) | (angle[:, 0].abs() > 1.5)
        truncated = self.episode_length_buf >= self.max_episode_length
        self._restart(terminated | truncated)
        return self._observe(), rewards, terminated, truncated, {"distance": distance}

    def _restart(self, ended):
        fresh = self.spread * (2 * torch.rand(self.state.shape, generator=self.generator, device=self.device) - 1)
        self.state = torch.where(ended[:, None], fresh, self.state)
        self.episode_length_buf *= ~ended

    def _observe(self):
        angle = self.state[:, 4:5]
        seen = torch.cat([self.state[:, :4], angle.sin(), angle.cos(), self.state[:, 5:6]], dim=1)
        return {"policy": seen, "critic": self.state[:, 6:].clone()}


if __name__ == "__main__":
    with corral.Trainer(Drones, "auto") as trainer:
        print(trainer.learn(time="30s").evaluate(100))
