"""A clock for time budgets that only the simulator moves, so that no test depends on the machine's load."""

import gymnasium
import pytest

from corral.core import clock
from corral.training.auto import survey
from tests.envs import Counter


class SimulatedClock:
    seconds = 0.0


@pytest.fixture
def simulated_clock(monkeypatch):
    monkeypatch.setattr(SimulatedClock, "seconds", 0.0)
    monkeypatch.setattr(clock, "now", lambda: SimulatedClock.seconds)
    monkeypatch.setattr(survey, "_timed_fill", _all_in_envs(survey._timed_fill))
    return SimulatedClock


def _all_in_envs(timed_fill):
    """Collectors time their envs by the real clock."""
    return lambda *arguments: (timing := timed_fill(*arguments))._replace(in_envs=timing.wall)


class Costly(gymnasium.Wrapper):
    """Building it and stepping it take simulated seconds."""

    def __init__(self, env=None, step_seconds=1.0, build_seconds=0.0, limit=3):
        super().__init__(env or Counter(limit))
        self.step_seconds = step_seconds
        SimulatedClock.seconds += build_seconds

    def step(self, action):
        SimulatedClock.seconds += self.step_seconds
        return super().step(action)
