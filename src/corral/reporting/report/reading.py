"""Run folders as plain data. Nothing that a folder names is imported or run."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.reporting.diagnosis.verdict import Verdict
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.log_file import current_path
from corral.runs.storage.logs import STEPS, read_progress
from corral.runs.storage.provenance import Provenance
from corral.runs.storage.stored_config import without_credentials

MAX_LOG_BYTES = 200_000_000
_DEEPEST = 3  # levels of folders above a run, as in ppo/CartPole/seed-0
_LARGEST_VALUE = 1e100
_LINK_ADVICE = "To show it, put a copy in its place."
_TRACKER_SETTINGS = ("wandb", "wandb_kwargs")  # these often name each seed, and change no result


@dataclass
class Run:
    name: str
    folder: RunFolder
    seed: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    """All but the seed."""
    columns: dict[str, Array] = field(default_factory=dict)
    """One value for each log row, and NaN where the row has none."""
    provenance: Provenance | None = None
    verdict: Verdict | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def is_unfinished(self) -> bool:
        """Whether it is known to have stopped before its goal, or to be still running."""
        verdict = self.verdict
        return bool(self.provenance) and not (
            verdict and verdict.is_final and verdict.steps >= (self.latest(STEPS) or 0)
        )

    def series(self, metric: str) -> tuple[Array, Array]:
        """Steps and values."""
        if metric not in self.columns:
            return np.empty(0), np.empty(0)
        x, y = self.columns[STEPS], self.columns[metric]
        known = ~np.isnan(x + y)
        order = np.argsort(x[known], kind="stable")
        return x[known][order], y[known][order]

    def latest(self, metric: str) -> float | None:
        values = self.series(metric)[1]
        return float(values[-1]) if len(values) else None

    def highest(self, metric: str) -> float | None:
        values = self.series(metric)[1]
        return float(values.max()) if len(values) else None

    def videos(self) -> list[Path]:
        """Newest first. Links are left out, since they could pull any private file into the page."""
        if self.folder.videos.is_symlink():
            return []
        found = (path for path in self.folder.videos.glob("*") if path.suffix.lower() in (".mp4", ".gif"))
        files = [path for path in found if path.is_file() and not path.is_symlink()]
        return sorted(files, key=lambda path: (path.stat().st_mtime, path.name), reverse=True)


def read_runs(paths: Iterable[str | Path]) -> list[list[Run]]:
    """For each path: its run, or those in its subfolders."""
    found = [_runs_at(Path(path).expanduser()) for path in paths]
    root = os.path.commonpath([folder.parent for folders in found for folder in folders])
    return [[_read_run(str(folder.relative_to(root)), RunFolder(folder)) for folder in folders] for folders in found]


def _runs_at(path: Path) -> list[Path]:
    try:
        runs = list(dict.fromkeys(run.resolve() for run in _runs_within(path, _DEEPEST)))
    except OSError as error:
        raise InputError(f"{path} is no run folder: {error.strerror}.") from None
    if not runs:
        raise InputError(f"{path} is no run folder, and holds none: there is no config.yaml or progress.csv.")
    return runs


def _runs_within(path: Path, depth: int) -> Iterator[Path]:
    folder = RunFolder(path)
    if folder.config.is_file() or folder.progress.is_file():
        yield path
    elif depth:
        for inner in sorted(
            path.iterdir(), key=lambda one: re.sub(r"\d+", lambda digits: digits[0].zfill(20), one.name)
        ):
            if inner.is_dir() and not re.fullmatch(r"\..*|previous-\d+", inner.name):
                with suppress(PermissionError):
                    yield from _runs_within(inner, depth - 1)


def _read_run(name: str, folder: RunFolder) -> Run:
    run = Run(name, folder)
    try:
        folder.check_no_links(folder.config, advice=_LINK_ADVICE)
        settings = without_credentials(folder.read_config())
        if folder.levels.exists():
            folder.check_no_links(folder.levels.settings, advice=_LINK_ADVICE)
            settings |= folder.levels.read_settings()
    except InputError as error:
        run.problems.append(f"The settings of {name} are unknown. {error}")
    else:
        run.seed = settings.pop("seed", None)
        run.settings = {str(key): value for key, value in settings.items() if key not in _TRACKER_SETTINGS}
    try:
        folder.check_no_links(folder.provenance, folder.verdict, advice=_LINK_ADVICE)
        run.provenance = Provenance.read(folder.provenance)
        run.verdict = Verdict.read(folder.verdict)
    except InputError as error:
        run.problems.append(str(error))
    rows, log = [], current_path(folder.progress)
    try:
        folder.check_no_links(log, advice=_LINK_ADVICE)
    except InputError as error:
        run.problems.append(str(error))
        return run
    try:
        if log.is_file() and log.stat().st_size > MAX_LOG_BYTES:
            raise InputError(f"{log} is larger than the limit of {MAX_LOG_BYTES:,} bytes.")
        rows = read_progress(log) if log.is_file() else []
    except (OSError, csv.Error) as error:
        run.problems.append(f"The progress.csv of {name} cannot be read: {error}.")
    else:
        if not rows:
            run.problems.append(f"{name} has no rows in its progress.csv.")
    for metric in dict.fromkeys(metric for row in rows for metric in row):
        values = np.array([row.get(metric, np.nan) for row in rows])
        run.columns[metric] = np.where(np.abs(values) < _LARGEST_VALUE, values, np.nan)
    return run
