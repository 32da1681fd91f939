"""From stored image frames to a CNN's input in one pass."""

from numba import float32

from corral.core.jit import inline, lean_kernel
from corral.core.spaces import Array
from corral.kernels.matrices import clamp, window

Scaling = tuple[Array, Array, float]  # a shift and a scale for each value of a frame, and a limit


@inline
def _scaled(frame: Array, index: int, scaling: Scaling, weight: float) -> float:
    limit = float32(scaling[2])
    return clamp((float32(frame[index]) - scaling[0][index]) * scaling[1][index], -limit, limit) * weight


@lean_kernel
def gather_pixels(target: Array, frames: Array, ages: Array, rows: Array, scaling: Scaling) -> None:
    """Stack, scale and interleave `frames` (slots, envs, height, width, channels) into channels-last rows."""
    _, envs, height, width, channels = frames.shape
    pixels, depth = height * width, target.shape[3]
    stack, size = depth // channels, pixels * channels
    for i in range(len(rows)):
        row, out = rows[i], window(target, i * pixels * depth, pixels * depth)
        oldest = stack - 1 - ages[row // envs, row % envs]  # slots before this one precede the episode
        if stack == 4 and channels == 1:  # Atari's case, spelled out so that it vectorises
            a, b = window(frames, row * size, size), window(frames, (row + envs) * size, size)
            c, d = window(frames, (row + 2 * envs) * size, size), window(frames, (row + 3 * envs) * size, size)
            p, q, r = float32(oldest <= 0), float32(oldest <= 1), float32(oldest <= 2)
            for j in range(size):
                out[4 * j], out[4 * j + 1] = _scaled(a, j, scaling, p), _scaled(b, j, scaling, q)
                out[4 * j + 2], out[4 * j + 3] = _scaled(c, j, scaling, r), _scaled(d, j, scaling, float32(1))
            continue
        for slot in range(stack):
            frame, weight = window(frames, (row + slot * envs) * size, size), float32(oldest <= slot)
            if stack == 1:
                for j in range(size):
                    out[j] = _scaled(frame, j, scaling, weight)
                continue
            for j in range(pixels):
                part = window(out, j * depth + slot * channels, channels)
                for channel in range(channels):
                    part[channel] = _scaled(frame, max(j * channels + channel, 0), scaling, weight)
