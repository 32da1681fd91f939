"""Reads a dataset, whoever wrote it, and checks every array."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import CorralError, InputError, import_extra
from corral.core.files import expand_home
from corral.core.memory import check_fits
from corral.core.spaces import Array, Layout, bounds_of, describe
from corral.core.text import printable
from corral.data.demonstrations import Demonstration, Demonstrations
from corral.nn.origins import is_wide

DATA_FOLDER, METADATA = "data", "metadata.json"
# `algo=auto` builds several learners, which share what has been read.
_in_use: weakref.WeakValueDictionary[object, Demonstrations] = weakref.WeakValueDictionary()


def read_demonstrations(path: str) -> Demonstrations:
    """From a dataset's folder, or from the folder `data` in it."""
    folder = expand_home(path)
    data = folder / DATA_FOLDER if (folder / DATA_FOLDER).is_dir() else folder
    if not (data / METADATA).is_file():
        found = f"has no {DATA_FOLDER}/{METADATA}" if folder.exists() else "does not exist"
        raise InputError(f"demonstrations takes the folder of a Minari dataset, and {folder} {found}.")
    version = data.resolve(), (data / METADATA).stat().st_mtime_ns
    if (demonstrations := _in_use.get(version)) is None:
        demonstrations = _in_use[version] = _read(data, f"the dataset {folder}")
    return demonstrations


def _read(data: Path, origin: str) -> Demonstrations:
    storages = import_extra("minari.dataset.minari_storage", "minari").MinariStorage
    episodes = list[Demonstration]()
    try:
        metadata = storages.read_raw_metadata(data)
        if not {"observation_space", "action_space"} <= metadata.keys():  # Minari would run the code that it names
            raise ValueError("its metadata does not give the spaces")
        storage = storages.read(data)
        observed, acted = Layout(storage.observation_space), Layout(storage.action_space)
        step_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in (*observed.leaves, *acted.leaves))
        check_fits(f"All of {origin}", storage.total_steps * step_bytes, "Use fewer episodes.")
        for number in range(storage.total_episodes):
            try:
                episodes += [_checked(episode, observed, acted) for episode in storage.get_episodes([number])]
            except ImportError:
                raise
            except Exception as error:
                raise ValueError(f"in episode {number}, {_cause(error)}") from None
    except CorralError:
        raise
    except Exception as error:  # Minari, h5py, PyArrow and Pillow share no class of errors
        raise InputError(f"Cannot read {origin}: {_cause(error)}.") from None
    if not (episodes := [episode for episode in episodes if episode.steps]):
        raise InputError(f"There are no steps in {origin}.")
    return Demonstrations(origin, storage.observation_space, storage.action_space, episodes)


def _cause(error: Exception) -> str:
    text = printable(str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__)
    return f"it lacks {text}" if isinstance(error, KeyError) and " " not in text else text


def _checked(episode: Mapping[str, Any], observed: Layout, acted: Layout) -> Demonstration:
    rewards, terminations = np.asarray(episode["rewards"], np.float64), np.asarray(episode["terminations"], bool)
    if rewards.ndim != 1 or terminations.shape != rewards.shape or not np.isfinite(rewards).all():
        raise ValueError("the rewards are not one finite number for each step")
    observations = _leaves(observed, episode["observations"], len(rewards) + 1, "observations")
    actions = _leaves(acted, episode["actions"], len(rewards), "actions")
    return Demonstration(observations, actions, rewards, bool(terminations[-1:].any()))


def _leaves(layout: Layout, values: Any, rows: int, kind: str) -> dict[str, Array]:
    """Continuous values may lie outside their bounds, as a controller's and a simulator's often do."""
    arrays = {}
    for leaf in layout.leaves:
        array, subject = np.asarray(leaf.pick(values)), f"the {kind}{f' of {leaf.name!r}' if leaf.name else ''}"
        if array.dtype.kind not in "biuf" or array.shape[:1] != (rows,) or array.size != rows * leaf.size:
            raise ValueError(f"{subject} have shape {array.shape}, and should have {(rows, *leaf.shape)}")
        array, (low, high) = array.reshape(rows, *leaf.shape), bounds_of(leaf.space)
        with np.errstate(all="ignore"):
            converted = array.astype(leaf.dtype, copy=False)
            usable = converted if is_wide(leaf.dtype) or leaf.dtype.kind != "f" else converted.astype(np.float32)
        if not np.isfinite(usable if leaf.dtype.kind == "f" else array).all():
            raise ValueError(f"{subject} hold NaN or infinity")
        is_outside = not isinstance(leaf.space, spaces.Box) and ((array < low) | (array > high)).any()
        if is_outside or (leaf.dtype.kind != "f" and (converted != array).any()):
            raise ValueError(f"{subject} hold a value outside {describe(leaf.space)}")
        arrays[leaf.name] = np.require(converted, requirements=["C", "W"])
    return arrays
