"""MiniGrid's MultiRoom with one to eight rooms, batched so that millions of steps take seconds, and PLR as published.

The layouts are MiniGrid's own, and `check_against_minigrid` holds the rules to it. A level is a layout's seed.
The paper's agent (arXiv:2010.03934) sees the whole grid with north up, which costs hours on a CPU. This one sees the
9x9 cells around it with north up, its direction, and how many doors lie between it and the goal.
"""

import functools

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from minigrid.envs import MultiRoomEnv

from corral.core.spaces import set_spaces
from corral.curricula.replay import PrioritizedReplay
from corral.curricula.rounds import Entry, Round

ROOMS, TRAINING_LEVELS, MAX_STEPS, MARGIN = 8, 4000, 160, 6
FLOOR, WALL, CLOSED, OPEN, GOAL = range(5)
LEFT, RIGHT, FORWARD, TOGGLE = 0, 1, 2, 5
SIDE = 25 + 2 * MARGIN
AHEAD = np.array([SIDE, 1, -SIDE, -1])  # cell SIDE * x + y; the directions are east, south, west and north
VIEW = np.add.outer(np.arange(-4, 5) * SIDE, np.arange(-4, 5)).ravel()
CHANNELS = np.eye(5, dtype=np.float32)[:, 1:]
ONE_HOT = np.eye(ROOMS, dtype=np.float32)
_original = MultiRoomEnv(1, ROOMS)


@functools.cache
def layout(seed: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The cells, the doors from each to the goal, and the agent's cell and direction."""
    _original.reset(seed=seed)
    kinds = [
        FLOOR if one is None else {"wall": WALL, "door": CLOSED, "goal": GOAL}[one.type] for one in _original.grid.grid
    ]
    cells, (x, y) = np.pad(np.reshape(kinds, (25, 25)).T, MARGIN).astype(np.uint8).ravel(), _original.agent_pos
    doors = np.zeros((25, 25), np.uint8)
    for number, room in enumerate(reversed(_original.rooms)):
        doors[room.top[0] : room.top[0] + room.size[0], room.top[1] : room.top[1] + room.size[1]] = number
    return cells, np.pad(doors, MARGIN).ravel(), SIDE * (x + MARGIN) + y + MARGIN, _original.agent_dir


class Seeds:
    def generate(self, seed):
        """A run draws its training seeds from 2**20 up."""
        return seed % TRAINING_LEVELS if seed >= 2**20 else TRAINING_LEVELS + seed

    def mutate(self, level, seed):
        return self.generate(seed)

    def measure(self, level):
        return {"rooms": layout(level)[1].max() + 1}


class MultiRoom(VectorEnv):
    level_space = Seeds()

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP, "holds_next_level": True}
        set_spaces(self, spaces.Box(0, 1, (4 * len(VIEW) + ROOMS + 4,)), spaces.Discrete(7))
        (self.cells, self.doors), self.rows = np.zeros((2, num_envs, SIDE**2), np.uint8), np.arange(num_envs)
        self.levels, self.places, self.ways, self.steps = np.zeros((4, num_envs), int)

    def call_envs(self, indices, name, level):
        self.levels[indices] = level
        return [None] * len(indices)

    def _restart(self, rows):
        for row in rows:
            self.cells[row], self.doors[row], self.places[row], self.ways[row] = layout(int(self.levels[row]))
        self.steps[rows] = 0

    def _observe(self, rows):
        seen = self.cells.take((rows * SIDE**2 + self.places[rows])[:, None] + VIEW)
        doors, ways = ONE_HOT[self.doors[rows, self.places[rows]]], ONE_HOT[self.ways[rows], :4]
        return np.hstack([CHANNELS.take(seen, axis=0).reshape(len(rows), -1), doors, ways])

    def reset(self, *, seed=None, options=None):
        self._restart(self.rows)
        return self._observe(self.rows), {}

    def step(self, actions):
        self.steps += 1
        front = self.places + AHEAD[self.ways]
        kinds, moves = self.cells[self.rows, front], actions == FORWARD
        toggles = (actions == TOGGLE) & ((kinds == OPEN) | (kinds == CLOSED))
        self.cells[self.rows[toggles], front[toggles]] = OPEN + CLOSED - kinds[toggles]
        self.places = np.where(moves & (kinds != WALL) & (kinds != CLOSED), front, self.places)
        self.ways = (self.ways + (actions == RIGHT) - (actions == LEFT)) % 4
        terminated, truncated = moves & (kinds == GOAL), self.steps >= MAX_STEPS
        rewards, ended = terminated * (1 - 0.9 * self.steps / MAX_STEPS), np.flatnonzero(terminated | truncated)
        observations, info = self._observe(self.rows), {}
        if len(ended):
            info = {"final_obs": observations.copy(), "final_info": {"is_success": terminated}}
            self._restart(ended)
            observations[ended] = self._observe(ended)
        return observations, rewards, terminated, truncated, info


def check_against_minigrid(episodes: int = 60) -> None:
    ours, theirs, generator, wins = MultiRoom(1), MultiRoomEnv(1, ROOMS), np.random.default_rng(0), 0
    for seed in range(episodes):
        ours.levels[0], is_over = seed, False
        ours.reset(), theirs.reset(seed=seed)
        while not is_over:
            assert (*np.divmod(ours.places[0], SIDE), ours.ways[0]) == (
                *np.add(theirs.agent_pos, MARGIN),
                theirs.agent_dir,
            )
            action = generator.choice([LEFT, RIGHT, FORWARD, FORWARD, FORWARD, TOGGLE, 3])
            _, reward, *endings, _ = theirs.step(action)
            assert np.allclose(np.ravel(ours.step(np.array([action]))[1:4]), [reward, *endings])
            is_over, wins = any(endings), wins + endings[0]
    assert wins


class PublishedReplay(PrioritizedReplay):
    """It holds every level that it has seen, replays by the share that it has seen, and draws with replacement."""

    draws = 0

    def plan(self, count):
        settings, buffer, rounds = self.settings, self.buffer, []
        held = {entry.level for entry in buffer}
        by_rank = (np.argsort(np.argsort(-self.priorities(buffer))) + 1.0) ** (-1 / settings.temperature)
        by_rank, drawn_at = by_rank.cumsum(), np.array([entry.played_in for entry in buffer])
        for _ in range(count):
            self.draws += 1
            if self.generator.random() < len(buffer) / TRAINING_LEVELS:
                sums = (self.draws - drawn_at).cumsum() if self.generator.random() < settings.staleness else by_rank
                index = sums.searchsorted(self.generator.random() * sums[-1])
                entry, drawn_at[index] = buffer[index], self.draws
            else:
                entry = Entry(next(level for level in iter(self.levels.generate, None) if level not in held))
            entry.played_in = self.draws
            rounds.append(Round(entry))
        return rounds

    def review(self, played):
        self._admit([one.entry for one in played if one.entry.id is None])
