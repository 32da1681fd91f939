"""Envs that reach outside their own object. Workers import this module, so it stays light."""

import os
import random
import socket
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.envs import Counter

WORLD = {"count": 0}
TABLE = [0.0, 1.0]
LOCK = threading.Lock()
GENERATOR = np.random.default_rng(0)


class ModuleWorld(Counter):
    def reset(self, *, seed=None, options=None):
        WORLD["count"] = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.count = WORLD["count"]
        WORLD["count"] += 1
        return super().step(action)


class ClassWorld(Counter):
    shared = 0

    def reset(self, *, seed=None, options=None):
        type(self).shared = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.count = self.shared
        type(self).shared += 1
        return super().step(action)


class ClosesTheWorld(Counter):
    def __init__(self):
        super().__init__()
        WORLD["open"] = True

    def step(self, action):
        assert WORLD["open"]
        return super().step(action)

    def close(self):
        WORLD["open"] = False


class NoisyWorld(ModuleWorld):
    """No seed replays it."""

    def __init__(self):
        super().__init__(limit=1000)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(os.urandom(1)[0]), *rest


class OnlyOne(Counter):
    exists = False

    def __init__(self):
        if OnlyOne.exists:
            raise RuntimeError("already running")
        super().__init__()
        OnlyOne.exists = True

    def close(self):
        OnlyOne.exists = False


class SharesItsClock(Counter):
    """Nothing shows until an episode ends."""

    def reset(self, *, seed=None, options=None):
        WORLD["clock"] = 0
        return super().reset(seed=seed)

    def step(self, action):
        WORLD["clock"] += 1
        return np.zeros(1, np.float32), 1.0, False, WORLD["clock"] >= 50, {}


class SharesItsGoal(Counter):
    """Nothing shows but in an episode's last reward."""

    def __init__(self):
        super().__init__(limit=40)

    def reset(self, *, seed=None, options=None):
        WORLD["goal"] = seed
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(WORLD["goal"]) if self.count == 40 else 0.0, *rest


class ReusesABuffer(Counter):
    """Healthy, though each call overwrites an array that all copies see."""

    buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.buffer[:], info = super().reset(seed=seed)
        return self.buffer, info

    def step(self, action):
        self.buffer[:], *rest = super().step(action)
        return self.buffer, *rest


class HoldsALock(Counter):
    def __init__(self):
        LOCK.acquire()
        super().__init__()

    def close(self):
        LOCK.release()


class HoldsAFileLock(Counter):
    def __init__(self, path):
        super().__init__()
        self.file = os.open(path, os.O_CREAT)
        import fcntl  # which Windows lacks

        fcntl.flock(self.file, fcntl.LOCK_EX)

    def close(self):
        os.close(self.file)


class Healthy(Counter):
    """Reads a module's table, counts its instances, changes with each episode, and has noise that no seed fixes."""

    built = 0

    def __init__(self):
        super().__init__()
        Healthy.built += 1
        self.number = Healthy.built

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation + self.number + len(self.resets) % 2, TABLE[os.urandom(1)[0] < 8], *rest


class Listens(Counter):
    def __init__(self, port):
        super().__init__()
        self.port, self.server = port, socket.create_server(("127.0.0.1", port))

    def close(self):
        self.server.close()


class Draws(gymnasium.Env):
    """Draws from every global generator: in its constructor, in a reset and in a step."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, reseeds=False):
        self.offset, self.reseeds, self.count = np.random.rand() + random.random(), reseeds, 0

    def observe(self):
        return np.array([self.offset, np.random.randn(), random.gauss(0, 1), GENERATOR.random()])

    def reset(self, *, seed=None, options=None):
        if self.reseeds and seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, False, self.count == 3, {}

    def get_state(self):
        return {"count": self.count, "offset": self.offset}

    def set_state(self, state):
        self.count, self.offset = int(state["count"]), float(state["offset"])


class SeedsEachEpisode(Draws):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()


class DrawsLate(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.random.rand() if len(self.resets) > 8 else reward, *rest


class Ball(gymnasium.Env):
    """A ball that falls in PyBullet's default client."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self):
        import pybullet

        self.bullet = pybullet
        pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        bullet = self.bullet
        bullet.resetSimulation()
        bullet.setGravity(0, 0, -10)
        self.ball = bullet.createMultiBody(1, bullet.createCollisionShape(bullet.GEOM_SPHERE))
        return np.zeros(1), {}

    def step(self, action):
        self.bullet.stepSimulation()
        return np.array(self.bullet.getBasePositionAndOrientation(self.ball)[0][2:]), 0.0, False, False, {}

    def close(self):
        self.bullet.disconnect()
