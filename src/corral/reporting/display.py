"""The plan, then a live progress bar; plain lines where the output is no terminal."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from corral.core.credentials import scrubbed
from corral.core.processes.system import quote
from corral.core.text import in_ascii, printable, score_text
from corral.reporting.diagnosis.evidence import Play, beats
from corral.reporting.diagnosis.verdict import Verdict
from corral.runs.callbacks import Callback, TrainerView
from corral.runs.controllers import RANDOM_PLAY
from corral.runs.evaluation import Evaluation
from corral.runs.storage.given_again import flags_for
from corral.runs.storage.stored_config import to_data

_SECONDS_BETWEEN_LINES = 10


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def _reward(trainer: TrainerView) -> str | None:
    """Until an episode ends, which in some envs none does, there is only the reward for each step."""
    mean, per_step = trainer.progress.recent_return, trainer.progress.reward_per_step
    if mean is not None:
        return f"return {score_text(mean)}"
    return None if per_step is None else f"reward/step {per_step:.3g}"


def _share_done(trainer: TrainerView) -> float:
    progress = trainer.progress
    if progress.goal_seconds:
        return progress.clock_seconds / progress.goal_seconds
    return progress.steps / max(progress.goal, 1)


class _Status(ProgressColumn):
    """The bar's own thread asks for it, so it can say why the numbers stand still."""

    def __init__(self, trainer: TrainerView) -> None:
        super().__init__(Column(no_wrap=True))
        self.trainer = trainer

    def render(self, task: Task) -> Text:
        if self.trainer.stop_reason == "interrupted":
            return Text("saving, then stopping; Ctrl-C again stops at once")
        doing = {"evaluation": "  evaluating", "video": "  filming"}.get(self.trainer.progress.phase, "")
        return Text(task.description + doing)


class DiagnosisView(Protocol):
    baselines: dict[str, Play]
    latest: Verdict | None


class Display(Callback):
    def __init__(self, get_diagnosis: Callable[[], DiagnosisView]) -> None:
        self.get_diagnosis, self.planned = get_diagnosis, False
        self.baselines_told: set[str] = set()
        self.bar: Progress | None = None

    def _say(self, line: str) -> None:
        line = printable(line)
        with suppress(OSError):  # a terminal that has gone must not end the run
            if self.bar:
                self.bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
                line = line if encoding.lower().startswith("utf") else in_ascii(line)
                errors = getattr(sys.stdout, "errors", None) or "strict"
                if errors in ("strict", "surrogateescape"):
                    line = line.encode(encoding, "replace").decode(encoding)
                print(line, flush=True)

    def on_start(self, trainer: TrainerView) -> None:
        if not self.planned:
            for line in scrubbed(trainer.plan).split("\n"):
                self._say(line)
            self.planned = True
        self.events_told = len(trainer.progress.auto.events) if trainer.progress.auto else 0
        self.started = self.printed = time.monotonic()
        self.first_step, self.earlier_verdict = trainer.steps, self.get_diagnosis().latest
        # The rate is taken from the first update on, since that one may include compiling.
        self.rate_from: tuple[float, int] | None = None
        console = Console()
        if console.is_terminal and not console.is_dumb_terminal:
            columns = BarColumn(bar_width=None), _Status(trainer)
            self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
            self.task = self.bar.add_task("starting", total=1)
            self.bar.update(self.task, completed=_share_done(trainer))
            with suppress(OSError):
                self.bar.start()

    def _rate(self, trainer: TrainerView) -> float:
        since, steps = self.rate_from or (self.started, self.first_step)
        if trainer.steps == steps:
            since, steps = self.started, self.first_step
        return (trainer.steps - steps) / max(time.monotonic() - since, 1e-9)

    def _status(self, trainer: TrainerView) -> str:
        rate, goal = self._rate(trainer), trainer.progress.goal
        done, left = f"{trainer.steps:,}", trainer.progress.seconds_left
        if left is None:
            done, left = f"{done}/{goal:,}", max(goal - trainer.steps, 0) / max(rate, 1e-9)
        if trainer.config.time_limit:
            left = min(left, max(self.started + trainer.config.time_limit - time.monotonic(), 0))
        reward = _reward(trainer) or "return -"
        return f"{done} steps  {rate:,.0f} steps/s  {reward}  {_clock(left)} left"

    def _tell_events(self, trainer: TrainerView) -> None:
        for event in trainer.progress.auto.events[self.events_told :] if trainer.progress.auto else ():
            self._say(event)
            self.events_told += 1

    def on_update(self, trainer: TrainerView) -> None:
        self._tell_events(trainer)
        now = time.monotonic()
        first, self.rate_from = self.rate_from is None, self.rate_from or (now, trainer.steps)
        if first or now - self.printed > (0.2 if self.bar else _SECONDS_BETWEEN_LINES):
            self.printed = now
            if self.bar:
                self.bar.update(self.task, completed=_share_done(trainer), description=self._status(trainer))
            elif not first:
                self._say(self._status(trainer))

    def on_log(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        if steps := metrics.get("cloning/gradient_steps"):
            losses = f"loss {metrics['cloning/loss']:.3g}, held-out loss {metrics['cloning/held_out_loss']:.3g}"
            ending = "" if metrics["cloning/converged"] else ", until its time ran out"
            self._say(f"cloned the demonstrations in {steps:,.0f} gradient steps{ending}: {losses}")

    def on_evaluation(self, trainer: TrainerView, result: Evaluation) -> None:
        progress, baselines = trainer.progress, self.get_diagnosis().baselines
        for name in [name for name in baselines if name not in self.baselines_told]:
            self._say(f"baseline, {name}: {baselines[name].result}")
            self.baselines_told.add(name)
        is_on_trial = progress.auto and progress.auto.leader
        is_best = result.score == progress.best and not (is_on_trial or progress.evaluations_since_best)
        # A baseline has had too few episodes so far to say more than that the policy is not ahead of it.
        ahead = max(baselines, key=lambda name: baselines[name].result.mean, default=None)
        if ahead and not beats(result, baselines[ahead].result, baselines[RANDOM_PLAY].result, errors=0):
            mark = f"  (not above {ahead})"
        else:
            mark = "  (best)" if is_best else ""
        self._say(f"evaluation at {trainer.steps:,}: {result}{mark}")

    def on_end(self, trainer: TrainerView) -> None:
        self._tell_events(trainer)
        if self.bar:
            with suppress(OSError):
                self.bar.stop()
            self.bar = None
        steps, reason = trainer.steps - self.first_step, trainer.stop_reason
        if steps or reason not in (None, "failed"):
            parts = [f"{steps:,} steps in {_clock(time.monotonic() - self.started)}"]
            if self.first_step > 0:
                parts.append(f"{trainer.steps:,} in all")
            if steps > 0:
                parts.append(f"{self._rate(trainer):,.0f} steps/s")
            parts += filter(None, [_reward(trainer)])
            self._say(f"{f'Stopped ({reason})' if reason else 'Done'}: {', '.join(parts)}")
        if (verdict := self.get_diagnosis().latest) is not self.earlier_verdict:
            for line in scrubbed(str(verdict)).split("\n"):
                self._say(line)
        if reason in ("interrupted", "time limit") and trainer.out and trainer.steps < trainer.progress.goal:
            self._say(f"To go on: corral resume {quote(str(trainer.out))}{flags_for(to_data(trainer.config))}")
