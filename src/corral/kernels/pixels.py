"""From stored image frames to a CNN's input in one pass."""

from numba import float32

from corral.core.jit import lean_kernel
from corral.core.spaces import Array
from corral.kernels.matrices import window


@lean_kernel
def gather_pixels(target: Array, frames: Array, ages: Array, rows: Array, shift: float, scale: float) -> None:
    """Stack, scale and interleave `frames` (slots, envs, height, width, channels) into channels-last rows."""
    _, envs, height, width, channels = frames.shape
    pixels, depth = height * width, target.shape[3]
    stack, size, low = depth // channels, pixels * channels, float32(shift)
    for i in range(len(rows)):
        row, out = rows[i], window(target, i * pixels * depth, pixels * depth)
        oldest = stack - 1 - ages[row // envs, row % envs]  # slots before this one precede the episode
        if stack == 4 and channels == 1:  # Atari's case, spelled out so that it vectorises
            a, b = window(frames, row * size, size), window(frames, (row + envs) * size, size)
            c, d = (
                window(frames, (row + 2 * envs) * size, size),
                window(frames, (row + 3 * envs) * size, size),
            )
            p, q, r = (
                float32(scale * (oldest <= 0)),
                float32(scale * (oldest <= 1)),
                float32(scale * (oldest <= 2)),
            )
            for j in range(size):
                out[4 * j], out[4 * j + 1] = (float32(a[j]) - low) * p, (float32(b[j]) - low) * q
                out[4 * j + 2], out[4 * j + 3] = (
                    (float32(c[j]) - low) * r,
                    (float32(d[j]) - low) * float32(scale),
                )
            continue
        for slot in range(stack):
            frame, factor = (
                window(frames, (row + slot * envs) * size, size),
                float32(scale * (oldest <= slot)),
            )
            if stack == 1:
                for j in range(size):
                    out[j] = (float32(frame[j]) - low) * factor
                continue
            for channel in range(channels):
                part, source = window(out, slot * channels + channel, 0), window(frame, channel, 0)
                for j in range(pixels):
                    part[j * depth] = (float32(source[j * channels]) - low) * factor
