"""`corral.Verdict`, which a run folder stores as `verdict.json`."""

import textwrap
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, model_validator

from corral.core.json_files import read_model, write_model
from corral.core.text import printable

VERSION = 1
Number = Annotated[float, Field(allow_inf_nan=False)]
POLICY = "the policy"
_WIDTH = 110


class Finding(BaseModel):
    """One thing that explains the result."""

    kind: str
    """A name that a program can test for. docs/verdict.md lists them."""
    is_problem: bool
    """Otherwise it is only worth knowing."""
    title: str
    evidence: str
    advice: str


class Line(BaseModel):
    """A quantity over an episode. In a long one, each point stands for several steps, which range from low to high."""

    steps: list[Number]
    mean: list[Number]
    low: list[Number] = []
    high: list[Number] = []

    @model_validator(mode="after")
    def _has_equal_lengths(self) -> "Line":
        if not (len(self.steps) == len(self.mean) > 0 and len(self.low) == len(self.high) in (0, len(self.mean))):
            raise ValueError("its lists differ in length")
        return self


class ShownEpisode(BaseModel):
    total_reward: Number
    length: int
    lines: dict[str, dict[str, Line]]
    """By kind, and then by name."""


class Histogram(BaseModel):
    low: Number
    high: Number
    is_discrete: bool
    shares: list[Annotated[float, Field(ge=0, le=1)]] = Field(min_length=1, max_length=100)


class Verdict(BaseModel):
    """What a run has learned, and what may have held it back."""

    steps: int
    summary: str
    has_learned: bool | None
    """Whether the policy beats every baseline. None if they could not be compared."""
    is_final: bool = False
    """Whether the run had reached its goal."""
    scores: dict[str, Number] = {}
    """The mean returns of the policy and the baselines."""
    findings: list[Finding] = []
    reward_parts: dict[str, dict[str, Number]] = {}
    """For each of those players, what each term adds to a return."""
    reward_weights: dict[str, Number] = {}
    """By what each number in the infos is multiplied in the reward."""
    episodes: dict[str, ShownEpisode] = {}
    actions: dict[str, Histogram] = {}

    @classmethod
    def read(cls, path: Path) -> "Verdict | None":
        return read_model(path, cls, "verdict", VERSION)

    def write(self, path: Path) -> None:
        write_model(path, self, "verdict", VERSION)

    def __str__(self) -> str:
        lines = _wrapped(f"Verdict: {self.summary}", "", "  ")
        if parts := self.reward_parts.get(POLICY):
            terms = ", ".join(f"{name} {value:+.4g}" for name, value in parts.items())
            lines += _wrapped(f"Its return is made of: {terms}.", "  ", "  ")
        for finding in self.findings:
            label = "Problem" if finding.is_problem else "Note"
            lines += _wrapped(f"{label}: {finding.title} {finding.evidence}", "  ", "    ")
            lines += _wrapped(f"Try: {finding.advice}", "    ", "    ")
        return "\n".join(lines)


def _wrapped(text: str, first: str, others: str) -> list[str]:
    return textwrap.TextWrapper(_WIDTH, first, others, break_long_words=False, break_on_hyphens=False).wrap(
        printable(text)
    )
