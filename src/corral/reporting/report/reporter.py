"""Keeps a run's own report.html up to date."""

import math
import time

from corral.core.notices import notice
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import write_report
from corral.runs.callbacks import Callback, TrainerView
from corral.runs.storage.folder import RunFolder

_SECONDS_BETWEEN_REPORTS = 10  # a loop of short `learn` calls should not pay for one each


class Reporter(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.written_at, self.is_stale = folder, -math.inf, False
        self.shown_verdict = self._verdict_time()

    def _verdict_time(self) -> int | None:
        return self.folder.verdict.stat().st_mtime_ns if self.folder.verdict.is_file() else None

    def on_end(self, trainer: TrainerView) -> None:
        self.is_stale = True
        if time.monotonic() - self.written_at > _SECONDS_BETWEEN_REPORTS:
            self._write()

    def on_close(self, trainer: TrainerView) -> None:
        if (
            self.is_stale
            or self._verdict_time() != self.shown_verdict
            or (trainer.steps and not self.folder.report.exists())
        ):  # killed before it was written
            self._write()

    def _write(self) -> None:
        try:
            write_report(read_groups([self.folder.path]), self.folder.report)
        except Exception as error:  # the run is saved, and may be ending with an error that matters more
            notice(f"The report was not written: {error}")
        self.written_at, self.is_stale = time.monotonic(), False
        self.shown_verdict = self._verdict_time()
