"""Evaluation on given levels. In an evolving run, a plain evaluation is one on the unseen levels."""

import itertools
from collections.abc import Callable, Sequence

from corral.core.errors import CorralError, InputError
from corral.curricula.space import load_levels, takes_separate_levels
from corral.envs.engine.envs import Envs
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation, check_evaluation
from corral.training.evaluator import Evaluator


class LevelEvaluator(Evaluator):
    def __init__(self, agent: Agent, unseen: list[str], reload_round: Callable[[], None]) -> None:
        """`reload_round` gives borrowed training envs their own levels again."""
        super().__init__(agent)
        self.unseen, self.reload_round = unseen, reload_round
        self._width = 0

    def run(self, episodes: int, deterministic: bool, after_step: Callable[[], None] | None = None) -> Evaluation:
        check_evaluation(episodes, self.agent.config.seed)
        return self.score(list(itertools.islice(itertools.cycle(self.unseen), episodes)), deterministic, after_step)

    def close(self) -> None:
        super().close()
        self._width = 0  # the next envs may be fewer

    def check_starts(self) -> None:
        """Many envs read a level only at their reset, and a resume could not replace a bad one."""
        if self.borrows:
            return
        envs = self._own_envs()
        try:
            width = self._width_of(envs)
            for first in range(0, len(self.unseen), width):
                load_levels(envs, self.unseen[first : first + width])
                envs.reset_in_place([0] * envs.num_envs)
        except BaseException as error:
            self.close()
            if not isinstance(error, CorralError):
                raise
            cause = str(error).splitlines()[0]
            raise InputError(f"An unseen level does not start. Is there one on each line? {cause}") from None

    def score(self, levels: Sequence[str], deterministic: bool, after_step: Callable[[], None] | None) -> Evaluation:
        """One episode on each level."""
        if not self.borrows:
            return self._play(self._own_envs(), levels, deterministic, after_step)
        with self.agent.lending_envs() as envs:
            try:
                return self._play(envs, levels, deterministic, after_step)
            finally:
                self.reload_round()

    def _width_of(self, envs: Envs) -> int:
        """How many levels they can play at once."""
        self._width = self._width or (envs.num_envs if takes_separate_levels(envs, self.unseen[0]) else 1)
        return self._width

    def _play(
        self, envs: Envs, levels: Sequence[str], deterministic: bool, after_step: Callable[[], None] | None
    ) -> Evaluation:
        width = self._width_of(envs)

        def load_next(done: int) -> int:
            chosen = levels[done : done + width]
            # Spare envs share the last level, so that env i plays level i.
            last = len(chosen) - 1
            load_levels(envs, chosen, [*(range(env, env + 1) for env in range(last)), range(last, envs.num_envs)])
            return len(chosen)

        return self._play_on(envs, len(levels), deterministic, after_step, prepare=load_next)
