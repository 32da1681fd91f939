"""Tells an env whose episodes may never end from one whose episodes are only long."""

from contextlib import suppress
from numbers import Real

from corral.core.errors import CorralError
from corral.envs.engine.envs import Envs
from corral.runs.evaluation import MAX_EPISODE_STEPS

_LIMITED_SOURCES = ("corral/", "envpool:", "ALE/", "dm_control")
_LIMIT_ATTRIBUTES = ("max_episode_steps", "_max_episode_steps", "max_steps", "horizon")  # the second is TimeLimit's
_SHORTEST_CAP, _LONGEST_TRIAL = 40, 10_000


def declares_an_end(envs: Envs) -> bool:
    """Whether anything says, before an episode has ended, that one will. A limit such as 10**9 means none."""
    if envs.name.startswith(_LIMITED_SOURCES) or envs.engine.description.whole_games:
        return True
    return declared_limit(envs) is not None


def declared_limit(envs: Envs) -> float | None:
    """The most steps in an episode, if the env or a wrapper says."""
    for name in ("spec", *_LIMIT_ATTRIBUTES):
        with suppress(AttributeError, CorralError):
            value = envs.get_attr(name)[0]
            limit = value.max_episode_steps if name == "spec" else value
            if isinstance(limit, Real) and 0 < float(limit) <= MAX_EPISODE_STEPS:
                return float(limit)
    return None


def trial_length(interval: int) -> int:
    """How long one env is played, once, to see whether it ends. `interval` is the steps between evaluations."""
    return min(interval // 2, _LONGEST_TRIAL)


def affordable_cap(interval: int, episodes: int) -> int:
    """The episode length at which an evaluation takes a fifth of the `interval` steps between two of them."""
    return max(interval // (5 * episodes), _SHORTEST_CAP)
