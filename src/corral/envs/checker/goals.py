"""Compares a goal env's `compute_reward` with the rewards of its steps, as hindsight does."""

import numpy as np

from corral.core.errors import CorralError
from corral.core.spaces import Array
from corral.envs.checker.findings import CheckFinding
from corral.envs.checker.subject import Subject
from corral.envs.checker.trials import bounded_steps
from corral.envs.engine.infos import row_of
from corral.envs.engine.wrapper_chains import owner_of
from corral.envs.goal_rewards import GoalRewards, GoalStep, goal_names

_STEPS = 2_000


def try_goal_rewards(subject: Subject, seconds: float) -> None:
    names = [leaf.name for leaf in subject.layout.leaves]
    compute_reward = getattr(owner_of(subject.env, "compute_reward"), "compute_reward", None)
    if not (goals := goal_names(names)) or not callable(compute_reward):
        return
    rewards = GoalRewards(compute_reward)

    def goals_of(observations: list[Array], row: int) -> list[Array]:
        return [observations[names.index(name)][row if subject.batched else ...] for name in goals]

    def disagreement(step: GoalStep) -> str | None:
        subject.call = "compute_reward()"
        try:
            return rewards.disagreement(step)
        except CorralError as error:
            return f"compute_reward raised {error.__cause__!r}."

    subject.reset(seed=0)
    for _ in bounded_steps(_STEPS, seconds):
        before, resetting = subject.observations, subject.resetting
        step = subject.advance()
        hides_last = (step.terminated | step.truncated) & (subject.rule in (None, "same_step"))
        for row in np.flatnonzero(~(resetting | hides_last)).tolist():
            info = row_of(step.info, row, subject.count) if subject.batched else step.info
            outcome = info, float(step.rewards[row]), bool(step.terminated[row])
            real = GoalStep._make([*goals_of(before, row), *goals_of(step.observations, row), *outcome])
            if problem := disagreement(real):
                subject.note(CheckFinding("compute-reward", problem))
                return
            if "compute-reward" not in subject.findings and disagreement(real._replace(info={})):
                cure = "For hindsight, set copy_info_dict=true."
                subject.note(CheckFinding("compute-reward", "compute_reward needs the step's info.", False, cure))
