"""Settings that change over a run."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

_SAMPLES = 101


def read_schedule(value: Any) -> float | list[float]:
    try:
        if callable(value):  # as in SB3, a function of the fraction that remains; kept as data
            value = [value(float(remaining)) for remaining in np.linspace(1, 0, _SAMPLES)]
        elif isinstance(value, str) and value.lower().startswith("lin_"):
            value = [value[4:], 0]
        points = [float(point) for point in (value if isinstance(value, list | tuple) else [value])]
    except (TypeError, ValueError, OverflowError):
        points = []
    if isinstance(value, bool) or not points or not all(map(math.isfinite, points)):
        raise ValueError("should be a number, lin_X for a fall from X to 0, or a list of values to pass through")
    if min(points) < 0:
        raise ValueError("should not be negative")
    return points if len(points) > 1 else points[0]


Schedule = Annotated[float | list[float], BeforeValidator(read_schedule)]


def value_at(schedule: float | list[float], progress: float) -> float:
    """A list's values lie evenly from progress 0 to 1, with straight lines between; the last one stays."""
    if not isinstance(schedule, list):
        return schedule
    return float(np.interp(progress, np.linspace(0, 1, len(schedule)), schedule))
