"""Writes a dataset an episode at a time, so that an interruption keeps those that are whole."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from corral.core.credentials import hidden
from corral.core.errors import InputError, import_extra
from corral.core.files import expand_home, writing
from corral.core.notices import notice
from corral.core.spaces import Layout, Space
from corral.data.demonstrations import Demonstration
from corral.integrations.minari.reading import DATA_FOLDER
from corral.runs.faults.signals import deferring_signals


class DatasetWriter:
    """It refuses a folder that is in use at once, and creates nothing before the first episode."""

    def __init__(self, out: str | Path) -> None:
        self.folder, self.episodes = expand_home(out), 0
        self._minari = import_extra("minari", "minari")
        import_extra("h5py", "minari")
        if self.folder.exists() and not (self.folder.is_dir() and not any(self.folder.iterdir())):
            raise InputError(f"{self.folder} exists. Name a new or an empty folder for the dataset.")
        self._storage: Any = None

    def describe_env(self, observations: Space, actions: Space, env: Any, arguments: dict[str, Any]) -> None:
        """With `env` as a Gymnasium id, Minari's `recover_environment` can build it again."""
        _check_keys(spaces.Tuple([observations, actions]))
        self._layouts, self._spec = (Layout(observations), Layout(actions)), _spec_of(env, arguments)

    def add(self, episode: Demonstration) -> None:
        numbers = episode.rewards, *episode.observations.values(), *episode.actions.values()
        if not all(np.isfinite(values).all() for values in numbers):
            notice("An episode holds NaN or infinity, so it is left out of the dataset.")
            return
        observations, actions = (
            layout.unflatten([arrays[leaf.name] for leaf in layout.leaves])
            for layout, arrays in zip(self._layouts, (episode.observations, episode.actions), strict=True)
        )
        is_last = np.arange(episode.steps) == episode.steps - 1
        buffer = self._minari.data_collector.EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=episode.rewards,
            terminations=is_last & episode.terminated,
            truncations=is_last & (not episode.terminated),
            infos={},
        )
        with writing(self.folder), deferring_signals(lambda: None, lambda: False):
            self._storage = self._storage or self._create()
            self._storage.update_episodes([buffer])
            self.episodes += 1

    def _create(self) -> Any:
        self.folder.mkdir(parents=True, exist_ok=True)
        storages, (observed, acted) = self._minari.dataset.minari_storage.MinariStorage, self._layouts
        # JPEG would make the pixels differ from those that the policy later sees.
        data = self.folder.absolute() / DATA_FOLDER
        storage = storages.new(data, observed.space, acted.space, self._spec, jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", self.folder.resolve().name)
        dataset_id = name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": self._minari.__version__})
        return storage


def _check_keys(space: Space) -> None:
    """HDF5 would take such a key for a path, and the dataset could not be read."""
    for key in space.spaces if isinstance(space, spaces.Dict) else ():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise InputError(f"A Minari dataset cannot hold the key {key!r}. Its keys are text, without a slash.")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            _check_keys(inner)


def _spec_of(env: Any, arguments: dict[str, Any]) -> EnvSpec | None:
    """None where that would store a credential, or anything that JSON cannot hold."""
    if not (isinstance(env, str) and env in gymnasium.registry) or hidden(arguments) != arguments:
        return None
    spec = gymnasium.registry[env]
    kwargs = spec.kwargs | arguments
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    try:
        return EnvSpec.from_json(dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit).to_json())
    except (TypeError, ValueError):
        return None
