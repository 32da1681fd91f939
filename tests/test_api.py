"""What docs/api.md promises must hold in every later release.

fixtures/promises.txt has a line for each promise that was ever made, and none is ever changed or removed.
`python -m tests.test_api` adds the lines for what is new.
"""

import ast
import functools
import importlib
import inspect
import re
from typing import Literal, get_args, get_origin

import pytest
import typer

import corral
from corral import algorithms
from corral.algorithms.registry import ALGORITHMS
from corral.cli.app import build_app
from corral.curricula.settings import CurriculumSettings
from corral.envs.adapters.atari import AtariSettings
from corral.integrations.dm_env_rpc.client.options import RemoteOptions
from corral.runs.config import Config
from corral.sims.racer.env import RacerEnv, RacerVectorEnv
from corral.sims.racer.settings import RacerSettings
from corral.sims.racer.tracks import Track
from corral.sims.tiles import Level, Route
from corral.sims.tiles.env import TilesEnv, TilesVectorEnv
from corral.sims.tiles.settings import TilesSettings
from tests.conftest import REPOSITORY

PROMISES = REPOSITORY / "tests" / "fixtures" / "promises.txt"
PAGE = (REPOSITORY / "docs" / "api.md").read_text(encoding="utf-8")
LISTED = [entry for cell in re.findall(r"(?m)^\| (`.*?) \|", PAGE) for entry in re.findall(r"`(.*?)`", cell)]
NAMES = {entry.partition("(")[0] for entry in LISTED}
MODULES = "corral", "corral.algorithms", "corral.curricula", "corral.sims.racer.tracks", "corral.sims.tiles"
SETTINGS = {
    "training": Config,
    "curriculum": CurriculumSettings,
    "racer": RacerSettings,
    "tiles": TilesSettings,
    "atari": AtariSettings,
    "game": RemoteOptions,
}


def signature_of(function):
    """Without annotations and `self`."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"])


def as_it_is(entry, owners):
    """The page's entry as the code has it. Raises where the code has no such name."""
    name, is_call, _ = entry.partition("(")
    first, *path, last = name.split(".")
    owner = functools.reduce(getattr, path, owners[first])
    if not is_call and last in getattr(owner, "__annotations__", ()):  # a field of a class
        return name
    member = getattr(owner, last)
    return f"{name}{signature_of(member)}" if is_call else name


def python_names():
    with corral.Trainer("CartPole-v1", "dqn", buffer_size=100, device="cpu", verbose=False) as trainer:
        policy, algorithm = trainer.policy, trainer._agent.algorithm
        spec = algorithms.NetworkSpec(policy.preprocessor, policy.coding, policy.settings)
        owners = {"corral": corral, "trainer": trainer, "policy": trainer.policy, "envs": trainer.envs}
        owners |= {"racer": RacerEnv, "tiles": TilesEnv}
        owners |= {"algorithm": algorithm, "spec": spec, "network": policy.network}
        owners |= {"on_policy": algorithms.OnPolicy, "off_policy": algorithm, "ppo": algorithms.PPO}
        owners |= {"rollout_batch": algorithms.RolloutBatch, "replay_batch": algorithms.ReplayBatch}
        owners |= {"distribution": algorithms.Distribution}
        classes = (
            corral.Callback,
            corral.Episode,
            corral.Evaluation,
            corral.Experience,
            corral.Verdict,
            Level,
            Route,
            Track,
        )
        owners |= {kind.__name__.lower(): kind for kind in classes}
        return [as_it_is(entry, owners) for entry in LISTED]


def commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            if parameter.param_type_name == "option":
                yield from (f"command {name} {flag}" for flag in parameter.opts + parameter.secondary_opts)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def settings():
    yield from (f"setting training algo {name}" for name in ALGORITHMS)
    for group, model in SETTINGS.items():
        for name, field in model.model_fields.items():
            yield f"setting {group} {name}"
            yield from (f"setting {group} {name} {choice}" for choice in choices(field.annotation))
    for kind in (RacerEnv, RacerVectorEnv, TilesEnv, TilesVectorEnv):
        yield f"env {kind.__name__}{signature_of(kind)}"


@functools.cache
def surface():
    return list(dict.fromkeys([*python_names(), *commands(), *settings()]))


def parameters_of(entry):
    names = {}
    exec(f"def function({entry.partition('(')[2]}: pass", names)
    return list(inspect.signature(names["function"]).parameters.values())


def keeps(now, before):
    """Whether each call that fitted `before` means the same with `now`."""
    if now.partition("(")[0] != before.partition("(")[0] or "(" not in before:
        return before in (now, now.partition("(")[0])
    new, old = parameters_of(now), parameters_of(before)
    required = {one.name for one in old if one.default is one.empty}
    new = [one.replace(default=one.empty) if one.name in required else one for one in new]  # they may gain a default
    by_position = [one for one in old if one.kind <= one.POSITIONAL_OR_KEYWORD]
    added = [one for one in new if one not in old]
    are_optional = all(
        one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in added
    )
    return new[: len(by_position)] == by_position and all(one in new for one in old) and are_optional


def test_every_promise_is_kept():
    promises = PROMISES.read_text(encoding="utf-8").splitlines()
    assert len(promises) > 400
    assert [before for before in promises if not any(keeps(now, before) for now in surface())] == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4, **rest)", True),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_only_optional_arguments_may_be_added(now, is_kept):
    assert keeps(now, "f(a, b=1, *, c=2)") == is_kept


def test_the_page_has_the_signatures_of_the_code():
    assert [entry for entry in LISTED if entry not in surface()] == []


@pytest.mark.parametrize("module", MODULES)
def test_the_page_lists_all_that_is_exported(module):
    exported = {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    assert exported - NAMES - set(MODULES) == set()


def test_errors_have_the_bases_that_the_page_gives():
    rows = re.findall(r"(?m)^\| `corral\.(\w+Error)` \| `(\w+)`", PAGE)
    assert len(rows) == sum(name.endswith("Error") for name in corral.__all__)
    for name, base in rows:
        assert {base, "CorralError"} <= {kind.__name__ for kind in getattr(corral, name).__mro__}


def test_the_manual_and_the_examples_use_only_promised_names():
    paths = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("examples/*.py")]
    used = set()
    for text in (path.read_text(encoding="utf-8") for path in paths):
        for line in re.findall(r"from corral\S* import (?:\([^)]*\)|[\w, ]+)", text):
            (statement,) = ast.parse(line).body
            used |= {f"{statement.module}.{alias.name}" for alias in statement.names}
        used |= set(re.findall(r"(?<![\w./-])(?<!from )(?:corral|trainer)(?:\.\w+)+", text))
    parents = {name.rpartition(".")[0] for name in NAMES}
    leaves = tuple(f"{name}." for name in NAMES - parents)  # what follows these belongs to another row
    assert {name for name in used - NAMES - parents if not name.startswith(leaves)} == set()


if __name__ == "__main__":
    made = set(PROMISES.read_text(encoding="utf-8").splitlines())
    with PROMISES.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in surface() if line not in made)
