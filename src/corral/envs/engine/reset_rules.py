"""Reads the reset rule that a batched env declares, and what follows from it."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from corral.core.errors import InputError
from corral.envs.engine.sources import Source
from corral.envs.engine.wrapper_chains import wrapper_chain

_RULES = {"samestep": "same_step", "nextstep": "next_step", "disabled": "disabled"}


def reset_rule(mode: Any, setting: str) -> str:
    """`same_step`, `next_step` or `disabled`, from any spelling or an `AutoresetMode`."""
    word = str(getattr(mode, "value", mode)).lower().replace("_", "").replace("-", "")
    if word not in _RULES:
        raise InputError(f"{setting} must be 'same_step', 'next_step' or 'disabled', not {mode!r}.")
    return _RULES[word]


def declared_rule(env: Any) -> str | None:
    # Metadata is often a class's dict that another env has written to, so an attribute counts for more.
    mode = getattr(wrapper_chain(env)[-1], "autoreset_mode", None)
    metadata = getattr(env, "metadata", {})
    if mode is None and metadata is not VectorEnv.metadata:
        mode = metadata.get("autoreset_mode")
    return None if mode is None else reset_rule(mode, "The env's autoreset_mode")


def has_masked_reset(env: Any, rule: str) -> bool:
    """Many batched envs ignore `reset_mask` and reset every row, so it is used only where it is known."""
    known = isinstance(env, SyncVectorEnv | AsyncVectorEnv) or hasattr(wrapper_chain(env)[-1], "step_into")
    return rule == "disabled" or bool(getattr(env, "metadata", {}).get("masked_reset", known))


def can_hold(env: Any, source: Source) -> bool:
    rule = source.autoreset or declared_rule(env) or "same_step"
    return rule == "next_step" or has_masked_reset(env, rule)


def has_filler_steps(env: Any, source: Source) -> bool | None:
    """Whether a step after each episode is no transition. None where the env declares no rule."""
    rule = source.autoreset or declared_rule(env)
    return None if rule is None else rule == "next_step" and not has_masked_reset(env, rule)


def plan_lines(env: Any, source: Source) -> list[str]:
    if (fillers := has_filler_steps(env, source)) is None:
        return ["no reset rule declared: same-step assumed, unless the steps after its episodes show another"]
    return ["next-step resets: the filler step after each episode is left out"] if fillers else []
