"""Which stored values are safe to pass on from someone else's run.

Numbers, booleans and null are. Text is only where this module knows it as one of an argument's fixed choices, because
even a bare word may name a file, a host or a program on the PATH.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium

from corral.core.credentials import is_marker
from corral.runs.storage.stored_config import is_saved, with_tuples

_ID = re.compile(r"(envpool:)?([\w-]+/)?[\w.-]+(?<!\.py)|dm_control:\w+[-/]\w+(-v0)?")
_IMPORTING_IDS = ("GymV21Environment", "GymV26Environment")  # Shimmy's, which import what env_kwargs names

_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
_TILE_LEVEL = r"flat|random|\d+|version|data|width|height|start|food"
# For each family of envs, the text that each argument may hold, also as the key of a mapping. `*` is any argument.
_CHOICES = {
    "corral.sims.racer.": {
        "direction": r"a?cw|ccw|((anti|counter)[-_ ]?)?clockwise",
        "obs": r"full|lidar",
        "map": r"(?!)",
        "centerline": r"(?!)",
        "*": _NUMBER,
    },
    "corral.sims.tiles.": {"obs": r"pixels|rays", "level": _TILE_LEVEL, "*": _NUMBER},
    "gymnasium.envs.toy_text.": {"map_name": r"4x4|8x8", "desc": r"[SFHG]+"},
    "gymnasium.envs.mujoco.": {"default_camera_config": r"trackbodyid|distance|lookat|elevation|azimuth|type"},
    "envpool:": {"reward_type": r"sparse|dense"},
}
_OF_EVERY_ENV = {"render_mode": r"rgb_array|rgb_array_list|depth_array|ansi|human"}


def is_plain_id(env: Any) -> bool:
    """Whether this names an env that is installed and registered, and so imports nothing of the name's choosing."""
    return isinstance(env, str) and _ID.fullmatch(env) is not None and not env.startswith(_IMPORTING_IDS)


def texts_in(value: Any) -> Iterator[str]:
    """Every piece of text at any depth, keys included, less the markers of values that were not saved."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(key, bool | int | float | None):
                yield str(key)
            yield from texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif not isinstance(value, bool | int | float | None) and value != "" and is_saved(value) and not is_marker(value):
        yield str(value)


def unknown_arguments(arguments: Any, env: Any = None) -> list[str]:
    """The keyword arguments that hold text other than a known choice of `env`, each as `name=text`."""
    if not isinstance(arguments, Mapping):
        return list(texts_in(arguments))
    choices, found = _OF_EVERY_ENV | _choices_of(env), []
    for name, value in arguments.items():
        pattern = choices.get(name, choices.get("*", r"(?!)"))
        texts = (text for text in texts_in(with_tuples(value)) if not re.fullmatch(pattern, text, re.IGNORECASE))
        if (text := next(texts, None)) is not None:
            found.append(f"{name}={text}")
        elif not str(name).isidentifier():
            found.append(str(name))
    return found


def unknown_in_levels(levels: Iterable[Any], env: Any) -> list[str]:
    """As `unknown_arguments`, for the first such level. Our own simulators read any mapping as data."""
    is_ours = _family(env).startswith("corral.sims.")
    others = (level for level in levels if not (is_ours and isinstance(level, Mapping)) and any(texts_in(level)))
    return next(filter(None, (unknown_arguments({"level": level}, env) for level in others)), [])


def _choices_of(env: Any) -> dict[str, str]:
    family = _family(env)
    return next((choices for prefix, choices in _CHOICES.items() if family.startswith(prefix)), {})


def _family(env: Any) -> str:
    """The entry point of a registered id, which tells whose code takes the arguments."""
    if not is_plain_id(env):
        return ""
    if env.startswith("envpool:"):
        return str(env)
    specs = [spec for key, spec in gymnasium.registry.items() if env in (key, key.rpartition("-v")[0])]
    return str(max(specs, key=lambda spec: spec.version or 0).entry_point) if specs else ""
