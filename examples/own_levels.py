"""A simulator of your own whose levels evolve.

Run it with `python examples/own_levels.py`, or with `corral evolve examples/own_levels.py:Maze`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

SIZE = 7
MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)


class Mazes:
    """A level is a grid with 1 for a wall. Only `generate` and `mutate` are required."""

    defaults = {"threshold": 0.5}

    def generate(self, seed):
        walls = np.random.default_rng(seed).random((SIZE, SIZE)) < 0.2
        walls[0, 0] = walls[-1, -1] = False
        return walls.astype(int)

    def mutate(self, level, seed):
        row, column = divmod(np.random.default_rng(seed).integers(1, SIZE * SIZE - 1), SIZE)
        level[row][column] ^= 1
        return level

    def simplest(self):
        return np.zeros((SIZE, SIZE), int)

    def measure(self, level):
        return {"walls": np.sum(level)}

    def draw(self, level):
        return np.array([(235, 230, 215), (60, 60, 80)], np.uint8)[np.array(level)]


class Maze(gymnasium.Env):
    """Walk from one corner to the other, seeing two cells each way."""

    observation_space = spaces.Box(0, 1, (27,), np.float32)
    action_space = spaces.Discrete(len(MOVES))
    level_space = Mazes()

    def __init__(self):
        self.level = self.level_space.generate(0)

    def load_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.walls, self.row, self.column, self.steps = np.pad(self.level, 2, constant_values=1), 0, 0, 0
        return self.observe(), {}

    def step(self, action):
        row, column = self.row + MOVES[action][0], self.column + MOVES[action][1]
        if not self.walls[row + 2, column + 2]:
            self.row, self.column = row, column
        self.steps += 1
        arrived = self.row == self.column == SIZE - 1
        return self.observe(), float(arrived), arrived, self.steps >= 50, {"is_success": arrived}

    def observe(self):
        view = self.walls[self.row : self.row + 5, self.column : self.column + 5]
        return np.append(view, [self.row / SIZE, self.column / SIZE]).astype(np.float32)


if __name__ == "__main__":
    from corral.curricula import Evolver

    with Evolver(Maze, curriculum="accel", eval_episodes=100, seed=0) as evolver:
        evolver.learn(200_000)
        print(evolver.evaluate())
