"""The bookkeeping of one env step, which would take a dozen NumPy calls."""

from corral.core.jit import is_finite, lean_kernel
from corral.core.spaces import Array
from corral.kernels.matrices import window

NOT_FINITE, NEEDS_BOOTSTRAP, ENDED = 1, 2, 4


@lean_kernel
def record_step(
    step: int,
    outcome: tuple[Array, Array, Array, Array],
    stored: tuple[Array, Array, Array, Array],
    ages: Array,
    frames: Array,
    slot: int,
) -> int:
    """Store rewards, terminated, truncated and valid; count episode ages; inspect `frames[slot]`.

    Returns the flags for what needs the caller's attention.
    """
    rewards, terminated, truncated, valid = outcome
    finite, cut_short, ended = True, False, False
    for env in range(len(rewards)):
        stored[0][step, env] = rewards[env] if valid[env] else 0.0
        stored[1][step, env] = terminated[env]
        stored[2][step, env] = truncated[env]
        stored[3][step, env] = valid[env]
        fresh = terminated[env] or truncated[env] or not valid[env]
        ages[step + 1, env] = 0 if fresh else ages[step, env] + 1
        finite &= is_finite(stored[0][step, env])
        cut_short |= truncated[env] and valid[env] and not terminated[env]
        ended |= fresh
    size = frames.shape[1] * frames.shape[2]
    newest = window(frames, slot * size, size)
    for i in range(size):
        finite &= is_finite(newest[i])
    return (0 if finite else NOT_FINITE) | (NEEDS_BOOTSTRAP if cut_short else 0) | (ENDED if ended else 0)
