import numpy as np
import pygame
import pytest

from corral.core.errors import InputError
from corral.integrations.minari.reading import read_demonstrations
from corral.integrations.minari.writing import DatasetWriter
from corral.reporting.viewing import keyboard
from corral.runs.config import Config
from corral.runs.presets import family_of
from corral.sims.racer.env import RacerEnv
from corral.sims.tiles.env import TilesEnv
from corral.sims.tiles.moving import CREEP, FORWARD, STAND, TURN_LEFT


class Typist:
    """Stands in for the time module, and posts one frame's key events during each wait."""

    def __init__(self, *frames):
        self.frames, self.now, self.screen = [*frames, "+escape"], 1.0, None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.screen = pygame.surfarray.array3d(pygame.display.get_surface())
        for word in self.frames.pop(0).split():
            kind = pygame.KEYDOWN if word[0] == "+" else pygame.KEYUP
            pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(word[1:].replace("_", " "))))


def played(monkeypatch, name, env_class, frames, dataset=None, **env_kwargs):
    """The lines printed, and each step's action and info."""
    steps, step = [], env_class.step

    def recorded(env, action):
        result = step(env, action)
        steps.append((action, result[4]))
        return result

    monkeypatch.setattr(env_class, "step", recorded)
    monkeypatch.setattr(keyboard, "time", Typist(*frames))
    return list(keyboard.play(keyboard.find_game(name), env_kwargs, 0, dataset)), steps


def test_keys_walk_the_tile_world(monkeypatch):
    frames = "+w", "+left", "", "-left +left_shift", "-w -left_shift", "+space -space"
    lines, steps = played(monkeypatch, "tiles", TilesEnv, frames, level="flat", jump=True, max_steps=7)
    assert [action[0] for action, _ in steps] == [STAND, FORWARD, FORWARD, TURN_LEFT, CREEP, STAND, STAND]
    assert [action[1] for action, _ in steps] == [0] * 6 + [1]
    assert lines[1].startswith("return 0 in 7 steps")
    assert keyboard.time.now == pytest.approx(1 + 7 / 15)
    assert keyboard.time.screen.std() > 10


def test_keys_drive_the_racer_and_the_wheels_come_back(monkeypatch):
    frames = ["+up +left", *[""] * 11, "-left", *[""] * 12]
    _, steps = played(monkeypatch, "corral/Racer-v0", RacerEnv, frames)
    speed, steering = np.array([info["state"][3:5] for _, info in steps]).T
    assert (speed[-1] > 0.5, steering[12] > 0.4, abs(steering[-1]) < 0.01) == (True, True, True)


def test_a_persons_driving_is_stored_also_when_they_quit(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    frames, writer = ["", "", "+up", "", "+r -r", "", ""], DatasetWriter(tmp_path)
    _, steps = played(monkeypatch, "racer", RacerEnv, frames, writer, obs="lidar")
    episodes = read_demonstrations(str(tmp_path)).episodes
    assert [(one.steps, one.terminated) for one in episodes] == [(3, False), (2, False)]
    np.testing.assert_array_equal(
        np.concatenate([one.actions[""] for one in episodes]), [action for action, _ in steps]
    )


def test_mistakes_are_one_line(run_corral, monkeypatch):
    result = run_corral("play", "tiles", "--env-arg", "level=flta")
    assert (result.returncode, result.stderr.count("\n"), "Did you mean 'flat'" in result.stderr) == (1, 1, True)
    with pytest.raises(InputError, match="drives corral/Tiles-v0 or corral/Racer-v0"):
        keyboard.find_game("CartPole-v1")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match="no display"):
        next(keyboard.play(keyboard.find_game("racer"), {}, None))


@pytest.mark.parametrize(("env_kwargs", "name"), [({}, "tile pixels"), ({"obs": "Rays"}, "tile rays")])
def test_the_preset_follows_the_observation(env_kwargs, name):
    assert family_of(Config.parse({"env": "corral/Tiles-v0", "env_kwargs": env_kwargs})).name == name
