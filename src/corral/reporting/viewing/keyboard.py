"""A built-in simulator, driven by hand."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import numpy as np

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Layout, Space
from corral.data.demonstrations import Demonstration
from corral.reporting.viewing.pictures import RENDER_MODE
from corral.reporting.viewing.window import Window

Info = Mapping[str, Any]

_ALIASES = {"w": "up", "s": "down", "a": "left", "d": "right"}
_TILE_MOVES = ("up", "down", "q", "e", "left", "right")  # in the order of the env's actions
_CREEP, _STAND = 6, -1
_CORNERING = 7.0  # m/s² that a held key asks of the tyres; full lock at speed would only spin the car
_MOST_STEPS_IN_FRAME = 4  # where drawing is slower still, the game slows down


def _walk(keys: Set[str], info: Info, env: Any, step: int) -> Any:
    """A step has room for one move, so keys that are down together take turns."""
    moves = [move for move, key in enumerate(_TILE_MOVES) if key in keys] or [_STAND]
    move = moves[step % len(moves)]
    move = _CREEP if move == 0 and keys & {"left shift", "right shift"} else move
    return np.array([move, "space" in keys]) if env.settings.jump else move


def _drive(keys: Set[str], info: Info, env: Any, step: int) -> Any:
    """The keys ask for an angle, so the wheels come back when they are let go."""
    settings, (speed, steering) = env.settings, info["state"][3:5]
    lock = math.atan2(_CORNERING * (settings.highest("front_axle") + settings.highest("rear_axle")), speed**2)
    wanted = min(lock, settings.highest("max_steering")) * (("left" in keys) - ("right" in keys))
    throttle = 0.4 * ("up" in keys) - 0.7 * ("down" in keys)
    if settings.obs == "lidar":
        return np.array([wanted, speed + 2 * throttle], np.float32).clip(env.action_space.low, env.action_space.high)
    rate = (wanted - steering) * env.metadata["render_fps"] / settings.highest("max_steering_rate")
    return np.array([rate, throttle], np.float32).clip(-1, 1)


@dataclass(frozen=True)
class Game:
    name: str
    controls: str
    action: Callable[[Set[str], Info, Any, int], Any]
    defaults: Mapping[str, Any]  # constructor arguments that suit a person


GAMES = (
    Game(
        "corral/Tiles-v0",
        "Arrows or WASD walk and turn, Q and E strafe, Shift creeps, and Space jumps if jump=true.",
        _walk,
        {"max_steps": 2000, "turn": math.pi / 16},
    ),
    Game("corral/Racer-v0", "Arrows or WASD steer, speed up and brake.", _drive, {}),
)


def find_game(name: str) -> Game:
    for game in GAMES:
        if name.strip().lower() in (game.name.lower(), game.name.lower().removeprefix("corral/").removesuffix("-v0")):
            return game
    names = [game.name for game in GAMES]
    raise InputError(f"corral play drives {' or '.join(names)}, not {name!r}.{suggestion(name, names)}")


class Dataset(Protocol):
    def describe_env(self, observations: Space, actions: Space, env: Any, arguments: dict[str, Any]) -> None: ...
    def add(self, episode: Demonstration) -> None: ...


class _Episode:
    """Steps the env, and at the end hands the steps to a dataset, if there is one."""

    def __init__(self, env: Any, dataset: Dataset | None, seed: int | None = None) -> None:
        self.env, self.dataset, self.layouts = env, dataset, (Layout(env.observation_space), Layout(env.action_space))
        observation, self.info = env.reset(seed=seed)
        self.observations, self.actions, self.rewards = (
            [self.layouts[0].flatten(observation)],
            list[Any](),
            list[float](),
        )
        self.terminated = self.has_ended = False

    def step(self, action: Any) -> None:
        observation, reward, self.terminated, truncated, self.info = self.env.step(action)
        self.rewards.append(reward)
        self.has_ended = self.terminated or truncated
        if self.dataset:
            self.observations.append(self.layouts[0].flatten(observation))
            self.actions.append([action])

    def store(self) -> None:
        """One that the player has left counts as truncated."""
        dataset, self.dataset = self.dataset, None
        if dataset and self.actions:
            steps = self.observations, self.actions, self.rewards[: len(self.actions)]
            dataset.add(Demonstration.from_steps(self.layouts, *steps, self.terminated))


def play(game: Game, env_kwargs: Mapping[str, Any], seed: int | None, dataset: Dataset | None = None) -> Iterator[str]:
    """Play until the window closes. Yields the controls, and then a line for each episode."""
    kwargs = {**game.defaults, **env_kwargs}
    if "max_episode_steps" in env_kwargs and "max_steps" not in env_kwargs:
        kwargs["max_steps"] = kwargs.pop("max_episode_steps")
    # The class itself, as Gymnasium's make would repeat every argument in an error.
    build: Any = gymnasium.envs.registration.load_env_creator(str(gymnasium.spec(game.name).entry_point))
    with Window("corral play needs one.") as window, build(**kwargs | {"render_mode": RENDER_MODE}) as env:
        if dataset:
            dataset.describe_env(env.observation_space, env.action_space, game.name, kwargs)
        episode, period, due = _Episode(env, dataset, seed), 1 / env.metadata["render_fps"], 0.0
        yield f"{game.controls} R starts a new episode, and Escape quits."
        try:
            while True:
                window.draw(env.render(), game.name)
                if not window.is_open:
                    return
                keys = {_ALIASES.get(key, key) for key in window.held | window.pressed}
                now = time.monotonic()
                due = max(due or now, now - (_MOST_STEPS_IN_FRAME - 1) * period)
                for _ in range(1 + max(int((now - due) / period), 0)):
                    # A clone would learn to stand still from the wait before the first key.
                    if keys or episode.rewards or not dataset:
                        episode.step(game.action(keys, episode.info, env, len(episode.rewards)))
                    due += period
                    if episode.has_ended:
                        yield _summary(sum(episode.rewards), len(episode.rewards), episode.info["episode_metrics"])
                        break
                if episode.has_ended or "r" in window.pressed:
                    episode.store()
                    episode = _Episode(env, dataset)
                time.sleep(max(due - time.monotonic(), 0))
        finally:
            episode.store()


def _summary(total: float, steps: int, metrics: Mapping[str, float]) -> str:
    known = "".join(f", {name} {value:.4g}" for name, value in metrics.items() if not math.isnan(value))
    return f"return {total:.4g} in {steps:,} steps{known}"
