"""A window that shows frames and reads the keyboard."""

import os
from contextlib import suppress
from typing import Self

from corral.core.errors import InputError, import_extra
from corral.core.spaces import Array
from corral.envs.rendering import lacks_display
from corral.reporting.viewing.pictures import enlarged

_UNSEEN_DRIVERS = ("dummy", "offscreen")  # what SDL falls back to without a display


class Window:
    """It opens with the first frame, and Escape closes it. `advice` is for a user who has no display."""

    def __init__(self, advice: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self.pygame = import_extra("pygame", "play")
        self.is_open = True
        self.held: set[str] = set()  # keys by name, as of the last frame
        self.pressed: set[str] = set()  # since the frame before it, however briefly
        self._advice = advice

    def __enter__(self) -> Self:
        display = self.pygame.display
        driver = None
        if not lacks_display():
            with suppress(self.pygame.error):
                display.init()
                driver = display.get_driver()
        if driver is None or (driver in _UNSEEN_DRIVERS and os.environ.get("SDL_VIDEODRIVER") not in _UNSEEN_DRIVERS):
            display.quit()
            raise InputError(f"There is no display to open a window on. {self._advice}")
        return self

    def draw(self, frame: Array, title: str) -> None:
        pygame = self.pygame
        if pygame.display.get_surface() is None:
            pygame.display.init()  # an env that closed may have shut pygame down
            pygame.display.set_caption(f"{title} - Corral")
            pygame.display.set_mode(enlarged(frame).shape[1::-1], pygame.RESIZABLE)
        self.pressed = set()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                self.is_open = False
                pygame.display.quit()
                return
            if event.type == pygame.KEYDOWN:
                self.pressed.add(pygame.key.name(event.key))
                self.held.add(pygame.key.name(event.key))
            elif event.type == pygame.KEYUP:
                self.held.discard(pygame.key.name(event.key))
        screen = pygame.display.get_surface()
        picture = pygame.image.frombuffer(frame.tobytes(), frame.shape[1::-1], "RGB")
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.flip()

    def __exit__(self, *_: object) -> None:
        self.pygame.display.quit()
