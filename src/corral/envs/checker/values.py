"""Judges what a simulator returned. Each function is pure."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Array, Layout, Leaf, bounds_of
from corral.envs.checker.findings import CheckFinding, UncheckableError
from corral.envs.engine.block import Info
from corral.envs.engine.infos import episode_metrics
from corral.envs.engine.values import as_array, unfit_value

_ROUNDING = 1e-5
_MANY_SINGLE_STEPS = 100  # one-step episodes in a row, after none but longer ones
_OVERSHOOT = 0.05  # of the range. An integrator that passes a limit by less harms no learner.


def observation_arrays(layout: Layout, observation: Any, batch: tuple[int, ...], when: str) -> list[Array]:
    arrays = []
    for leaf in layout.leaves:
        try:
            array = as_array(value := leaf.pick(observation))
        except (LookupError, TypeError, ValueError):
            raise UncheckableError("shape", f"{name_of_leaf(leaf)} is missing or is no array, {when}.") from None
        if array.dtype.kind not in "biuf":
            raise UncheckableError("dtype", f"{name_of_leaf(leaf)} is not made of numbers, {when}.")
        if array.shape != (shape := (*batch, *leaf.shape)):
            raise UncheckableError(
                "shape", f"{name_of_leaf(leaf)} has shape {array.shape} {when}, but its space says {shape}."
            )
        if type(value) is float and leaf.dtype.kind == "f":  # Python's own number has no dtype to be wrong
            array = array.astype(leaf.dtype)
        arrays.append(array)
    return arrays


def judge_leaf(leaf: Leaf, array: Array, when: str) -> Iterator[CheckFinding]:
    is_box = isinstance(leaf.space, spaces.Box)  # the other spaces take any integers
    if (lost := unfit_value(array, leaf.dtype)) is not None:
        problem = f"{name_of_leaf(leaf)} has {lost} {when}, which its space's dtype, {leaf.dtype}, cannot hold."
        yield CheckFinding(
            "dtype", problem, own_cure="Declare a Box whose dtype holds its values. Training stops at this."
        )
    elif (array.dtype != leaf.dtype) if is_box else (array.dtype.kind == "f"):
        yield CheckFinding("dtype", f"{name_of_leaf(leaf)} is {array.dtype} {when}, but its space says {leaf.dtype}.")
    if not (finite := np.isfinite(array)).all():
        yield CheckFinding("nan", f"{name_of_leaf(leaf)} has {_first(array, ~finite)} {when}.")
    low, high = bounds_of(leaf.space)
    outside = finite & ((array < low) | (array > high))
    if not outside.any():
        return
    low, high = (np.broadcast_to(bound, array.shape).astype(float) for bound in (low, high))
    far = outside
    if array.dtype.kind == "f":
        outside = outside & ~(np.isclose(array, low, _ROUNDING) | np.isclose(array, high, _ROUNDING))
        margin = np.nan_to_num(_OVERSHOOT * (high - low), posinf=0)
        far = outside & ((array < low - margin) | (array > high + margin))
    if (shown := far if far.any() else outside).any():
        limits = f"[{low[shown][0]:g}, {high[shown][0]:g}]"
        problem = f"{name_of_leaf(leaf)} has {_first(array, shown)} {when}, outside {limits}."
        yield CheckFinding("bounds", problem, is_fault=bool(far.any()))


def judge_keys(space: spaces.Space[Any], observation: Any) -> Iterator[CheckFinding]:
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        for key, value in observation.items():
            if key in space.spaces:
                yield from judge_keys(space[key], value)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":  # text is left out on purpose
                problem = f"The observation has the key {key!r:.60}, which its space lacks, so no policy will see it."
                yield CheckFinding("shape", problem, is_fault=False)


def name_of_leaf(leaf: Leaf) -> str:
    return f"The observation's {leaf.name!r}" if leaf.path else "The observation"


def _first(array: Array, chosen: Array) -> str:
    index = np.argwhere(chosen)[0].tolist()
    return f"{float(array[tuple(index)]):g}" + (f" at index {index}" if index else "")


def judge_endings(endings: list[tuple[int, bool]]) -> Iterator[CheckFinding]:
    """From (length, terminated) pairs. A time limit shows as many episodes of the greatest length."""
    lengths = [length for length, _ in endings]
    counts = Counter(lengths)
    if _MANY_SINGLE_STEPS <= counts[1] < len(lengths) and max(lengths[-counts[1] :]) == 1:
        problem = f"The first episode lasted {lengths[0]} steps, and the last {counts[1]:,} one step each."
        yield CheckFinding("incomplete-reset", problem)
    longest = max(counts, default=0)
    just_below = sum(counts[longest - gap] for gap in range(1, 3))
    all_terminated = all(terminated for length, terminated in endings if length == longest)
    # Among many episodes a few may share the greatest length by chance, so more must do so.
    if longest > 1 and all_terminated and counts[longest] >= min(5, max(3, len(endings))) + 3 * just_below:
        yield CheckFinding(
            "time-limit",
            f"{counts[longest]} of {len(endings)} episodes terminated at exactly step {longest}, and none "
            "ran longer. That looks like a time limit reported as termination.",
        )


def judge_metrics(info: Info) -> Iterator[CheckFinding]:
    """Of one env's last info in an episode."""
    metrics = info.get("episode_metrics")
    if not isinstance(metrics, Mapping | None):
        yield CheckFinding(
            "metrics", f"episode_metrics is a {type(metrics).__name__}, so nothing in it is logged.", False
        )
        return
    logged = episode_metrics(info, whole_games=False)
    given = {**(metrics or {}), "is_success": info.get("is_success")}
    for key, value in given.items():
        is_absent = value is None or (np.isscalar(value) and value != value)  # NaN means not applicable
        if not str(key).isprintable():
            yield CheckFinding("metrics", f"The metric {key!r:.60} has a control character in its name.", False)
        elif not is_absent and not np.isfinite(logged.get(str(key), np.nan)):
            shown = " ".join(f"{value!r:.60}".split())
            yield CheckFinding("metrics", f"The metric {key!r:.60} is {shown}, not one finite number.", False)


def judge_frames(frames: list[Any]) -> Iterator[CheckFinding]:
    for frame in frames:
        if not isinstance(frame, np.ndarray):
            yield CheckFinding("render", f"render returned {'None' if frame is None else type(frame).__name__}.")
            return
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            yield CheckFinding("render", f"render returned {frame.dtype} of shape {frame.shape}.")
            return
    if len(shapes := {frame.shape for frame in frames}) > 1:
        yield CheckFinding(
            "render", f"Frames change size: {sorted(shapes)}.", own_cure="Keep one size, as video needs."
        )
    elif len({frame.tobytes() for frame in frames}) == 1 and np.ptp(frames[0], axis=(0, 1)).max() == 0:
        if frames[0].any():
            yield CheckFinding("render", "Every frame is the same blank picture.", is_fault=False)
        else:
            yield CheckFinding("render", "Every frame is black.", own_cure="See that it draws without a window too.")
