"""Other people's simulators behind plain factories, so that nothing can recognise them by name."""

import os
from typing import NamedTuple

import gymnasium


class Levels(NamedTuple):
    floor: float  # about what random play or doing nothing scores
    good: float  # near what tuned or much longer published runs reach

    def share(self, score: float) -> float:
        return min(max((score - self.floor) / (self.good - self.floor), 0.0), 1.0)


LEVELS: dict[str, Levels | None] = {}  # by the name of the task's factory
GROUPS: dict[str, list[str]] = {"fourteen": [], "held-out": [], "further": [], "other": []}


def task(group: str, *levels: float):
    def register(factory):
        LEVELS[factory.__name__] = Levels(*levels) if levels else None
        GROUPS[group].append(factory.__name__)
        return factory

    return register


def reference(name: str) -> str:
    """The task as `corral train` takes it."""
    return f"{__file__}:{name}"


def _control_suite(domain: str, name: str):
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite

    return suite.load(domain, name)


def _minatar(game: str):
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def _minigrid(name: str):
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gymnasium.make(name))


def _popgym(name: str):
    import popgym.envs

    return getattr(popgym.envs, name)()


@task("fourteen", 0, 90)
def mountain_car_continuous():
    return gymnasium.make("MountainCarContinuous-v0")


@task("fourteen", -180, 250)
def lunar_lander():
    return gymnasium.make("LunarLander-v3")


@task("fourteen", -100, 290)
def bipedal_walker():
    return gymnasium.make("BipedalWalker-v3")


@task("fourteen", -200, 7)
def taxi():
    return gymnasium.make("Taxi-v4")


@task("fourteen", -500, -17)
def cliff_walking():
    return gymnasium.make("CliffWalking-v1")


@task("fourteen", -280, 6000)
def half_cheetah():
    return gymnasium.make("HalfCheetah-v5")


@task("fourteen", 20, 3000)
def hopper():
    return gymnasium.make("Hopper-v5")


@task("fourteen", 0, 340)
def swimmer():
    return gymnasium.make("Swimmer-v5")


@task("fourteen", 25, 850)
def cartpole_swingup():
    return _control_suite("cartpole", "swingup")


@task("fourteen", 80, 950)
def ball_in_cup():
    return _control_suite("ball_in_cup", "catch")


@task("fourteen", 5, 600)
def cheetah_run():
    return _control_suite("cheetah", "run")


@task("fourteen", 0.5, 28)
def breakout():
    return _minatar("breakout")


@task("fourteen", 0, 0.95)
def door_key():
    return _minigrid("MiniGrid-DoorKey-8x8-v0")


@task("fourteen", -0.5, 1)
def repeat_previous():
    return _popgym("RepeatPreviousEasy")


# These and their levels were fixed before any tuning. Run them to publish a score, and never to choose a setting.


@task("held-out", -200, -110)  # Gymnasium's reward threshold
def mountain_car():
    return gymnasium.make("MountainCar-v0")


@task("held-out", 0, 0.85)  # Gymnasium's reward threshold
def frozen_lake():
    return gymnasium.make("FrozenLake8x8-v1")


@task("held-out", 0, 3500)  # RL Zoo's tuned PPO scores 3,479 on Walker2d-v3
def walker2d():
    return gymnasium.make("Walker2d-v5")


@task("held-out", 35, 900)  # nine tenths of the most that an episode can pay
def walker_walk():
    return _control_suite("walker", "walk")


@task("held-out", 100, 900)  # the same
def reacher_easy():
    return _control_suite("reacher", "easy")


@task("held-out", 4, 131)  # gymnax's PPO
def space_invaders():
    return _minatar("space_invaders")


@task("held-out", 0, 0.9)  # what it pays for always arriving in 36 steps
def lava_crossing():
    return _minigrid("MiniGrid-LavaCrossingS9N1-v0")


@task("held-out", 0.11, 1)  # the most that an episode can pay
def position_only_cartpole():
    return _popgym("PositionOnlyCartPoleEasy")


# More of the same families, on which settings may be chosen.


@task("further")
def acrobot():
    return gymnasium.make("Acrobot-v1")


@task("further")
def lunar_lander_continuous():
    return gymnasium.make("LunarLanderContinuous-v3")


@task("further")
def double_pendulum():
    return gymnasium.make("InvertedDoublePendulum-v5")


@task("further")
def pusher():
    return gymnasium.make("Pusher-v5")


@task("further")
def finger_spin():
    return _control_suite("finger", "spin")


@task("further")
def pendulum_swingup():
    return _control_suite("pendulum", "swingup")


@task("further")
def asterix():
    return _minatar("asterix")


@task("further")
def freeway():
    return _minatar("freeway")


@task("further")
def key_corridor():
    return _minigrid("MiniGrid-KeyCorridorS3R2-v0")


@task("further")
def moving_obstacles():
    return _minigrid("MiniGrid-Dynamic-Obstacles-8x8-v0")


@task("further")
def repeat_first():
    return _popgym("RepeatFirstEasy")


@task("further")
def count_recall():
    return _popgym("CountRecallEasy")


@task("other")
def ant():
    return gymnasium.make("Ant-v5")


@task("other")
def parking():
    return gymnasium.make("highway_env:parking-v0")


@task("other")
def highway_fast():
    return gymnasium.make("highway_env:highway-fast-v0")
