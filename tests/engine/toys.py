"""Envs that misbehave in chosen ways. Workers import this module, so it stays light."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from tests.envs import Counter
from tests.systems import SLEEPER, crash, kill, sleep_with_the_gil


class Faulty(Counter):
    """Fails at step `at` of its life, if its seed is `victim` or that is None. `marker` makes it once."""

    def __init__(self, fault="raise", at=2, victim=None, marker=None, limit=1000):
        super().__init__(limit)
        self.fault, self.at, self.victim, self.marker = fault, at, victim, marker
        self.lifetime = 0

    def step(self, action):
        self.lifetime += 1
        chosen = self.victim is None or self.resets[0][0] == self.victim
        if chosen and self.lifetime == self.at and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            self.fail()
        return super().step(action)

    def fail(self):
        if self.fault == "raise":
            raise ZeroDivisionError(f"the engine of {self.resets[0][0]} stalled")
        if self.fault == "segfault":
            crash()
        if self.fault == "kill":
            kill(os.getpid())
        if self.fault == "exit":
            sys.exit(3)
        sleep_with_the_gil(1000)


class Slow(Counter):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Relay(Counter):
    """Env 0 ends step `at` only when env 1 is `lead` steps further, which lock-step never allows."""

    def __init__(self, index, baton, at=1, lead=15):
        super().__init__()
        self.index, self.baton, self.at, self.lead, self.lifetime = index, Path(baton), at, lead, 0

    def step(self, action):
        self.lifetime += 1
        if self.index == 1 and self.lifetime == self.at + self.lead:
            self.baton.touch()
        deadline = time.monotonic() + 60
        while self.index == 0 and self.lifetime == self.at and not self.baton.exists():
            assert time.monotonic() < deadline, "env 1 is waiting for env 0"
            time.sleep(0.005)
        return super().step(action)


class Game(Faulty):
    """Starts a process, and never ends it."""

    def __init__(self, own_session=False, **kwargs):
        super().__init__(**kwargs)
        self.game = subprocess.Popen(SLEEPER, start_new_session=own_session).pid


class Inspector(Counter):
    def process(self):
        return os.getpid()

    def has_imported(self, module):
        return module in sys.modules


class Echo(gymnasium.Env):
    """Observes its action, whatever the space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, True, {}


class Sloppy(Counter):
    """Reuses one float64 array and one info, and gives its reward and flags as arrays."""

    def __init__(self):
        super().__init__()
        self.observation, self.info = np.zeros(1), {"seen": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        self.observation[:] = self.info["seen"][:] = super().reset(seed=seed)[0]
        return self.observation, self.info

    def step(self, action):
        self.observation[:], reward, terminated, truncated, _ = super().step(action)
        self.info["seen"][:] = self.observation
        return self.observation, np.array([reward]), int(terminated), np.array([truncated]), self.info


class BatchedCounter(VectorEnv):
    """A native counter with a limit of 3 and no masked reset. It takes one seed and float64 actions."""

    track_length = 12.5

    def __init__(self, num_envs, rule=None):
        self.num_envs, self.rule = num_envs, rule
        self.metadata = {"autoreset_mode": rule} if rule else {}
        self.single_observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.single_action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.counts = np.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts[:] = 0
        return self.counts[:, None], {}

    def step(self, actions):
        if actions.dtype != np.float64:
            raise TypeError("actions must be float64")
        filler = self.counts == 3
        self.counts[:] = np.where(filler, 0, self.counts + 1)
        ended = self.counts == 3
        if self.rule != "NextStep":
            self.counts[ended] = 0
        laps = np.where(np.arange(self.num_envs) == 0, 2.0, np.nan)
        return self.counts[:, None], 1.0 - filler, ended & False, ended, {"episode_metrics": {"laps": laps}}
