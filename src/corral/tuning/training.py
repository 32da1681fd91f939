"""The program of a trial's process. It trains one candidate after another, so PyTorch loads only once."""

import contextlib
import faulthandler
import gc
import math
import pickle
import signal
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from numba.core import event

from corral.core.credentials import scrubbed
from corral.core.errors import CorralError, InputError, Terminated
from corral.core.processes.channel import Channel
from corral.core.processes.system import inherited, obey_terminate
from corral.envs.resolve import name_of
from corral.runs.callbacks import Callback
from corral.runs.config import Config
from corral.runs.faults.watchdog import Watchdog
from corral.training.trainer import Trainer
from corral.tuning.trials import CHECKS, Point, Result

_TRAINING_PHASES = ("env", "acting", "update")
_MAX_ERROR_LENGTH = 4000
HUNG_SECONDS = 600.0  # for one call of a simulator


class _TrialLimits(Callback):
    """Ends a trial at its time limit, or when `may_go_on` says so at a check."""

    def __init__(self, config: Config, may_go_on: Callable[[Point], bool] | None) -> None:
        self.steps, self.time_limit = config.total_steps or 0, config.time_limit or math.inf
        self.may_go_on = may_go_on
        self.compiling = event.TimingListener()
        self.checks: list[Point] = []
        self.pruned = False
        self._compiling_in_evaluations = 0.0

    def _compiled_for(self) -> float:
        return float(self.compiling.duration) if self.compiling.done else 0.0

    def seconds(self, trainer: Trainer) -> float:
        """Of training alone. Otherwise the first trial of each process would pay for loading the kernels."""
        spent = sum(trainer.progress.seconds[phase] for phase in _TRAINING_PHASES)
        return max(spent - (self._compiled_for() - self._compiling_in_evaluations), 0.0)

    def measure(self, trainer: Trainer) -> Point:
        seconds, before = self.seconds(trainer), self._compiled_for()
        score = trainer.evaluate().mean
        self._compiling_in_evaluations += self._compiled_for() - before
        return Point(score=score, seconds=round(seconds, 3), steps=trainer.steps)

    def on_update(self, trainer: Trainer) -> None:
        done = max(trainer.steps / self.steps, self.seconds(trainer) / self.time_limit)
        if done >= 1:
            trainer.stop("limit")
        elif self.may_go_on and (due := sum(done >= check for check in CHECKS) - len(self.checks)):
            point = self.measure(trainer)
            for _ in range(due):  # one long rollout may pass both
                self.checks.append(point)
                if not self.may_go_on(point):
                    self.pruned = True
                    trainer.stop("pruned")
                    break


def _ending_a_hang(config: Config) -> AbstractContextManager[None]:
    """A run would go on waiting for its user to decide. A trial fails, so that the search can go on."""
    patience = max(HUNG_SECONDS, 2 * (config.step_timeout or 0))
    return Watchdog(name_of(config.env)).watching(time_limit=0, patience=patience)


def train(settings: Mapping[str, Any], trust: bool, may_go_on: Callable[[Point], bool] | None) -> Result:
    config, trainer = Config.parse(settings), None
    limits = _TrialLimits(config, may_go_on)
    unwatched: dict[str, Any] = {"time_limit": None, "video_every": 0, "wandb": None, "wandb_kwargs": {}}
    if config.stop_reward is None and config.stop_plateau is None:
        unwatched["eval_every"] = 0
    try:
        with (
            _ending_a_hang(config),
            Trainer(callbacks=[limits], verbose=False, trust=trust, **{**settings, **unwatched}) as trainer,
        ):
            with event.install_listener("numba:compiler_lock", limits.compiling):
                trainer.learn(limits.steps)
                last = limits.checks[-1] if limits.pruned else limits.measure(trainer)
            return Result(outcome="pruned" if limits.pruned else "complete", checks=limits.checks, last=last)
    except CorralError as error:
        refused = trainer is None and isinstance(error, InputError)
        text = str(error)[:_MAX_ERROR_LENGTH]
        return Result(outcome="unfit" if refused else "failed", checks=limits.checks, error=text)


def _terminate(number: int, _: object) -> None:
    raise Terminated(number)  # so that the envs get closed


def main(link: list[int]) -> None:
    """Answer each job with any number of `Point`s and then a `Result`, or with the text of a fatal error."""
    channel = Channel(inherited(link))
    signal.signal(signal.SIGTERM, _terminate)
    obey_terminate()
    faulthandler.enable()
    gc.freeze()

    def send(message: Point | Result | str) -> None:
        channel.send(0, pickle.dumps(message))

    def receive() -> Any:
        return pickle.loads(channel.receive()[1])

    def may_go_on(point: Point) -> bool:
        send(point)
        return bool(receive())

    with contextlib.closing(channel), contextlib.suppress(EOFError, ConnectionError):
        while True:
            settings, trust, prune = receive()
            try:
                send(train(settings, trust, may_go_on if prune else None))
            except Exception as error:  # such as a lack of memory, after which this process is not to be relied on
                summary = f"{type(error).__name__}: {error}"
                send(scrubbed(f"{summary}\n{traceback.format_exc()}")[:_MAX_ERROR_LENGTH])
                return
            gc.collect()
