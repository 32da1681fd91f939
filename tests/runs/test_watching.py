import sys

import numpy as np
import pytest

import corral
from corral.core.errors import InputError, MissingExtraError
from corral.reporting.viewing import watching
from tests.runs.test_video import QUICK, Dark, Lamp

pygame = pytest.importorskip("pygame")


@pytest.fixture(scope="module")
def policy():
    with corral.Trainer(Lamp, n_envs=2, **QUICK) as trainer:
        return trainer.learn(16).policy


class Clock:
    """Stands in for the time module, and looks at the window during each wait."""

    def __init__(self):
        self.now, self.shown, self.on_sleep = 100.0, [], lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        if screen := pygame.display.get_surface():
            self.shown.append(screen.get_at(screen.get_rect().center).r // 40)
            self.on_sleep()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(watching, "time", Clock())
    return watching.time


def test_shows_each_step_at_the_frame_rate_and_scores_as_evaluate(policy, clock):
    result = watching.watch_episodes(policy, Lamp, 2, 3, True, {"length": 4})
    expected = corral.evaluate(policy, Lamp, 2, 3, env_kwargs={"length": 4})
    np.testing.assert_allclose(result.returns, expected.returns, atol=1e-6)
    assert clock.shown == [1, 2, 3, 0] * 2
    assert clock.now == pytest.approx(100 + 7 / 12)
    assert not pygame.display.get_init()


def test_closing_the_window_skips_to_the_score(policy, clock):
    clock.on_sleep = lambda: pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert watching.watch_episodes(policy, Lamp, 3).lengths == [5, 5, 5]
    assert clock.shown == [1]


def test_an_env_that_cannot_render(policy, clock):
    with pytest.raises(InputError, match="cannot render"):
        watching.watch_episodes(policy, Dark)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_no_display_is_one_line(policy, monkeypatch, capfd):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match=r"no display.*corral video"):
        watching.watch_episodes(policy, Lamp)
    assert capfd.readouterr().err == ""


def test_a_missing_extra_names_its_command(policy, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[play\]"):
        watching.watch_episodes(policy, Lamp)
