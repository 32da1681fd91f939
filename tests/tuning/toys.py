"""Envs whose score is known in advance, so that tests of the search do not depend on learning."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.systems import kill


class Paid(gymnasium.Env):
    """Each episode is four steps and returns `pay`. `log` gets a line for each reset that has a seed."""

    action_space = spaces.Discrete(2)

    def __init__(self, pay=0.0, fault=None, side=None, log=None, wait_for=None, label=""):
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8) if side else spaces.Box(-1, 1, (2,))
        self.pay, self.fault, self.log, self.wait_for = pay, fault, log, wait_for
        self.observation = np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        if self.log and seed is not None:
            with Path(self.log).open("a") as file:
                print(self.pay, seed, os.getpid(), os.environ.get("CORRAL_CORES"), file=file)
        self.count = 0
        return self.observation, {}

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("the <b>engine</b> stalled")
        if self.fault == "kill":
            kill(os.getpid())
        if self.fault == "hang":
            time.sleep(600)
        while self.wait_for and self.pay >= 3 and not Path(self.wait_for).exists():
            time.sleep(0.05)
        self.count += 1
        return self.observation, self.pay / 4, self.count == 4, False, {}
