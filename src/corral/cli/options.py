"""Options that several commands share, and how their text is read."""

import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.core.credentials import hidden, is_credential
from corral.core.errors import InputError, suggestion
from corral.core.yaml_files import parse_yaml

ENV_FORMS = "A Gymnasium id, package.module:factory, file.py:Factory, envpool:Id, rpc://host:port or exec:path."
EnvArgument = Annotated[str, typer.Argument(metavar="ENV", help=ENV_FORMS)]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder or a policy file.")]
EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the env's constructor."),
]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as n_envs=32.")]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Env steps, such as 500000, 1e6 or 2M.")]
TimeLimit = Annotated[
    str | None, typer.Option(metavar="TIME", help="Train for this long, such as 20m or 2h. With --steps, at most.")
]
Algo = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="An algorithm's name, auto, or yours as file.py:Class."),
]
OwnAlgo = Annotated[
    str | None,
    typer.Option(metavar="FILE:CLASS", help="The run's own algorithm, if its code is not where the run records it."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Fixes the whole run. 0 by default.")]
Out = Annotated[Path | None, typer.Option(metavar="FOLDER", help="The run folder. By default a new one under runs/.")]
OtherEnv = Annotated[str | None, typer.Option(metavar="ENV", help="Another env than the one that the policy records.")]
Against = Annotated[
    str | None, typer.Option(metavar="RUN", help="With opposed agents, who plays the other side: a run, or random.")
]
Stochastic = Annotated[
    bool | None,
    typer.Option(
        "--stochastic/--deterministic",
        help="Sample actions, or take the most likely. By default as the run's own evaluations did.",
        show_default=False,
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Use the code, files and addresses that someone else's run names.")
]


def check_names(names: Iterable[str], known: Collection[str], command: str, kind: str = "setting") -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" It has {', '.join(known)}."
            raise InputError(f"corral {command} has no {kind} {name!r}.{hint}")


def is_deterministic(run: str, stochastic: bool | None) -> bool:
    """Without a flag a run acts as in its own evaluations, since a greedy policy gets stuck in some envs."""
    from corral.runs.storage.folder import RunFolder
    from corral.runs.storage.loading import run_at

    if stochastic is not None:
        return not stochastic
    path = Path(run).expanduser()
    try:
        return (
            RunFolder(path.parent if path.is_file() else run_at(path)).read_config().get("eval_deterministic")
            is not False
        )
    except InputError:  # a policy file outside its run, or a folder that has lost its settings
        return True


def load_opponent(against: str | None, trust: bool) -> Any:
    from corral.runs.controllers import RANDOM
    from corral.runs.storage.loading import load

    return against if against is None or against == RANDOM else load(against, trust)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """So that a talkative simulator does not spoil JSON. Workers and native code write to the descriptor."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def is_search(path: str) -> bool:
    return Path(path, "search.yaml").expanduser().is_file()


def unless_taken(default: Path) -> Path:
    if default.exists():
        raise InputError(f"{default} exists. To replace it, name it with --out.")
    return default


def parse_pairs(pairs: list[str] | None, flag: str) -> dict[str, Any]:
    """KEY=VALUE pairs. Values are YAML, so 3e-4, true and [64, 64] have their types; the rest is text."""
    values: dict[str, Any] = {}
    for pair in pairs or []:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            name, *rest = re.split(r"[:\s]+", pair, maxsplit=1)
            shown = f"{name} ***" if rest and is_credential(name, rest[0]) else pair
            raise InputError(f"{flag} takes KEY=VALUE, not {shown!r}.")
        values[key.strip()] = _parse_value(text.strip(), f"{flag} {key}")
    hidden(values)  # from here on, no message shows a credential among them
    return values


def _parse_value(text: str, origin: str) -> Any:
    if text == "None":
        return None
    if re.fullmatch(r"""[\[{"'].*|[-+.]?\d[\d._eE+-]*|null|[Tt]rue|[Ff]alse""", text, re.DOTALL):
        return parse_yaml(text, origin)
    return text


def parse_count(text: str, flag: str) -> int:
    """A positive whole number, written as 50000, 50_000, 50,000, 5e4, 50k or 2M."""
    digits = re.sub(r",(?=\d{3}(\D|$))", "", text.strip().lower())
    scale = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}.get(digits[-1:], 1)
    try:
        count = float(digits if scale == 1 else digits[:-1]) * scale
    except ValueError:
        count = math.nan
    if not 1 <= count < 1e15 or abs(count - round(count)) > 1e-3:
        raise InputError(f"{flag} takes a positive count such as 50000, 1e6 or 2M, not {text!r}.")
    return round(count)
