"""The settings of a curriculum. Those of training are beside them, in `corral.runs.config`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from pydantic import Field, field_validator

from corral.core.errors import InputError
from corral.core.settings import Count, Settings

_LARGEST = 1e15
_OF_THE_PAPERS = {"plr": {"replay_rate": 0.5, "temperature": 0.1}, "accel": {"replay_rate": 0.8, "temperature": 0.3}}


class CurriculumSettings(Settings):
    curriculum: Literal["random", "learnability", "widening", "threshold", "plr", "accel"] = "random"
    """How levels are chosen."""
    ranges: dict[str, tuple[int | float, int | float]] = {}
    """The lowest and the highest value of some of the env's arguments. Their values are then the levels."""
    levels_at_once: int | None = Field(None, ge=1)
    """How many groups of envs there are, each with a level of its own. By default one for each env."""
    round_steps: Count = Field(1, ge=1)
    """The least steps that an env trains on a level. It moves on when its episode next ends."""
    max_round_steps: Count = Field(2048, ge=1)
    """The length at which an episode is cut short if a level waits for it. It counts with its return so far."""
    unseen: str | None = None
    """A file of levels, one on each line, to score on and never to train on. By default they are generated."""
    past_levels: int | None = Field(100, ge=0)
    """The most past levels that each evaluation scores, spread evenly over the run; `null` for all."""

    threshold: float | None = None
    """A return above this is a success, and a mean return above it beats a level."""
    stage_steps: Count = Field(25_000, ge=1)
    """Env steps of training between two evaluations of the level."""
    level_episodes: int = Field(10, ge=1)
    """The least episodes by which a level, or a bound of a range, is judged."""
    max_mutations: int = Field(200, ge=1)
    """Mutations after which the search for a harder level gives up."""

    level_buffer: int = Field(4000, ge=1, le=1_000_000)
    """Levels that are held for replay."""
    replay_rate: float = Field(0.3, gt=0, le=1)
    """The chance of a replayed level in place of a generated one."""
    temperature: float = Field(0.3, ge=1e-3)
    """A level is replayed in proportion to its rank, to the power of -1 / temperature."""
    staleness: float = Field(0.3, ge=0, le=1)
    """The share of replays that go by the time since a level was played, and not by rank."""
    max_edits: int = Field(5, ge=1, le=1000)
    """ACCEL mutates a replayed level from once to this often."""
    regret: Literal["positive_value_loss", "value_loss"] = "positive_value_loss"
    """How `plr` and `accel` estimate it: as the mean of max(advantage, 0), or of the advantage's size."""
    robust: bool = False
    """Learn from replayed levels alone, and only try the new ones, with the papers' replay_rate and temperature."""

    @field_validator("ranges", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("should give a range for each argument, as in {mass: [0.5, 2]}")
        value = {name: _as_pair(ends) for name, ends in value.items()}
        for name, ends in value.items():
            is_pair = isinstance(ends, list | tuple) and len(ends) == 2
            if not (is_pair and all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)):
                raise ValueError(f"{name} needs two numbers, its lowest and its highest value")
            if not -_LARGEST < ends[0] <= ends[1] < _LARGEST:
                raise ValueError(f"{name} needs its lowest value first, and both within ±{_LARGEST:g}")
        return value

    @field_validator("unseen", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return value if value is None else str(value)


def _as_pair(ends: Any) -> Any:
    """A search space writes a range as {low, high}."""
    return [ends["low"], ends["high"]] if isinstance(ends, Mapping) and ends.keys() == {"low", "high"} else ends


def with_defaults(given: Mapping[str, Any], suggested: Mapping[str, Any], envs: int) -> CurriculumSettings:
    """`suggested` comes from the level space. It overrides a curriculum's defaults, and the user overrides it."""
    chosen = {**suggested, **given}
    settings = CurriculumSettings.parse({**_own_defaults(CurriculumSettings.parse(chosen)), **chosen})
    if settings.curriculum == "threshold" and settings.threshold is None:
        raise InputError("Say which mean return beats a level, as in: --set threshold=0.5")
    width = min(settings.levels_at_once or envs, envs)
    return settings.model_copy(update={"levels_at_once": width})


def _own_defaults(settings: CurriculumSettings) -> dict[str, Any]:
    if settings.curriculum == "threshold":
        return {"past_levels": None}
    if settings.curriculum == "learnability":  # its priorities are coarse, so the draw is nearly even
        return {"replay_rate": 0.6, "temperature": 2.0, "level_buffer": 500}
    return _OF_THE_PAPERS.get(settings.curriculum, {}) if settings.robust else {}
