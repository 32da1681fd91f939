"""From whatever envs render to one RGB picture of a size that can be watched."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from corral.core.errors import InputError, SimulatorError
from corral.core.spaces import Array
from corral.envs.engine.envs import Envs
from corral.envs.rendering import offscreen_rendering

RENDER_MODE = "rgb_array"
_CANNOT_RENDER = "TypeError.*render_mode|NotImplementedError in render|(?<!NoneType') object has no attribute 'render'"
_ADVICE = f'It must return pictures when made with render_mode="{RENDER_MODE}".'
_DEFAULT_FRAME_RATE = 30.0
_SMALL = 320  # a picture whose longer side is below this is enlarged
_LARGEST_GRID = 2048
_GAP, _GAP_GREY = 2, 96  # on black, dark tiles would run together


@contextmanager
def drawing() -> Iterator[None]:
    """Around opening and using envs for their pictures: says in one line why an env has none to give."""
    try:
        with offscreen_rendering():
            yield
    except SimulatorError as error:
        cause = str(error).splitlines()[0].rstrip(":. ")  # from a worker process, text is all there is
        if re.search(_CANNOT_RENDER, cause):
            raise InputError(f"The env cannot render: {cause}. {_ADVICE}") from None
        if re.search("gladLoadGL|OpenGL platform", cause):
            raise InputError(f"{cause}. Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa.") from None
        raise


def frame_rate(envs: Envs) -> float:
    rate = envs.render_fps
    return float(rate) if rate and 0 < rate < math.inf else _DEFAULT_FRAME_RATE


def render(envs: Envs, indices: Sequence[int]) -> list[Array]:
    """One RGB frame for each chosen env."""
    frames = envs.render(indices)
    try:
        return [to_rgb(frame) for frame in frames]
    except InputError as error:
        raise InputError(f"{envs.name} cannot render: {error} {_ADVICE}") from None


def to_rgb(frame: Any) -> Array:
    """Takes grey, RGB and RGBA, with channels last or first. Floats up to 1 are fractions of white."""
    pixels = np.asarray(frame)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size or pixels.dtype.kind not in "buif":
        found = f"an array of shape {np.shape(frame)}" if np.ndim(frame) else type(frame).__name__
        raise InputError(f"render() returned {'None' if frame is None else found}.")
    if pixels.dtype != np.uint8:
        white = 255 if pixels.dtype.kind in "bf" and not (pixels > 1).any() else 1
        pixels = np.nan_to_num(pixels * float(white)).round().clip(0, 255).astype(np.uint8)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def resized(frame: Array, height: int, width: int) -> Array:
    if frame.shape[:2] == (height, width):
        return frame
    method = Image.Resampling.NEAREST if height > frame.shape[0] else Image.Resampling.BOX
    return np.asarray(Image.fromarray(frame).resize((width, height), method))


def enlarged(frame: Array) -> Array:
    """Players blur a tiny picture as they stretch it; a whole factor keeps its pixels sharp."""
    height, width = frame.shape[:2]
    factor = math.ceil(_SMALL / max(height, width))
    return resized(frame, height * factor, width * factor)


def grid(frames: Sequence[Array]) -> Array:
    """The frames in rows, nearly square, and shrunk where they would not fit a screen."""
    if len(frames) == 1:
        return frames[0]
    columns = math.ceil(math.sqrt(len(frames)))
    rows = math.ceil(len(frames) / columns)
    height, width = frames[0].shape[:2]
    scale = min(1, (_LARGEST_GRID // columns - _GAP) / max(height, width))
    height, width = max(1, int(height * scale)), max(1, int(width * scale))
    picture = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3), _GAP_GREY, np.uint8)
    for index, frame in enumerate(frames):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        picture[top : top + height, left : left + width] = resized(frame, height, width)
    return picture
