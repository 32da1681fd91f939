"""The rules that several algorithms' proposals share. `benchmarks/ablations.jsonl` has the runs behind them."""

import math

from corral.algorithms.proposals import Choice, Remedy, Survey

_FEW_MOTORS = 2
_USUAL_HORIZON = 100  # where the length of episodes is unknown
_STEPS_TO_LEARN_A_HORIZON = 300  # env steps for each step of the horizon


def flat_grids(survey: Survey) -> list[Choice]:
    if not survey.has_images or survey.sees_pictures:
        return []
    return [Choice("on a small grid, an MLP learns more in a second than a CNN does", image_layout="flat")]


def has_few_motors(survey: Survey) -> bool:
    """Such a body needs long pushes, which white noise never tries and a short horizon never credits."""
    return 0 < survey.continuous_actions <= _FEW_MOTORS


def discount(survey: Survey, steps: float, share: float, longest: int = 200) -> Choice:
    """The discount whose horizon, 1 / (1 - gamma), is a share of an episode, and at least 10 steps.

    Args:
        survey: The task.
        steps: The env steps that the budget allows. A few cannot teach a long horizon.
        share: Of the longest episode.
        longest: The limit of the horizon, except for a body with few motors that cannot fail and whose reward
            varies. There a quick gain easily hides a later cost.
    """
    lasts = has_few_motors(survey) and not survey.terminates and survey.reward_rate > 0.5
    share = 1 if lasts else share
    if survey.time_limit < math.inf:
        horizon = share * survey.time_limit
    else:  # an untrained policy's early ends hide the length, and without any the survey gives only a lower bound
        horizon = max(0 if survey.terminates else share * survey.episode_length, _USUAL_HORIZON)
    if lasts:
        horizon = min(horizon, 1000, 10 * steps / _STEPS_TO_LEARN_A_HORIZON)
    else:
        horizon = min(horizon, longest, steps / _STEPS_TO_LEARN_A_HORIZON)
    horizon = max(round(horizon), 10)
    return Choice(f"a horizon of {horizon:,} steps suits the episodes and the budget", gamma=round(1 - 1 / horizon, 4))


def longer_horizon(survey: Survey, **more: float) -> list[Remedy]:
    if (survey.episode_length if survey.time_limit == math.inf else survey.time_limit) <= 200:
        return []
    return [Remedy(Choice("a longer horizon, in case a quick gain costs more later", gamma=0.999, **more), 0.1, 0.25)]


def small_stack(survey: Survey) -> dict[str, int]:
    """A frame stack, if it is cheap. It shows a missing velocity or a short delay sooner than a memory learns to."""
    return {"frame_stack": 8 if survey.inputs <= 32 else 4} if survey.inputs <= 128 else {}


def frame_stack(survey: Survey) -> Remedy:
    """A learner that has never been paid lacks exploration, and not the past."""
    small = small_stack(survey)
    choice = Choice("past observations, in case one hides something", **small or {"frame_stack": 4})
    return Remedy(choice, 0.85 if small and survey.reward_rate else 0.3, 0.45 if small else 0.0)
