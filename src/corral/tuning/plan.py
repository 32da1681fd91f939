"""What a search is to do, and the folder that keeps it."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from corral.algorithms.registry import names_code
from corral.core.credentials import revealed
from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.settings import Seconds, Settings
from corral.core.yaml_files import format_yaml, read_yaml, without_version
from corral.runs.config import Config
from corral.runs.storage import trust
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.stored_config import markers_only, without_credentials
from corral.tuning.space import Fields, Genes
from corral.tuning.space_files import NEEDING_TRUST, parse_space

VERSION = 2
_VERSION_KEY = "search_version"
OF_MEMORY = ("memory_size", "critic_memory", "sequence_length")


class Budget(Settings):
    """The part of a plan that may change when the search goes on. Limits are totals, over all resumes."""

    trials: int | None = Field(None, ge=1)
    time: Seconds | None = Field(None, gt=0)
    fresh_seeds: int = Field(3, ge=0, le=100)


class Method(Settings):
    objective: Literal["score", "pareto"] = "score"
    sampler: Literal["tpe", "nsga2", "random"] = "tpe"
    prune: bool = True


class Plan(Budget, Method):
    settings: dict[str, Any]
    """What all trials share, as in a config file."""
    space: dict[str, Any]
    """As in a space file."""

    @cached_property
    def config(self) -> Config:
        return Config.parse(revealed(self.settings))

    @cached_property
    def tree(self) -> Fields:
        """Imports no code that the plan names, so it is safe before any check of trust."""
        return parse_space(self.space, self.config.algo, "The search's space")

    def candidate(self, genes: Genes) -> dict[str, Any]:
        """The searched settings, less those without effect, so that two equal trainings look equal."""
        values = self.tree.build("", genes)
        if str(values.get("memory", self.config.memory)).lower() == "none":
            return {name: value for name, value in values.items() if name not in OF_MEMORY}
        return values

    def settings_with(self, candidate: Mapping[str, Any]) -> dict[str, Any]:
        merged = self.settings | dict(candidate)
        for name in {"env_kwargs", "encoder_kwargs"} & candidate.keys():
            merged[name] = self.settings.get(name, {}) | candidate[name]
        return merged

    def without_credentials(self) -> "Plan":
        return self.changed(settings=without_credentials(self.settings), space=without_credentials(self.space))

    def changed(self, **changes: Any) -> "Plan":
        return Plan.parse(Plan.values_in(self) | changes)

    def for_trust(self) -> dict[str, Any]:
        """Shaped as a run's settings: all the code that any trial could name, and all that it could be given."""
        examples = [self.settings_with(example) for example in self.tree.examples()]
        code = sorted({name for settings in examples for name in trust.named_code(settings)})
        reach = {name: self.settings.get(name) for name in NEEDING_TRUST}
        algos = sorted({settings["algo"] for settings in examples if names_code(settings.get("algo"))})
        return {"algo": ", ".join(algos), "wrappers": code, "env_kwargs": [self.settings, self.space], **reach}

    def remember(self) -> None:
        """Note that this user chose the plan, so that going on with it needs no `--trust`."""
        trust.remember(self.for_trust())
        for settings in map(self.settings_with, self.tree.examples()):
            trust.remember(settings | {"wandb": None, "wandb_kwargs": {}})

    def check_trusted(self, origin: Path) -> None:
        whole = self.for_trust()
        for settings in map(self.settings_with, self.tree.examples()):
            trust.check_trusted(whole, settings | {"wandb": None, "wandb_kwargs": {}}, origin)  # trials upload nothing


class SearchFolder:
    def __init__(self, path: str | Path) -> None:
        self.as_run = RunFolder(path)  # for its lock, and its checks of links and vacancy
        self.path, self.report = self.as_run.path, self.as_run.report
        self.plan = self.path / "search.yaml"
        self.journal = self.path / "study.log"
        self.log = self.path / "trials.log"
        self.best = self.path / "best.yaml"
        self.winner = self.path / "winner.yaml"
        self.front = self.path / "front"

    def check_no_links(self) -> None:
        own = self.plan, self.journal, self.log, self.front, self.path / ".lock"
        self.as_run.check_no_links(*own, advice="Put a copy in its place.")

    def check_vacant(self) -> None:
        self.as_run.check_vacant()
        for path in (self.journal, self.log, self.best, self.winner, self.front):
            if path.exists():
                raise InputError(f"A search would write over {path}. Choose another folder.")

    def read_plan(self) -> Plan:
        self.check_no_links()
        data = read_yaml(self.plan)
        if not isinstance(data, dict) or data.get(_VERSION_KEY) is None:
            raise InputError(f"{self.plan} was not written by corral search: it has no {_VERSION_KEY}.")
        data = without_version(data, self.plan, "search", VERSION)
        try:
            return Plan.parse(data)
        except InputError as error:
            raise InputError(f"{self.plan}: {error}") from None

    def write_plan(self, plan: Plan) -> None:
        write_atomically(self.plan, format_yaml({_VERSION_KEY: VERSION, **markers_only(Plan.values_in(plan))}).encode())
