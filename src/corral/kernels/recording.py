"""The bookkeeping of one env step, which would take a dozen NumPy calls."""

from corral.core.jit import inline, is_finite, lean_kernel
from corral.core.spaces import Array
from corral.kernels.matrices import window

NOT_FINITE, NEEDS_BOOTSTRAP, ENDED = 1, 2, 4


@inline
def _all_finite(values: Array) -> bool:
    finite = True
    for i in range(len(values)):
        finite &= is_finite(values[i])
    return finite


@lean_kernel
def record_step(
    envs: Array,
    cursors: Array,
    outcome: tuple[Array, Array, Array, Array],
    stored: tuple[Array, Array, Array, Array],
    ages: Array,
    frames: Array,
    stack: int,
) -> int:
    """For these envs, store rewards, terminated, truncated and valid, count episode ages, and advance the cursors.

    Their new frames must be in place. Returns the flags for what needs the caller's attention.
    """
    rewards, terminated, truncated, valid = outcome
    finite, cut_short, ended = True, False, False
    _, count, columns = frames.shape
    first = end = 0  # of the new frames that lie side by side, and so are inspected together
    for index in range(len(envs)):
        env = envs[index]
        step = cursors[env]
        cursors[env] = step + 1
        stored[0][step, env] = rewards[env] if valid[env] else 0.0
        stored[1][step, env] = terminated[env]
        stored[2][step, env] = truncated[env]
        stored[3][step, env] = valid[env]
        fresh = terminated[env] or truncated[env] or not valid[env]
        ages[step + 1, env] = 0 if fresh else ages[step, env] + 1
        finite &= is_finite(stored[0][step, env])
        cut_short |= truncated[env] and valid[env] and not terminated[env]
        ended |= fresh
        start = ((step + stack) * count + env) * columns
        if start != end:
            finite &= _all_finite(window(frames, first, end - first))
            first = start
        end = start + columns
    finite &= _all_finite(window(frames, first, end - first))
    return (0 if finite else NOT_FINITE) | (NEEDS_BOOTSTRAP if cut_short else 0) | (ENDED if ended else 0)
