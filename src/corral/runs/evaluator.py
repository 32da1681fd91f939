"""Evaluation during training, on envs of its own or, where there is only one simulator, on borrowed ones."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

import gymnasium

from corral.core.errors import CorralError
from corral.core.notices import notice
from corral.runs.agent import Agent
from corral.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, check_evaluation, default_env_count, play_episodes
from corral.runs.opening import borrows_envs, evaluation_options, open_envs, training_options
from corral.runs.playing import Player
from corral.vector.envs import Envs


def _is_light(env: object) -> bool:
    """Whether more copies are known to cost little. A user may train on few because the machine holds no more."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    return spec is not None and str(spec.entry_point).startswith(("gymnasium.", "corral."))


class Evaluator:
    def __init__(self, agent: Agent) -> None:
        self.agent, config = agent, agent.config
        self._borrows = borrows_envs(config)
        self.envs: Envs | None = None
        self.max_episode_steps = MAX_EPISODE_STEPS
        if not self._borrows and (config.eval_env is not None or config.eval_env_kwargs):
            # A mistake in these should show now, and not an hour into the run.
            try:
                Player(agent.policy, self._own_envs(), True, 0)
            except BaseException:
                self.close()
                raise

    @property
    def borrows(self) -> bool:
        """Whether it uses the training envs. It tries to open its own first, as a port or a lock may allow no more."""
        config = self.agent.config
        if not self._borrows and self.envs is None and config.eval_env is None and not config.eval_env_kwargs:
            try:
                envs = self._own_envs()
                envs.reset_in_place([config.seed] * envs.num_envs)
            except CorralError as error:
                with suppress(Exception):
                    self.close()
                self._borrows, self.envs = True, None
                notice(f"Evaluation borrows the training envs, as no more would start: {str(error).splitlines()[0]}")
        return self._borrows

    def _own_envs(self) -> Envs:
        if self.envs is None:
            config = self.agent.config
            options = evaluation_options(training_options(config), config.eval_env, config.eval_env_kwargs)
            count = default_env_count(options["env"], config.eval_episodes)
            if not _is_light(options["env"]):
                count = min(count, self.agent.envs.num_envs)
            self.envs = open_envs({**options, "seed": config.seed}, config.action_mask, count)
        return self.envs

    def run(self, episodes: int, deterministic: bool, after_step: Callable[[], None] | None = None) -> Evaluation:
        agent, seed = self.agent, self.agent.config.seed
        check_evaluation(episodes, seed)
        with agent.lending_envs() if self.borrows else nullcontext(self._own_envs()) as envs:
            return play_episodes(agent.policy, envs, episodes, seed, deterministic, self.max_episode_steps, after_step)

    def run_capped(self, cap: int | None, after_step: Callable[[], None]) -> Evaluation:
        """A periodic evaluation. Without a `cap` on their length, episodes are played whole."""
        config, self.max_episode_steps = self.agent.config, min(cap or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS)
        try:
            return self.run(config.eval_episodes, config.eval_deterministic, after_step)
        finally:
            self.max_episode_steps = MAX_EPISODE_STEPS

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
            self.envs = None
