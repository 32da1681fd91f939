"""Settings that change over a run."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, BeforeValidator

from corral.core.errors import InputError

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
    position = min(max(progress, 0.0), 1.0) * (len(schedule) - 1)
    before = min(int(position), len(schedule) - 2)
    return float((before + 1 - position) * schedule[before] + (position - before) * schedule[before + 1])


class ScheduledValues:
    """Each setting that is a number or a schedule, as a tensor, which kernels and CUDA graphs read in each step."""

    def __init__(self, settings: BaseModel, device: torch.device) -> None:
        self.schedules = {
            name: value
            for name, value in settings
            if isinstance(value, float) or (isinstance(value, list) and len(value) > 1 and isinstance(value[0], float))
        }
        self.places = {name: place for place, name in enumerate(self.schedules)}
        self.host = np.array([value_at(schedule, 0) for schedule in self.schedules.values()], np.float32)
        self.values = torch.from_numpy(self.host).to(device)
        self.moving = [(self.places[name], value) for name, value in self.schedules.items() if isinstance(value, list)]

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.places:
            raise InputError(f"scheduled takes the name of a setting that is a float or a schedule, not {name!r}.")
        return self.values[self.places[name]]

    def move_to(self, progress: float) -> None:
        for place, schedule in self.moving:
            self.host[place] = value_at(schedule, progress)
        if self.moving and not self.values.is_cpu:
            self.values.copy_(torch.from_numpy(self.host))
