"""Cuts and joins what `Replay.state` gives: its counters, and runs of frames under the keys `ARRAY.FIRST_SERIAL`."""

import sys
from collections.abc import Iterable, Mapping

from corral.core.spaces import Array
from corral.data.step_infos import join_infos, split_infos
from corral.kernels.replay import OLDEST, WRITTEN

SETTLED = "settled"  # the key of the serial number below which no frame or step will change


def settled_frames(state: Mapping[str, Array]) -> tuple[range, int]:
    """The serial numbers of the frames that will not change, and about how many bytes each takes."""
    oldest, written = (int(state["counters"][index]) for index in (OLDEST, WRITTEN))
    frame_bytes = sum(piece.nbytes for piece in state.values()) // max(written - oldest, 1)
    # The last frame is left out, so that what remains shows which arrays this replay has.
    return range(oldest, min(int(state[SETTLED]), written - 1)), frame_bytes


def frames_between(state: Mapping[str, Array], first: int, end: int = sys.maxsize) -> dict[str, Array]:
    part = {}
    for key, piece in state.items():
        name, _, serial = key.partition(".")
        if not serial:
            continue
        low, high = max(first - int(serial), 0), min(end - int(serial), len(state[f"rewards.{serial}"]))
        if low < high:
            rows = join_infos(split_infos(piece)[low:high]) if name == "infos" else piece[low:high]
            part[f"{name}.{int(serial) + low}"] = rows
    return part


def joined(newest: Mapping[str, Array], earlier: Iterable[Mapping[str, Array]], oldest: int) -> dict[str, Array]:
    """One state, without the frames before `oldest`, and without arrays that the run has since stopped keeping."""
    names = {key.partition(".")[0] for key in newest}
    state = {key: piece for part in earlier for key, piece in part.items() if key.partition(".")[0] in names}
    state |= {**newest, "counters": newest["counters"].copy()}
    state["counters"][OLDEST] = max(state["counters"][OLDEST], oldest)
    return state
