"""Lets envs that draw with pygame do so where there is no display."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_DRIVER = "SDL_VIDEODRIVER"


def lacks_display() -> bool:
    return sys.platform == "linux" and not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", _DRIVER))


def replace_dummy_driver() -> None:
    """Neither of SDL's two drivers opens a window, but under `dummy` highway-env draws nothing at all."""
    if os.environ.get(_DRIVER) == "dummy":
        os.environ[_DRIVER] = "offscreen"


@contextmanager
def offscreen_rendering() -> Iterator[None]:
    """Choose SDL's driver while envs are built or rendered, since without one SDL would search for a display."""
    before = os.environ.get(_DRIVER)
    if lacks_display():
        os.environ[_DRIVER] = "offscreen"
    replace_dummy_driver()
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_DRIVER, None)
        else:
            os.environ[_DRIVER] = before
