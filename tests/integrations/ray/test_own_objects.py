"""A user's file on a worker: its objects travel both ways, and its envs are closed."""

import os
import sys

import numpy as np
import pytest

from corral.core.errors import InputError
from tests.tasks import trainer_for

pytestmark = pytest.mark.usefixtures("cluster")

DUNGEON = """
import enum, os, threading, time, gymnasium, numpy as np

class Mode(enum.Enum):
    EASY, HARD = 0, 1

class Dungeon(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)
    mode, pause, farewell, lock = Mode.EASY, 0, None, threading.Lock()

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.pause)
        return np.zeros(1, np.float32), 0.0, True, False, {}

    def is_hard(self):
        return self.mode is Mode.HARD

    def move_goal(self, by):
        by *= 2
        self.goal += by
        return self.goal

    def pid(self):
        return os.getpid()

    def close(self):
        if self.farewell:
            open(self.farewell, "w").close()
"""


def test_objects_travel_losses_count_and_a_long_rollout_does_not_keep_envs_open(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "dungeon.py").write_text(DUNGEON)
    on_ray = {"collector": "ray", "ray_workers": 1, "ray_overlap": True}
    with trainer_for(f"{tmp_path}/dungeon.py:Dungeon", n_envs=2, **on_ray) as trainer:
        envs = trainer.envs
        envs.set_attr("mode", type(envs.get_attr("mode", 0)[0]).HARD, 1)
        assert envs.call("is_hard") == (False, True)
        with pytest.raises(InputError, match="cannot be sent to the learner"):
            envs.get_attr("lock")

        envs.set_attr("goal", np.ones(2), 0)
        (goal,) = envs.call("move_goal", np.ones(2), indices=0)
        assert goal.tolist() == [3, 3]
        assert goal.flags.writeable

        os.kill(envs.call("pid")[0], 9)
        assert envs.call("is_hard") == (False, True)
        assert trainer.learn(32).progress.restarts == 1  # though no rollout met the loss

        envs.set_attr("farewell", str(tmp_path / "closed"))
        envs.set_attr("pause", 1)
        trainer.learn(32)  # the rollout after this one would take 32 s
    assert (tmp_path / "closed").exists()
