"""Atari games with the standard preprocessing, one emulator to an env.

This drives ALE's emulator directly. ale-py's own vector env restarts the whole game when a life is lost,
and hides the raw reward that it clips.
"""

import math
import re
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import Field

from corral.core.errors import InputError, import_extra
from corral.core.settings import Settings
from corral.core.spaces import Array
from corral.envs.adapters.contract import Request
from corral.envs.locate import locate_env

_NAME = re.compile(r"(ale_py:)?(ALE/\w+|\w+NoFrameskip)(-v\d+)?")
_FRAMES_PER_SECOND = 60
_NOOP, _FIRE = 0, 1  # ALE's own codes
_FRAMES_TO_STICK = 50  # enough for an action to take over from a sticky one


class AtariSettings(Settings):
    frame_skip: int = Field(4, ge=1, le=60)
    screen_size: int = Field(84, ge=8, le=512)
    grayscale: bool = True
    full_action_space: bool = False
    terminal_on_life_loss: bool = True
    clip_reward: bool = True
    noop_max: int = Field(30, ge=0, le=10_000)
    fire_on_reset: bool = True
    repeat_action_probability: float = Field(0.0, ge=0, le=1)
    max_num_frames_per_episode: int = Field(108_000, ge=1)
    mode: int | None = None
    difficulty: int | None = None

    def __str__(self) -> str:
        parts = [
            f"frame skip {self.frame_skip}",
            f"{self.screen_size}x{self.screen_size} {'grey' if self.grayscale else 'colour'}",
            f"sticky actions {self.repeat_action_probability:g}",
            "an episode for each life" if self.terminal_on_life_loss else "whole games",
            "clipped rewards" if self.clip_reward else "raw rewards",
        ]
        return f"Atari: {', '.join(parts)}"


def is_atari(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def build_atari(request: Request) -> "Atari":
    import_extra("ale_py", "atari")  # registers the ids
    registered = locate_env(request.name.removeprefix("ale_py:")).kwargs
    values = {"repeat_action_probability": registered["repeat_action_probability"], **request.kwargs}
    values.pop("num_envs", None)
    if request.evaluation:
        values |= {"terminal_on_life_loss": False, "clip_reward": False}
    return Atari(registered["game"], AtariSettings.parse(values), request.render_mode)


class Atari(gymnasium.Env[Array, Any]):
    """One game. The reset that directly follows a lost life lets the game go on, and any other starts a new one.

    Args:
        game: ALE's name for the ROM, such as `pong`.
        settings: The preprocessing and the emulator's options.
        render_mode: None or `rgb_array`.
    """

    def __init__(self, game: str, settings: AtariSettings, render_mode: str | None = None) -> None:
        ale_py = import_extra("ale_py", "atari")
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"Atari's render_mode is 'rgb_array', not {render_mode!r}.")
        self.settings, self.render_mode = settings, render_mode
        self.metadata = {
            "render_modes": ["rgb_array"],
            "render_fps": _FRAMES_PER_SECOND / settings.frame_skip,
            "reports_episodes": True,
            "plan": [str(settings)],
        }
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", settings.repeat_action_probability)
        self._rom = str(ale_py.roms.get_rom_path(game))
        self._load(int(np.random.default_rng().integers(2**31)))
        self._actions = ale.getLegalActionSet() if settings.full_action_space else ale.getMinimalActionSet()
        self._noop, self._fire = ale_py.Action(_NOOP), ale_py.Action(_FIRE)
        self._presses_fire = settings.fire_on_reset and self._fire in ale.getMinimalActionSet()

        colours = () if settings.grayscale else (3,)
        self._grab = ale.getScreenGrayscale if settings.grayscale else ale.getScreenRGB
        self._screen, self._previous = np.zeros((2, *ale.getScreenDims(), *colours), np.uint8)
        self._resize = AreaResize(ale.getScreenDims(), settings.screen_size)
        size = settings.screen_size
        self.observation_space = spaces.Box(0, 255, (size, size, *colours), np.uint8)
        self.action_space = spaces.Discrete(len(self._actions))
        self._score = self._length = self._lives = 0
        self._between_lives = False
        self._last_action = self._noop

    def _load(self, seed: int) -> None:
        """The emulator reads its seed only when it loads a game."""
        ale = self.ale
        ale.setInt("random_seed", seed)
        ale.loadROM(self._rom)
        for name, allowed, choose in (
            ("mode", ale.getAvailableModes(), ale.setMode),
            ("difficulty", ale.getAvailableDifficulties(), ale.setDifficulty),
        ):
            if (value := getattr(self.settings, name)) is not None:
                if value not in allowed:
                    raise InputError(f"This game's {name} is one of {list(allowed)}, not {value}.")
                choose(value)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._load(seed % 2**31)
        if seed is not None or not self._between_lives:
            self.ale.reset_game()
            self._score = self._length = 0
            self._last_action = self._noop
            if noop_max := self.settings.noop_max:
                self._score += sum(self.ale.act(self._noop) for _ in range(self.np_random.integers(1, noop_max + 1)))
            self._grab(self._screen)
        self._between_lives = False
        self._press_fire()
        return self._resize(self._screen), {"lives": self._lives}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        ale, settings = self.ale, self.settings
        reward = self._repeat(self._actions[action])
        self._length += 1
        # Some games show no lives for a few frames before they are over.
        lives_before, self._lives = self._lives, ale.lives()
        lost_life = 0 < self._lives < lives_before
        if lost_life and not settings.terminal_on_life_loss:
            reward += self._press_fire()
        game_over = ale.game_over()
        out_of_time = not game_over and ale.getEpisodeFrameNumber() >= settings.max_num_frames_per_episode
        terminated = game_over or (lost_life and settings.terminal_on_life_loss)
        self._between_lives = terminated and not (game_over or out_of_time)
        info: dict[str, Any] = {"lives": self._lives}
        if game_over or out_of_time:
            info["episode"] = {"r": float(self._score), "l": self._length}
        shown = max(-1, min(1, reward)) if settings.clip_reward else reward
        return self._resize(self._screen), float(shown), terminated, out_of_time, info

    def _repeat(self, action: Any) -> int:
        """Hold an action, and keep the brighter of the last two frames, since sprites flicker."""
        act, reward, self._last_action = self.ale.act, 0, action
        for _ in range(self.settings.frame_skip - 1):
            reward += act(action)  # does nothing once the game is over
        self._grab(self._previous)
        reward += act(action)
        self._grab(self._screen)
        if self.settings.frame_skip > 1:
            np.maximum(self._screen, self._previous, out=self._screen)
        self._score += reward
        return int(reward)

    def _press_fire(self) -> int:
        """Press and release FIRE, for which games such as Breakout wait at the start of each life."""
        reward = self._repeat(self._fire) + self._repeat(self._noop) if self._presses_fire else 0
        self._lives = self.ale.lives()
        return reward

    def get_state(self) -> dict[str, Array]:
        """The emulator with the generator of its sticky actions, and the score of the game so far."""
        emulator = self.ale.cloneState(include_rng=True).serialize()
        counters = np.array([self._score, self._length, self._lives, self._between_lives, self._last_action.value])
        return {"emulator": np.frombuffer(emulator, np.uint8), "counters": counters, "screen": self._screen}

    def set_state(self, state: dict[str, Array]) -> None:
        ale_py = import_extra("ale_py", "atari")
        self._score, self._length, self._lives, between_lives, action = state["counters"].tolist()
        self._between_lives, self._last_action = bool(between_lives), ale_py.Action(action)
        # ALE's state leaves out the action that a sticky frame repeats. Playing it is the only way to set it.
        self.ale.reset_game()
        for _ in range(_FRAMES_TO_STICK):
            self.ale.act(self._last_action)
        self.ale.restoreState(ale_py.ALEState(state["emulator"].tobytes()))
        self._screen[...] = state["screen"]

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]


class AreaResize:
    """Each new pixel is the mean of the area that it covers.

    The weights repeat along each axis, so two small matrix products do it. They are whole numbers, which
    keeps the sums exact in any order.
    """

    def __init__(self, shape: tuple[int, int], size: int) -> None:
        self._size, self._width = size, shape[1]
        self._down, self._across = _overlaps(shape[0], size), _overlaps(shape[1], size).T.copy()
        self._total = self._down[0].sum() * self._across[:, 0].sum()

    def __call__(self, screen: Array) -> Array:
        if screen.ndim == 3:
            return np.stack([self(screen[..., colour]) for colour in range(screen.shape[2])], axis=-1)
        rows = self._down @ screen.astype(np.float32).reshape(-1, self._down.shape[1], self._width)
        sums = rows.reshape(-1, len(self._across)) @ self._across
        sums /= self._total
        resized: Array = np.rint(sums, out=sums).astype(np.uint8).reshape(self._size, self._size)
        return resized


def _overlaps(old: int, new: int) -> Array:
    """How much of each old pixel lies in each new one, over one period. Shape (new, old) / their gcd."""
    old, new = old // math.gcd(old, new), new // math.gcd(old, new)
    new_starts, old_starts = np.arange(new)[:, None] * old, np.arange(old) * new
    lengths = np.minimum(new_starts + old, old_starts + new) - np.maximum(new_starts, old_starts)
    weights: Array = lengths.clip(0).astype(np.float32)
    return weights
