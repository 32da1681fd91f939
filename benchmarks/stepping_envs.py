"""The workloads of the stepping benchmark. Every contender's workers import this module, so it is light."""

import time

import gymnasium
import numpy as np

SLEEP_SECONDS = 0.005


class Sleeper(gymnasium.Env):
    """Stands for a game at the other end of a socket."""

    def __init__(self, seconds=SLEEP_SECONDS):
        self.seconds = seconds
        self.observation_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(self.seconds)
        return np.zeros(4, np.float32), 1.0, False, False, {}


class Uneven(gymnasium.Env):
    """A step waits for 2 ms, and one in twenty, at random, for 50 ms."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(0.05 if self.np_random.random() < 0.05 else 0.002)
        self.steps += 1
        return self.np_random.random(4, np.float32), float(action), False, self.steps == 200, {}


def cartpole():
    return gymnasium.make("CartPole-v1")


def cheetah():
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # it would print, and log to a file, for every env
    return gymnasium.make("HalfCheetah-v5")


def atari():
    """Whole 210x160 colour frames, with no preprocessing."""
    return gymnasium.make("ale_py:ALE/Pong-v5")


def timed(step, batches, count, seconds):
    """Env steps a second, where `step(actions)` advances `count` envs."""
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        step(batches[calls % len(batches)])
        calls += 1
        elapsed = time.perf_counter() - start
    return calls * count / elapsed


def random_batches(factory, count):
    with factory() as env:
        env.action_space.seed(0)
        return [np.array([env.action_space.sample() for _ in range(count)]) for _ in range(101)]
