"""Two threads that go through an update turn by turn, with one side of each turn for each.

The second thread only offers to take its side, and the first never waits for one that has not been begun. On a
busy machine the update thus degrades to one thread, and the result is the same either way.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from corral.core import atomics
from corral.core.jit import inline
from corral.core.spaces import Array

# Slots of the board that the threads share, each on a cache line of its own.
_POSTED, _CLAIMED, _DONE, _BOARD_SIZE = 0, 16, 32, 48
_CLOSED = 2**62
_SPINS = 50_000  # about 20 µs
# Rows times parameters in an update, below which starting a second thread costs more than it saves.
WORTH_A_THREAD = 10**7


@inline
def begin(board: Array, leading: bool, turn: int) -> int:
    """The turn to work on. The second thread waits for this one or a later one, which is past all when dismissed."""
    if leading:
        atomics.store(board, _POSTED, turn + 1)
        return turn
    return atomics.wait_for(board, _POSTED, turn + 1, _SPINS) - 1


@inline
def takes(board: Array, leading: bool, turn: int, side: int) -> bool:
    """Side 0 is the first thread's. Side 1 goes to whoever asks first."""
    return leading if side == 0 else bool(atomics.swap_if(board, _CLAIMED, turn, turn + 1))


@inline
def finish(board: Array, turn: int, side: int) -> None:
    if side == 1:
        atomics.store(board, _DONE, turn + 1)


@inline
def await_both_sides(board: Array, turn: int) -> None:
    atomics.wait_for(board, _DONE, turn + 1, 10 * _SPINS)


def new_board() -> Array:
    return np.zeros(_BOARD_SIZE, np.int64)


def run(kernel: Callable[..., int], arguments: tuple[Any, ...], two_threads: bool) -> int:
    """The result of `kernel(leading, board, *arguments)`."""
    board = new_board()
    helper = threading.Thread(target=kernel, args=(False, board, *arguments), daemon=True) if two_threads else None
    try:
        if helper:
            helper.start()
        result = kernel(True, board, *arguments)
    finally:
        board[_POSTED] = _CLOSED
    if helper:
        helper.join()
    return result
