"""The keyword arguments of a built-in simulator."""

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
