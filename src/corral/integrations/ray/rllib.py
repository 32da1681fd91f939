"""Any env that Corral can open, as an env of RLlib."""

import inspect
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from corral.core.cores import CORES_VARIABLE
from corral.core.errors import InputError, MissingExtraError, import_extra, suggestion
from corral.core.seeding import Stream, derive_seeds
from corral.core.spaces import Array, Layout
from corral.envs.engine.block import Info
from corral.envs.engine.envs import Envs
from corral.envs.engine.infos import batch_infos, row_of, split_info
from corral.envs.make import make
from corral.envs.unbatching import cannot_unbatch, unbatched
from corral.integrations.ray.shipping import Parcel

_RLLIBS_OWN = ("env", "n_envs", "seed", "autoreset")
_options: dict[uuid.UUID, dict[str, Any]] = {}  # of the envs that this process has registered or unpacked
_folders: list[tempfile.TemporaryDirectory[str]] = []  # they go when the process ends


def to_rllib(
    env: Any,
    name: str | None = None,
    *,
    files: Sequence[str] | Literal[False] = (),
    float_images: bool = True,
    **options: Any,
) -> str:
    """Register the env with RLlib, and return its name there, for `config.environment(name)`.

    `options` are those of `corral.make`; RLlib's `env_config` adds to `env_kwargs`. The env's own files travel to
    the runners, and so do `files`; with False none do. With `gym_env_vectorize_mode="vector_entry_point"`, each
    runner steps its envs as one batch. `float_images` turns an image of bytes into floats from 0 to 1, without which
    RLlib's own networks fail.
    """
    known = [option for option in inspect.signature(make).parameters if option not in _RLLIBS_OWN]
    for option in options.keys() - set(known):
        raise InputError(f"to_rllib has no option {option!r}.{suggestion(option, known)}")
    options = {**options, "env": env}
    creator = _Creator(Parcel.pack(options, [files] if isinstance(files, str | Path) else files), float_images)
    import_extra("ray", "ray")
    try:
        from ray.tune import register_env
    except ImportError:
        raise MissingExtraError('RLlib is not installed. Run: pip install "ray[rllib]"') from None
    name = name or f"corral-{creator.key.hex[:12]}"
    _options[creator.key] = options
    register_env(name, creator)
    return name


class _Creator:
    def __init__(self, parcel: Parcel, float_images: bool) -> None:
        self.parcel, self.float_images, self.key = parcel, float_images, uuid.uuid4()

    def __call__(self, context: Mapping[str, Any]) -> Any:
        """RLlib adds `num_envs` where it wants a vector env."""
        if self.key not in _options:
            # Runners share their node, and Ray says through this variable how many cores each has.
            os.environ.setdefault(CORES_VARIABLE, os.environ.get("OMP_NUM_THREADS", "1"))
            _folders.append(tempfile.TemporaryDirectory(prefix="corral-files-"))
            _options[self.key] = self.parcel.unpack(Path(_folders[-1].name))
        options, arguments = _options[self.key], dict(context)
        count = arguments.pop("num_envs", None)
        options = options | {"env_kwargs": {**(options.get("env_kwargs") or {}), **arguments}}
        # For simulators that are seeded when they are built. With a seed, RLlib has seeded NumPy for this runner.
        seed = int(np.random.randint(2**31))
        made = make(**options, n_envs=count or 1, seed=seed)
        can_hold = made.engine.description.can_hold
        delayed = make(made, autoreset="next_step") if can_hold else unbatched(made, "next_step")
        if delayed is None:
            made.close()
            raise cannot_unbatch(made, "cannot pause one env, so RLlib would miss each episode's first step")
        envs = BatchedEnv(delayed, self.float_images, getattr(context, "worker_index", None) or 0)
        return SingleEnv(envs) if count is None else envs


class BatchedEnv(VectorWrapper):
    """Next-step resets, and infos that hold one entry for each env under every key: RLlib assumes both."""

    def __init__(self, envs: Envs, float_images: bool, runner: int) -> None:
        super().__init__(envs)
        self._runner = runner
        self.env: Envs = envs
        space = envs.single_observation_space
        self._scales = float_images and isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3
        if self._scales:
            self.single_observation_space = Box(0, 1, space.shape, np.float32)
            self.observation_space = batch_space(self.single_observation_space, envs.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """RLlib gives env i of runner k the seed + k + i, so neighbouring runners would play the same episodes."""
        seeds = None if seed is None else derive_seeds(seed, Stream.TRAINING_ENVS, self.num_envs, self._runner)
        observations, info = self.env.reset(seed=seeds, options=options)
        return self._shown(observations), self._regular(info)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return self._shown(observations), rewards, terminated, truncated, self._regular(info)

    def close(self, **kwargs: Any) -> None:
        self.env.engine.close()  # closing a view of envs would leave them open

    def _shown(self, observations: Any) -> Any:
        return observations / np.float32(255) if self._scales else observations

    def _regular(self, info: Info) -> Info:
        return batch_infos(dict(enumerate(split_info(info, self.num_envs))), self.num_envs) if info else info


class SingleEnv(gymnasium.Env[Any, Any]):
    """One env, for RLlib's default way to vectorise."""

    def __init__(self, envs: BatchedEnv) -> None:
        self.envs = envs
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.metadata = {key: value for key, value in envs.metadata.items() if key != "autoreset_mode"}
        self.render_mode = envs.render_mode
        self._observations, self._actions = Layout(self.observation_space), Layout(self.action_space)
        self._last_actions: Any = None  # of a step that ended an episode

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        if self._last_actions is not None and seed is None and not options:
            observations, *_, info = self.envs.step(self._last_actions)  # it shows the reset that it has made already
        else:
            observations, info = self.envs.reset(seed=seed, options=options)
        self._last_actions = None
        return self._first(observations), row_of(info, 0, 1)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        actions = self._actions.unflatten([[leaf] for leaf in self._actions.flatten(action)])
        observations, rewards, terminated, truncated, info = self.envs.step(actions)
        self._last_actions = actions if terminated[0] or truncated[0] else None
        return self._first(observations), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), row_of(info, 0, 1)

    def _first(self, observations: Any) -> Any:
        return self._observations.unflatten([leaf[0] for leaf in self._observations.flatten(observations)])

    def render(self) -> Any:
        return (self.envs.render() or [None])[0]

    def close(self) -> None:
        self.envs.close()
