"""Evaluation during training, on envs of its own or, where there is only one simulator, on borrowed ones."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import gymnasium
import psutil

from corral.core.cores import torch_threads
from corral.core.errors import CorralError, SimulatorError
from corral.core.memory import usable_memory
from corral.core.notices import notice
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.engine import Engine
from corral.envs.engine.envs import Envs
from corral.nn.lineup import Lineup
from corral.runs.agent import Agent
from corral.runs.controllers import NewPlayer
from corral.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, check_evaluation, default_env_count, play_episodes
from corral.runs.multi_agent.acting import Contestant
from corral.runs.multi_agent.matches import MatchPlayer
from corral.runs.opening import borrows_envs, evaluation_options, open_envs, training_options
from corral.runs.players import player_for
from corral.runs.playing import BasePlayer
from corral.runs.recording import Recording

_QUICK_BUILD_SECONDS = 0.5


def _is_light(env: object) -> bool:
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    return spec is not None and str(spec.entry_point).startswith(("gymnasium.", "corral.", "ale_py."))


def _most_copies(env: object, training: Envs) -> int:
    """How many envs evaluation may open. A user may train on few because a port or the memory allows no more."""
    if _is_light(env):
        return sys.maxsize
    description = training.engine.description
    is_cheap = description.is_self_contained and description.build_seconds < _QUICK_BUILD_SECONDS
    if not (is_cheap and isinstance(training.engine, Engine)):
        return training.num_envs
    processes = [os.getpid(), *(worker.process.pid for worker in training.engine.pool.workers if worker.alive)]
    at_most_each = sum(psutil.Process(process).memory_info().rss for process in processes) / training.num_envs
    return max(training.num_envs, int(usable_memory() / 2 / at_most_each))


class Evaluator:
    """Scores an agent's current policy. It opens its envs at the first evaluation, and keeps them until `close`."""

    plays_levels = False  # whether each episode is of another level, so that the first few stand for no others

    def __init__(self, agent: Agent) -> None:
        self.agent, config = agent, agent.config
        self._borrows = borrows_envs(config, agent.envs)
        self.envs: Envs | None = None
        self.max_episode_steps = MAX_EPISODE_STEPS
        self.opening_seconds = 0.0  # that its envs have taken to open, in all
        self._episodes_at_once = config.eval_episodes
        self._recording: Recording | None = None
        self._new_player: NewPlayer | None = None
        is_other_env = config.eval_env is not None or bool(config.eval_env_kwargs)
        self._may_fall_back = not (self._borrows or is_other_env)  # until its own envs have taken a step
        if is_other_env and not self._borrows:
            # A mistake in these should show now, and not an hour into the run.
            try:
                player_for(agent.policy, self._own_envs(), True, 0, kernels=False)
            except BaseException:
                self.close()
                raise

    @property
    def borrows(self) -> bool:
        """Whether it uses the training envs. It tries to open its own first, as a port or a lock may allow no more."""
        if not self._borrows and self._may_fall_back:
            try:
                self._own_envs()
            except CorralError as error:
                self._fall_back(error)
        return self._borrows

    def envs_that_step(self, episodes: int = 0) -> int:
        """How many episodes' steps an evaluation pays for. A borrowed batch steps all its envs."""
        envs = self.agent.envs
        return max(
            episodes or self.agent.config.eval_episodes, envs.num_envs if self._borrows and tensor_device(envs) else 0
        )

    @property
    def seconds_to_open(self) -> float:
        """What the next evaluation must spend on that, going by the training envs."""
        return 0.0 if self._borrows or self.envs is not None else self.agent.envs.opening_seconds

    def _fall_back(self, error: CorralError) -> None:
        with suppress(Exception):
            self.close()
        self._borrows, self._may_fall_back = True, False
        notice(f"Evaluation borrows the training envs, as no more would start: {str(error).splitlines()[0]}")

    def _own_envs(self) -> Envs:
        if self.envs is None:
            config = self.agent.config
            options = evaluation_options(training_options(config), config.eval_env, config.eval_env_kwargs)
            count = default_env_count(options["env"], self._episodes_at_once)
            is_same = config.eval_env is None or _is_light(options["env"])
            count = min(count, _most_copies(options["env"], self.agent.envs) if is_same else self.agent.envs.num_envs)
            self.envs = open_envs({**options, "seed": config.seed}, config.action_mask, count)
            self.opening_seconds += self.envs.opening_seconds
        return self.envs

    def run(self, episodes: int, deterministic: bool, after_step: Callable[[], None] | None = None) -> Evaluation:
        """Play episodes of at most `max_episode_steps`.

        Args:
            episodes: How many.
            deterministic: Take the most likely actions, and not sampled ones.
            after_step: Called after each step of the envs. It may raise to end the evaluation.
        """
        agent, seed = self.agent, self.agent.config.seed
        check_evaluation(episodes, seed)

        def stepped() -> None:
            self._may_fall_back = False
            if after_step:
                after_step()

        if not self.borrows:
            try:
                return self._play_on(self._own_envs(), episodes, deterministic, stepped)
            except SimulatorError as error:
                if not self._may_fall_back:
                    raise
                self._fall_back(error)  # many simulators connect only in their first reset
        with agent.lending_envs() as envs:
            return self._play_on(envs, episodes, deterministic, after_step)

    def _play_on(
        self,
        envs: Envs,
        episodes: int,
        deterministic: bool,
        after_step: Callable[[], None] | None,
        prepare: Callable[[int], int] | None = None,
    ) -> Evaluation:
        policy, config, length = self.agent.policy, self.agent.config, self.max_episode_steps

        def play(player: BasePlayer, recording: Recording | None) -> Evaluation:
            return play_episodes(player, episodes, config.seed, length, after_step, prepare, recording)

        def play_against(earlier: Lineup) -> Evaluation:
            """Both sample their actions, or a game without chance would be the same every time."""
            return play(MatchPlayer(Contestant(policy), Contestant(earlier.first), envs, config.seed), None)

        if self._new_player:
            with torch_threads(1):  # as under a policy, or a tensor simulator would take every core
                return play(self._new_player(envs), self._recording)
        result = play(player_for(policy, envs, deterministic, config.seed, config.kernels), self._recording)
        return self.agent.rated(result, play_against)

    @contextmanager
    def recording(self, new_player: NewPlayer | None = None) -> Iterator[Recording]:
        """Record the block's last evaluation. `new_player` builds one that plays in the policy's place."""
        self._recording, self._new_player = Recording(), new_player
        try:
            yield self._recording
        finally:
            self._recording = self._new_player = None

    def run_capped(self, cap: int | None, after_step: Callable[[], None]) -> Evaluation:
        """A periodic evaluation. Without a `cap` on their length, episodes are played whole."""
        return self.run_up_to(cap or MAX_EPISODE_STEPS, self.agent.config.eval_episodes, after_step)

    def ends_within(self, steps: int, after_step: Callable[[], None]) -> bool:
        """Whether an episode ends within that many env steps. A single env takes them all, to get as far as it can."""
        may_fall_back, self._episodes_at_once = self._may_fall_back, 1
        self.close()
        try:
            envs = self.agent.envs if self.borrows else self._own_envs()
            return not self.run_up_to(max(steps // envs.num_envs, 1), 1, after_step).cut_short
        finally:
            self.close()
            self._episodes_at_once = self.agent.config.eval_episodes
            self._may_fall_back = may_fall_back and not self._borrows  # one env may start where ten will not

    def run_up_to(self, length: int, episodes: int, after_step: Callable[[], None]) -> Evaluation:
        self.max_episode_steps = min(length, MAX_EPISODE_STEPS)
        try:
            return self.run(episodes, self.agent.config.eval_deterministic, after_step)
        finally:
            self.max_episode_steps = MAX_EPISODE_STEPS

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
            self.envs = None
