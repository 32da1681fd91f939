"""A clock for time budgets that only the simulator moves, so that no test depends on the machine's load."""

import gymnasium
import pytest

from corral.core import clock
from tests.envs import Counter


class SimulatedClock:
    seconds = 0.0


@pytest.fixture
def simulated_clock(monkeypatch):
    monkeypatch.setattr(SimulatedClock, "seconds", 0.0)
    monkeypatch.setattr(clock, "now", lambda: SimulatedClock.seconds)
    return SimulatedClock


class Costly(gymnasium.Wrapper):
    """Building it and stepping it take simulated seconds."""

    def __init__(self, env=None, step_seconds=1.0, build_seconds=0.0, limit=3):
        super().__init__(env or Counter(limit))
        self.step_seconds = step_seconds
        SimulatedClock.seconds += build_seconds

    def step(self, action):
        SimulatedClock.seconds += self.step_seconds
        return super().step(action)
