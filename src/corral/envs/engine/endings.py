"""Reads the ends of episodes from a batched env's info."""

from typing import Any

import numpy as np

from corral.core.spaces import Array, Layout
from corral.envs.engine.block import Info
from corral.envs.engine.buffers import StepBuffers
from corral.envs.engine.infos import choose_infos, episode_metrics, row_of, snapshot
from corral.envs.engine.values import as_array, check_fit, checked_leaves

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")  # Gymnasium 1 and Gymnasium 0.29
_HIDDEN_KEYS = {prefix + key for key in FINAL_OBSERVATION_KEYS for prefix in ("", "_")}


def store_final_observations(buffers: StepBuffers, layout: Layout, info: Info, ended: Array) -> None:
    """Copy the last observations of the rows that `ended` from the info, and mark those that it lacks."""
    key = next((key for key in FINAL_OBSERVATION_KEYS if key in info), None)
    if key is None:
        buffers.has_final[ended] = False
        return
    finals, given = info[key], info.get(f"_{key}", ended)
    rows = np.logical_and(ended, given)
    buffers.has_final[ended & ~rows] = False
    if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):  # one for each env
        for row in rows.nonzero()[0]:
            if finals[row] is None:
                buffers.has_final[row] = False
                continue
            for target, leaf in zip(buffers.final_observations, checked_leaves(layout, finals[row]), strict=True):
                target[row] = leaf
    elif rows.any():
        for target, part in zip(buffers.final_observations, layout.leaves, strict=True):
            check_fit(part, values := as_array(part.pick(finals))[rows])
            target[rows] = values.reshape(len(values), *part.shape)


def metrics_by_row(info: Info, ended: Array, whole_games: bool) -> dict[int, dict[str, Any]]:
    """The episode metrics of the rows that `ended`."""
    names = ("is_success", "episode_metrics", "episode", "final_info")
    wanted = {key: info[key] for name in names for key in (name, f"_{name}") if key in info}
    metrics = {}
    for row in ended.nonzero()[0].tolist() if wanted else ():
        own = row_of(wanted, row, len(ended))
        metrics[row] = episode_metrics(own | (own.get("final_info") or {}), whole_games)
    return metrics


def without_final_observations(info: Info) -> Info:
    """A copy of the info that a later reset cannot change."""
    return snapshot({key: value for key, value in info.items() if key not in _HIDDEN_KEYS})


def same_step_info(info: Info, ended: Array, restarted: Array, restart_info: Info | None) -> Info:
    """The ending rows' info moves to `final_info`, and that of any reset takes its place."""
    final_info, _ = info.pop("final_info", None), info.pop("_final_info", None)
    if ended.any() and not isinstance(final_info, dict):
        final_info = choose_infos(ended, info, {})
    if restart_info is not None:
        info = choose_infos(restarted, restart_info, info)
    return info | {"final_info": final_info, "_final_info": ended.copy()} if ended.any() else info
