"""Clips of a policy at play: on request, and at an interval during training."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.cores import torch_threads
from corral.core.errors import CorralError, InputError
from corral.core.files import PARTIAL_SUFFIX
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_seeds
from corral.core.spaces import Array
from corral.envs.engine.envs import Envs
from corral.nn.policy import Policy
from corral.reporting.viewing.pictures import RENDER_MODE, drawing, frame_rate, grid, render
from corral.reporting.viewing.video_files import video_format, write_video
from corral.runs.agent import Agent
from corral.runs.callbacks import Callback, TrainerView
from corral.runs.evaluation import MAX_EPISODE_STEPS, host_of
from corral.runs.opening import borrows_envs, evaluation_options, open_envs, open_envs_for, training_options
from corral.runs.players import player_for
from corral.runs.playing import BasePlayer
from corral.runs.progress import is_due
from corral.runs.storage.folder import RunFolder


def record_video(
    policy: Policy,
    path: Path,
    env: Any = None,
    *,
    episodes: int | None = None,
    length: int | None = None,
    tiles: int = 1,
    seed: int = 1,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    overwrite: bool = False,
    against: Any = None,
) -> Path:
    """Record a policy at play, by default for one episode. Returns the path that was written.

    Args:
        policy: What acts.
        path: An MP4 or GIF file.
        env: The env to play in, by default the one that the policy was trained on.
        episodes: How many episodes each env plays.
        length: The most frames.
        tiles: How many envs are shown side by side.
        seed: With the same seed, these are the episodes that `evaluate` scores.
        deterministic: Whether the policy takes its best action, or samples one.
        env_kwargs: Arguments for the env's constructor.
        overwrite: Whether to replace an existing file. Otherwise the new one gets a number.
        against: Who plays the other sides, if agents are opposed. By default the policy itself.
    """
    video_format(path)
    with (
        drawing(),
        open_envs_for(
            host_of(policy, against), env, tiles, seed=seed, env_kwargs=env_kwargs, render_mode=RENDER_MODE
        ) as envs,
    ):
        player, count = (
            player_for(policy, envs, deterministic, seed, against=against or _itself_as_rival(policy)),
            envs.num_envs,
        )
        tiles = min(tiles, count)
        seeds = derive_seeds(seed, Stream.EVALUATION_ENVS, (episodes or 1) * tiles + count)
        if length and not episodes:
            frames = _endless_frames(player, tiles, seeds[:count])
        else:
            rounds = (seeds[first : first + count] for first in range(0, (episodes or 1) * tiles, tiles))
            frames = itertools.chain.from_iterable(_episode_frames(player, tiles, one) for one in rounds)
        with torch_threads(1):
            return _write(path, itertools.islice(frames, length), envs, overwrite)


def _itself_as_rival(policy: Policy) -> Policy | None:
    return policy if policy.lineup and len(policy.lineup.sides) > 1 else None


def _write(path: Path, frames: Iterator[list[Array]], envs: Envs, overwrite: bool = False) -> Path:
    """`frames` gives a picture from each env at a time."""
    colours: set[bytes] = set()

    def pictures() -> Iterator[Array]:
        for tiles in frames:
            for tile in tiles if len(colours) < 2 else ():
                colours.update(extreme.tobytes() for extreme in (tile.min(axis=(0, 1)), tile.max(axis=(0, 1))))
            yield grid(tiles)

    written = write_video(path, pictures(), frame_rate(envs), overwrite)
    if len(colours) < 2:
        colour = "one plain colour" if any(colours.pop()) else "black"
        notice(f"{written} shows nothing: every frame that {envs.name} rendered is {colour}.")
    return written


def _endless_frames(player: BasePlayer, tiles: int, seeds: list[int]) -> Iterator[list[Array]]:
    player.reset(seeds)
    while True:
        yield render(player.envs, range(tiles))
        player.step()
        player.envs.pop_episodes()


def _episode_frames(player: BasePlayer, tiles: int, seeds: list[int]) -> Iterator[list[Array]]:
    """One episode in each tile. A tile that is done keeps its last frame."""
    player.reset(seeds)
    playing, frames = list(range(tiles)), dict[int, Array]()
    while playing and player.steps < MAX_EPISODE_STEPS:
        frames.update(zip(playing, render(player.envs, playing), strict=True))
        yield list(frames.values())
        player.step()
        ended = {episode.env for episode in player.envs.pop_episodes()}
        playing = [index for index in playing if index not in ended]
    if playing:
        notice(f"The episode had not ended after {MAX_EPISODE_STEPS:,} steps, so it was cut short.")


class Clips(Callback):
    """Films the policy every `video_every` steps, always from the same seeds so that clips compare."""

    def __init__(self, agent: Agent, folder: RunFolder, on_video: Callable[[Path], None]) -> None:
        self.agent, self.folder, self.announce = agent, folder, on_video
        self.filmed_at = 0
        with self._envs() as envs:  # an env that cannot render should say so now, and not an hour in
            player = player_for(agent.policy, envs, True, 0, kernels=False)
            player.reset(derive_seeds(agent.config.seed, Stream.VIDEO, envs.num_envs))
            render(envs, [0])

    @contextmanager
    def _envs(self) -> Iterator[Envs]:
        """Open only for the clip, since a simulator that draws may hold much memory."""
        config = self.agent.config
        with _keeping_global_generators(), drawing():
            if borrows_envs(config, self.agent.envs):
                if self.agent.envs.render_mode == "human":
                    raise InputError(f'Video needs the env to be made with render_mode="{RENDER_MODE}".')
                with self.agent.lending_envs() as envs:
                    yield envs
            else:
                options = evaluation_options(training_options(config), config.eval_env, config.eval_env_kwargs)
                options |= {"seed": config.seed, "render_mode": RENDER_MODE}
                with open_envs(options, config.action_mask, config.video_envs) as envs:
                    yield envs

    def on_start(self, trainer: TrainerView) -> None:
        self.filmed_at = trainer.steps
        for leftover in self.folder.videos.glob(f".step-*{PARTIAL_SUFFIX}"):
            leftover.unlink()

    def on_update(self, trainer: TrainerView) -> None:
        due = is_due(trainer.config.video_every, self.filmed_at, trainer.steps)
        if not due or trainer.stop_reason == "interrupted":
            return
        self.filmed_at = trainer.steps
        try:
            with trainer.progress.timing("video"):
                path = self._film(trainer.steps)
        except CorralError as error:
            notice(f"No clip at step {trainer.steps:,}, and training goes on. {error}")
        else:
            self.announce(path)

    def _film(self, steps: int) -> Path:
        config = self.agent.config
        path = self.folder.videos / f"step-{steps:010}.{config.video_format}"
        with self._envs() as envs, torch_threads(1):
            player = player_for(
                policy := self.agent.policy,
                envs,
                config.eval_deterministic,
                config.seed,
                config.kernels,
                _itself_as_rival(policy),
            )
            seeds = derive_seeds(config.seed, Stream.VIDEO, envs.num_envs)
            frames = _endless_frames(player, min(config.video_envs, envs.num_envs), seeds)
            return _write(path, self._while_in_time(frames), envs)

    def _while_in_time(self, frames: Iterator[list[Array]]) -> Iterator[list[Array]]:
        """A signal or the time limit shortens the clip."""
        for frame in itertools.islice(frames, self.agent.config.video_length):
            yield frame
            if time.monotonic() > self.agent.collector.deadline:
                return


@contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """Many hand-written envs draw from these, and a clip must not shift what the training envs draw."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
