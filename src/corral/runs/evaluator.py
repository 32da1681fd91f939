"""Evaluation during training, on envs of its own or, where there is only one simulator, on borrowed ones."""

from collections.abc import Callable

import gymnasium

from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation, check_evaluation, default_env_count, play_episodes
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
        self.borrows = borrows_envs(config)
        self.envs: Envs | None = None
        if not self.borrows and (config.eval_env is not None or config.eval_env_kwargs):
            # A mistake in these should show now, and not an hour into the run.
            try:
                Player(agent.policy, self._own_envs(), True, 0)
            except BaseException:
                self.close()
                raise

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
        if not self.borrows:
            return play_episodes(agent.policy, self._own_envs(), episodes, seed, deterministic, after_step=after_step)
        with agent.lending_envs() as envs:
            return play_episodes(agent.policy, envs, episodes, seed, deterministic, after_step=after_step)

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
