"""Evaluation on given levels. In an evolving run, a plain evaluation is one on the unseen levels."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from corral.core.errors import CorralError, InputError
from corral.curricula.space import Levels
from corral.envs.engine.envs import Envs
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation, check_evaluation
from corral.training.evaluator import Evaluator


def one_level_each(envs: Envs, levels: Levels, played: Sequence[str]) -> Callable[[int], int]:
    """The `prepare` of `play_episodes`, with which episode i is of level i."""
    width = envs.num_envs if levels.are_separate_in(envs) else 1

    def load_next(done: int) -> int:
        chosen = played[done : done + width]
        for env, level in enumerate(chosen):  # spare envs share the last level
            rows = range(env, envs.num_envs if env == len(chosen) - 1 else env + 1)
            levels.queue(envs, level, rows, 0 if levels.are_arguments else None)
        return len(chosen)

    return load_next


class LevelEvaluator(Evaluator):
    plays_levels = True

    def __init__(self, agent: Agent, levels: Levels) -> None:
        super().__init__(agent)
        self.levels = levels

    def run(self, episodes: int, deterministic: bool, after_step: Callable[[], None] | None = None) -> Evaluation:
        check_evaluation(episodes, self.agent.config.seed)
        result = self.score(self.levels.unseen_for(episodes), deterministic, after_step)
        return replace(result, metrics={"worst_tenth": result.worst_tenth} | result.metrics)

    def check_starts(self, played: Sequence[str], problem: str) -> None:
        """Many envs read a level only at their reset, and a resume could not replace a bad one."""
        envs = self.agent.envs if self.borrows else self._own_envs()
        try:
            load_next, done = one_level_each(envs, self.levels, played), 0
            while done < len(played):
                done += load_next(done)
                envs.reset_in_place([0] * envs.num_envs)
        except BaseException as error:
            self.close()
            if not isinstance(error, CorralError):
                raise
            raise InputError(f"{problem} {str(error).splitlines()[0]}") from None

    def score(self, played: Sequence[str], deterministic: bool, after_step: Callable[[], None] | None) -> Evaluation:
        """One episode on each level."""
        with self.agent.lending_envs() if self.borrows else nullcontext(self._own_envs()) as envs:
            prepare = one_level_each(envs, self.levels, played)
            return self._play_on(envs, len(played), deterministic, after_step, prepare)
