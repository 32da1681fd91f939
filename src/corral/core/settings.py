"""The base of every group of settings: typed, frozen, and with errors that a person can act on."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from corral.core.errors import InputError, suggestion


def _read_count(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"([\d_.]+(?:e\+?\d{1,2})?)\s*([km]?)", value.strip().lower())
    if isinstance(value, bool | np.bool_):
        raise ValueError("should be a number")
    return round(float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2]], 3) if match else value


def _read_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text, units = value.lower().replace(" ", ""), {"d": 86_400, "h": 3600, "m": 60, "min": 60, "s": 1}
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(r"(\d+(\.\d+)?(min|[dhms]))+", text):
        raise ValueError("should be a time such as 90s, 20m, 2h or 1h30m")
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(min|[dhms])", text))


Count = Annotated[int, BeforeValidator(_read_count)]
Seconds = Annotated[float, BeforeValidator(_read_duration)]


def parse_seconds(value: Any, name: str) -> float:
    """A positive time, from seconds or from text. `name` is the flag or the argument, for the error."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 < (seconds := float(_read_duration(value))) < math.inf:
            return seconds
    raise InputError(f"{name} takes a time such as 90s, 20m, 2h or 1h30m, not {value!r:.80}.")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and annotation is not Any):
            value = value.tolist()
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("should be a number")
        if get_origin(annotation) is Literal:
            if value is None and "none" in get_args(annotation):
                return "none"
            return value.strip().lower() if isinstance(value, str) else value
        return _read_count(value) if annotation in (int, int | None) else value

    @classmethod
    def values_in(cls, settings: "Settings") -> dict[str, Any]:
        """This group's part of a larger one."""
        return {name: getattr(settings, name) for name in cls.model_fields}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, and report the first fault in one line."""
        for name in values:
            if name not in cls.model_fields:
                raise InputError(f"Unknown setting {name!r}.{suggestion(str(name), cls.model_fields)}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if not fault["loc"]:
                raise InputError(reason) from None
            name = str(fault["loc"][0])
            if name not in values:
                raise InputError(f"The setting {name!r} is missing.") from None
            raise InputError(f"Setting {name}={values[name]!r:.200}: {reason.rstrip('.')}.") from None
