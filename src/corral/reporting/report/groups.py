"""Which runs are seeds of one experiment, and names that say how experiments differ."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.algorithms.registry import AUTO
from corral.core.text import printable
from corral.envs.fingerprint import ANONYMOUS
from corral.reporting.report.reading import Run, read_runs
from corral.runs.storage.seed_group import is_group

OF_THE_TASK = ("env", "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "total_steps", "total_time")
_SAME_TIME = 0.1  # a resumed run's time budget is only about what was asked for
_MOST_IN_A_NAME, _LONGEST_VALUE = 3, 40
Trait = tuple[str, str]  # a kind, and a name within it
_KINDS = ("task", "argument", "source", "setting", "version")  # in the order in which they name a group


def traits_of(run: Run) -> dict[Trait, Any]:
    """All that must agree between seeds. What a run chose by itself may follow a timing, and so is left out."""
    settings, provenance = dict(run.settings), run.provenance
    if provenance and provenance.is_auto:
        settings = {name: settings[name] for name in settings if name in (*provenance.given, *OF_THE_TASK)}
        settings["algo"] = AUTO
    if provenance and "overlap" not in provenance.given:
        settings.pop("overlap", None)
    arguments = settings.pop("env_kwargs") if isinstance(settings.get("env_kwargs"), dict) else {}
    traits = {("task" if name in ("env", "algo") else "setting", name): value for name, value in settings.items()}
    traits |= {("argument", str(name)): value for name, value in arguments.items()}
    if provenance:
        traits |= {("source", name): digest for name, digest in provenance.source.items()}
        traits |= {("version", name): version for name, version in provenance.versions.items()}
    return traits


def _agree(trait: Trait, one: Any, other: Any) -> bool:
    if trait == ("setting", "total_time") and isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=_SAME_TIME)
    return bool(one == other)


def _differing(all_traits: Sequence[dict[Trait, Any]]) -> list[Trait]:
    first, *others = all_traits
    every = dict.fromkeys(trait for traits in all_traits for trait in traits)
    return [trait for trait in every if not all(_agree(trait, first.get(trait), one.get(trait)) for one in others)]


@dataclass
class Group:
    """Runs that differ only by their seeds."""

    runs: list[Run]
    label: str = ""

    @property
    def traits(self) -> dict[Trait, Any]:
        return traits_of(self.runs[0])

    @property
    def settings(self) -> dict[str, Any]:
        """Those that its runs share."""
        first = self.runs[0].settings
        shared = {
            name: first[name] for name in first if all(run.settings.get(name) == first[name] for run in self.runs)
        }
        return shared | ({"algo": AUTO} if "algo" in first.keys() - shared.keys() else {})

    @property
    def folder_name(self) -> str:
        names, parent = [run.name for run in self.runs], self.runs[0].folder.path.parent
        return os.path.commonpath(names) or (
            parent.name if is_group(parent) else f"{names[0]} and {len(names) - 1} more"
        )


def grouped(runs: Iterable[Run]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        traits = traits_of(run)
        if group := next((one for one in groups if run.settings and not _differing([one.traits, traits])), None):
            group.runs.append(run)
        else:
            groups.append(Group([run]))
    return groups


def read_groups(paths: Iterable[str | Path]) -> list[Group]:
    """Each path is a run folder, or a folder that holds some."""
    runs = {run.folder.path: run for found in read_runs(paths) for run in found}
    return named(grouped(runs.values()))


def named(groups: list[Group]) -> list[Group]:
    """Give each its label."""
    for group, label in zip(groups, labels_for(groups, [group.traits for group in groups]), strict=True):
        group.label = label
    return groups


def labels_for(groups: Sequence[Group], all_traits: Sequence[dict[Trait, Any]]) -> list[str]:
    """As `wear=0.02`, from those traits. The folder's name stands in where they do not tell the groups apart."""
    provenances = [group.runs[0].provenance for group in groups]
    differing = sorted(_differing(all_traits), key=lambda trait: _KINDS.index(trait[0]))
    if all(provenances):  # a default that differs only follows from something that the user chose
        given = {*OF_THE_TASK, *(name for one in provenances if one for name in one.given)}
        differing = [trait for trait in differing if trait[0] != "setting" or trait[1] in given] or differing
    # Another env has other files and packages, and that says nothing more.
    differing = [
        one for one in differing if one[0] not in ("source", "version") or all(one in own for own in all_traits)
    ]
    parts = [[_part(trait, traits) for trait in differing] for traits in all_traits]

    def count(columns: list[int]) -> int:
        return len({tuple(own[column] for column in columns) for own in parts})

    shown: list[int] = []
    for column in range(len(differing)):
        if len(differing) <= _MOST_IN_A_NAME or count([*shown, column]) > count(shown):
            shown.append(column)
    more = ["..."] if len(shown) < len(differing) else []
    labels = [" ".join([*(own[column] for column in shown), *more]) for own in parts]
    return [
        printable(label if label and labels.count(label) == 1 else f"{group.folder_name} {label}".strip())
        for group, label in zip(groups, labels, strict=True)
    ]


def short_env_name(env: Any) -> Any:
    """Without the folders of `file.py:Name`."""
    return Path(env).name if isinstance(env, str) and ".py:" in env else env


def _part(trait: Trait, traits: dict[Trait, Any]) -> str:
    (kind, name), value = trait, traits.get(trait, "default")
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str, skipkeys=True)
    if name == "env":
        text = short_env_name(text)
    if kind == "source":
        name, text = name.replace(ANONYMOUS, ""), re.sub(r"(?<![.\w])([0-9a-f]{6})[0-9a-f]{6}\b", r"\1", text)
    return f"{name}={text if len(text) <= _LONGEST_VALUE else f'{text[: _LONGEST_VALUE - 3]}...'}"
