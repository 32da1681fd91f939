"""Evaluation in a live window."""

import os
import time
from contextlib import suppress
from typing import Any

from corral.core.errors import InputError, import_extra
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.policy.policy import Policy
from corral.runs.evaluation import Evaluation, check_evaluation, play_episodes
from corral.runs.opening import open_envs_for
from corral.runs.pictures import RENDER_MODE, drawing, enlarged, frame_rate, lacks_display, render

_UNSEEN_DRIVERS = ("dummy", "offscreen")  # what SDL falls back to without a display
_MOST_DRAWS_PER_SECOND = 60


def watch_episodes(
    policy: Policy,
    env: Any = None,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
) -> Evaluation:
    """`evaluate`, an episode at a time, at the env's frame rate. Closing the window skips to the score."""
    check_evaluation(episodes, seed)
    with (
        _Window() as window,
        drawing(),
        open_envs_for(policy, env, 1, seed=seed, env_kwargs=env_kwargs, render_mode=RENDER_MODE) as envs,
    ):
        period, due, drawn = 1 / frame_rate(envs), 0.0, 0.0

        def show() -> None:
            nonlocal due, drawn
            if not window.is_open:
                return
            if due - drawn >= 1 / _MOST_DRAWS_PER_SECOND - 1e-3 or not drawn:
                window.draw(render(envs, [0])[0], envs.name)
                drawn = due
            now = time.monotonic()
            due = max(due + period, now)  # after a slow frame, do not rush to catch up
            time.sleep(due - now)

        return play_episodes(policy, envs, episodes, seed, deterministic, after_step=show)


class _Window:
    def __init__(self) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self.pygame = import_extra("pygame", "play")
        self.is_open = True

    def __enter__(self) -> "_Window":
        display = self.pygame.display
        driver = None
        if not lacks_display():
            with suppress(self.pygame.error):
                display.init()
                driver = display.get_driver()
        if driver is None or (driver in _UNSEEN_DRIVERS and driver != os.environ.get("SDL_VIDEODRIVER")):
            display.quit()
            raise InputError("There is no display to open a window on. corral video writes a file instead.")
        return self

    def draw(self, frame: Array, title: str) -> None:
        pygame = self.pygame
        if pygame.display.get_surface() is None:
            pygame.display.init()  # an env that closed may have shut pygame down
            pygame.display.set_caption(f"{title} - Corral")
            pygame.display.set_mode(enlarged(frame).shape[1::-1], pygame.RESIZABLE)
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                notice("The window is closed. The remaining episodes are scored at full speed.")
                self.is_open = False
                pygame.display.quit()
                return
        screen = pygame.display.get_surface()
        picture = pygame.image.frombuffer(frame.tobytes(), frame.shape[1::-1], "RGB")
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.flip()

    def __exit__(self, *_: object) -> None:
        self.pygame.display.quit()
