"""Finds the entry and the algorithm in an RL Zoo file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.core.errors import InputError, suggestion
from corral.core.notices import notice
from corral.envs.adapters.atari import is_atari
from corral.integrations.zoo.defaults import KEYS
from corral.integrations.zoo.entry import ZooEntry
from corral.integrations.zoo.saved_run import read_zoo_run
from corral.runs.config_keys import tidy_name, with_tidy_names

_OTHER_ALGORITHMS = ("ars", "crossq", "her", "qrdqn", "trpo")
_COMMON_ALGORITHMS = ("ppo", "a2c", "dqn", "sac")  # another is guessed only from a key that these lack
_ZOO_ONLY_KEYS = {"policy", "n_timesteps", "policy_kwargs", "env_wrapper"}
_ENTRY_KEYS = {"normalize", "env_kwargs"}.union(_ZOO_ONLY_KEYS, *KEYS.values())


def is_entry(data: Any) -> bool:
    return isinstance(data, dict) and any(tidy_name(key) in _ZOO_ONLY_KEYS for key in data)


def zoo_settings(
    entries: Mapping[Any, Any], path: Path, env: str | None, algo: str | None, env_kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Corral's settings for the entry that the zoo would use for `env`.

    Args:
        entries: The file's content, with an entry for each env id.
        path: The file. Its name may give the algorithm, and the zoo's `args.yml` may lie beside it.
        env: The env from the command line. Without one, the file must name exactly one.
        algo: The algorithm from the command line. Without one, it follows from the file's name or the entry's keys.
        env_kwargs: The env's arguments from the command line.
    """
    names = {str(name).lower(): str(name) for name in entries}
    if len(names) < len(entries):
        raise InputError(f"{path} has two entries whose names differ only in letter case.")
    for key, value in entries.items():
        if tidy_name(key) in _ENTRY_KEYS and value is not None:
            raise InputError(f"{path}: {key} stands outside every entry. Indent it under the one that it belongs to.")
    run = read_zoo_run(path, [*KEYS, *_OTHER_ALGORITHMS, "ppo_lstm"])
    if env is None and list(names) == ["default"]:
        env = run.env
    if env is None:
        envs = [name for key, name in names.items() if key not in ("default", "atari")]
        if len(envs) != 1:
            raise InputError(f"{path} is an RL Zoo file. Name the env: corral train ENV --config {path}")
        env = envs[0]
    name = _entry_name(names, env, path)
    origin, entry = f"{path}, entry {name}", entries.get(name)
    if not isinstance(entry, dict):
        raise InputError(f"{origin} should hold settings, one `name: value` on each indented line.")
    entry = with_tidy_names(entry, origin)
    if run.env == env.rpartition(":")[2]:
        run.apply_flags(entry, env_kwargs, path)
    words = re.split(r"[^a-z0-9]+", (run.algo or path.stem).lower())
    algo = _choose_algorithm(algo, words, entry, path)
    settings = ZooEntry(entry, origin, env, algo).translate(env_kwargs)
    if path.stem.lower() == "ppo_lstm" and settings["memory"] == "none":
        raise InputError(f"{origin}: policy: recurrent PPO needs an LSTM policy, such as MlpLstmPolicy.")
    return settings


def _entry_name(names: Mapping[str, str], env: str, path: Path) -> str:
    identifier = env.rpartition(":")[2]
    candidates = [env.lower(), identifier.lower()]
    if is_atari(env):
        candidates.append("atari")
    for key in candidates:
        if key in names:
            return names[key]
    missing, hint = f"{path} has no entry for {identifier}", suggestion(identifier, names.values())
    if "default" not in names:
        raise InputError(f"{missing}, and no default.{hint}")
    if len(names) > 1:
        notice(f"{missing}, so its default entry is used.{hint}")
    return names["default"]


def _choose_algorithm(asked: str | None, words: list[str], entry: Mapping[str, Any], path: Path) -> str:
    named = [name for name in (*KEYS, *_OTHER_ALGORITHMS) if name in words]
    if asked is not None:
        asked = str(asked).strip().lower()
        if asked not in KEYS:
            raise InputError(
                f"With a zoo file, --algo takes {', '.join(KEYS)}, not {asked!r}. An entry's policy sets its memory."
            )
        if named and asked not in named:
            notice(f"{path.name} is for {named[0]}, and is read as {asked}, with {asked}'s defaults.")
        return asked
    if named and named[0] in _OTHER_ALGORITHMS:
        raise InputError(f"{path} is for {named[0]}, and Corral reads zoo files for {', '.join(KEYS)}.")
    readable = [name for name in named if name in KEYS]  # a name such as tqc_her.yml also has other words
    if len(readable) == 1:
        return readable[0]
    scores = {algo: len(entry.keys() & keys) for algo, keys in KEYS.items()}
    likeliest, *others = (algo for algo, score in scores.items() if score == max(scores.values()))
    if others and (likeliest not in _COMMON_ALGORITHMS or others[0] in _COMMON_ALGORITHMS):
        notice(f"Nothing in {path.name} names the algorithm, so it is read as {likeliest}. Otherwise pass --algo.")
    return likeliest
