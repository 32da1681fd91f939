"""The keys of a config file: spelled loosely, and each either used or refused by name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from corral.core.errors import InputError, suggestion
from corral.runs.python_literals import parse_expression


def tidy_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def with_tidy_names(data: Mapping[Any, Any], origin: object) -> dict[str, Any]:
    """`Learning-Rate` and `LEARNING_RATE` are `learning_rate`."""
    tidied: dict[str, Any] = {}
    for name, value in data.items():
        if tidy_name(name) in tidied:
            raise InputError(f"{origin} gives {tidy_name(name)} twice.")
        tidied[tidy_name(name)] = value
    return tidied


class Keys:
    """A mapping whose keys are removed as they are read, so that `finish` can refuse any that were not."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.left, self.origin, self.asked = dict(values), origin, list[str]()

    def refuse(self, key: str, reason: object) -> NoReturn:
        message = f"{self.origin}: {key}: {reason}"
        raise InputError(message if message.endswith((".", "?")) else f"{message}.") from None

    def take(self, key: str, default: Any = None) -> Any:
        self.asked.append(key)
        return self.left.pop(key, default)

    def flag(self, key: str, default: bool) -> bool:
        value = self.take(key, default)
        if str(value).lower() not in ("true", "false"):
            self.refuse(key, f"should be true or false, not {value!r:.80}")
        return str(value).lower() == "true"

    def name(self, key: str, default: str, choices: Iterable[str]) -> str:
        """One of `choices`, with or without the module before it."""
        value = self.take(key, default)
        module, _, name = str(value).rpartition(".")
        known = {"", "nn", "th", "torch", "optim", "stable_baselines3", "sb3_contrib"}
        found = {choice.lower(): choice for choice in choices}.get(name.strip().lower())
        if found is None or module.partition(".")[0] not in known:
            self.refuse(key, f"Corral has {', '.join(choices)}, and not {value!s:.80}")
        return found

    def fixed(self, key: str, value: Any) -> None:
        """Accept the key only with this value."""
        given = self.take(key, value)
        if (list(given) if isinstance(given, tuple) else given) != value:
            self.refuse(key, f"Corral has only {key}={value}")

    def nested(self, key: str, value: Any) -> "Keys":
        """A mapping, or a Python expression of one."""
        try:
            value = parse_expression(value) if isinstance(value, str) else value
        except InputError as error:
            self.refuse(key, error)
        if not isinstance(value, dict | None):
            self.refuse(key, f"should be a mapping or dict(...), not {value!r:.80}")
        return Keys(with_tidy_names(value or {}, f"{self.origin}: {key}"), f"{self.origin}: {key}")

    def finish(self) -> None:
        for key in self.left:
            self.refuse(key, f"Corral has nothing like it here.{suggestion(key, self.asked)}")
