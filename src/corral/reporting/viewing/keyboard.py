"""A built-in simulator, driven by hand."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from corral.core.errors import InputError, suggestion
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
    """The car takes a steering rate. The keys ask for an angle, so the wheels come back when they are let go."""
    settings, (speed, steering) = env.settings, info["state"][3:5]
    lock = math.atan2(_CORNERING * (settings.front_axle + settings.rear_axle), speed**2)
    wanted = min(lock, settings.max_steering) * (("left" in keys) - ("right" in keys))
    rate = (wanted - steering) * env.metadata["render_fps"] / settings.max_steering_rate
    throttle = 0.4 * ("up" in keys) - 0.7 * ("down" in keys)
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


def play(game: Game, env_kwargs: Mapping[str, Any], seed: int | None) -> Iterator[str]:
    """Play until the window closes. Yields the controls, and then a line for each episode."""
    kwargs = {**game.defaults, **env_kwargs, "render_mode": RENDER_MODE}
    if "max_episode_steps" in env_kwargs and "max_steps" not in env_kwargs:
        kwargs["max_steps"] = kwargs.pop("max_episode_steps")
    # The class itself, as Gymnasium's make would repeat every argument in an error.
    build: Any = gymnasium.envs.registration.load_env_creator(str(gymnasium.spec(game.name).entry_point))
    with Window("corral play needs one.") as window, build(**kwargs) as env:
        info, total, steps = env.reset(seed=seed)[1], 0.0, 0
        yield f"{game.controls} R starts a new episode, and Escape quits."
        period, due = 1 / env.metadata["render_fps"], 0.0
        while True:
            window.draw(env.render(), game.name)
            if not window.is_open:
                return
            keys = {_ALIASES.get(key, key) for key in window.held | window.pressed}
            now = time.monotonic()
            due = max(due or now, now - (_MOST_STEPS_IN_FRAME - 1) * period)
            ended = False
            for _ in range(1 + max(int((now - due) / period), 0)):
                _, reward, terminated, truncated, info = env.step(game.action(keys, info, env, steps))
                total, steps, due, ended = total + reward, steps + 1, due + period, terminated or truncated
                if ended:
                    yield _summary(total, steps, info["episode_metrics"])
                    break
            if ended or "r" in window.pressed:
                info, total, steps = env.reset()[1], 0.0, 0
            time.sleep(max(due - time.monotonic(), 0))


def _summary(total: float, steps: int, metrics: Mapping[str, float]) -> str:
    known = "".join(f", {name} {value:.4g}" for name, value in metrics.items() if not math.isnan(value))
    return f"return {total:.4g} in {steps:,} steps{known}"
