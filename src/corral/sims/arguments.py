"""Checks of what the built-in simulators are given."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

from corral.core.errors import InputError, suggestion


def as_settings(given: Mapping[str, Any], known: Collection[str], others: list[str], subject: str) -> dict[str, Any]:
    """Values for the `known` settings, with Gymnasium's name for the time limit as ours. `others` serve as hints."""
    values = dict(given)
    limit = values.pop("max_episode_steps", None)
    if limit is not None and values.setdefault("max_steps", limit) != limit:
        raise InputError("max_steps and max_episode_steps are one setting; give only one of them.")
    for name in sorted(values.keys() - set(known)):
        raise InputError(f"{subject} has no setting {name!r}.{suggestion(name, [*known, *others])}")
    return values


def whole(value: Any, name: str, least: int, most: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    limits = f", {least} or more" if most is None else f" from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number{limits}, not {value!r:.60}.")


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole(seed, "A seed", 0)


def checked_render_mode(mode: str | None) -> str | None:
    if mode not in (None, "rgb_array"):
        raise InputError(f"render_mode is 'rgb_array' or None, not {mode!r}.{suggestion(str(mode), ['rgb_array'])}")
    return mode
