"""`corral.Trainer`: the loop of collect, update, evaluate, log and save."""

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from corral.algos.schedules import value_at
from corral.collect.experience import Experience, record_experience
from corral.collect.local import RolloutAbandonedError
from corral.core.cores import single_threaded_blas, torch_threads
from corral.core.errors import CorralError, InputError, SimulatorError
from corral.core.notices import notice
from corral.policy.file import write_policy
from corral.policy.policy import Policy
from corral.policy.settings import PolicySettings
from corral.runs import presets, stored_config
from corral.runs.agent import Agent, choose_device
from corral.runs.callbacks import Callback
from corral.runs.config import Config
from corral.runs.display import Display
from corral.runs.evaluation import Evaluation
from corral.runs.evaluator import Evaluator
from corral.runs.folder import RunFolder
from corral.runs.loading import load
from corral.runs.opening import open_envs, training_options
from corral.runs.progress import Progress, evaluation_metrics, is_due
from corral.runs.records import Records
from corral.runs.signals import deferring_signals
from corral.runs.trust import check_trusted
from corral.runs.watchers import watchers_for
from corral.vector.envs import Envs

_SECONDS_TO_FINISH_A_ROLLOUT = 5  # after a signal or the time limit


class Trainer:
    """Trains one policy on one env. `settings` are those of `corral.runs.config.Config`.

    With `out`, the run's logs, policies and checkpoints go to that folder; without, nothing is written.
    """

    progress: Progress
    _records: Records | None

    def __init__(
        self,
        env: Any,
        algo: str = "ppo",
        *,
        out: str | Path | None = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
        trust: bool = False,
        **settings: Any,
    ) -> None:
        if env is None:
            raise InputError("Name an env to train on.")
        given = presets.with_env_kwargs(Config.parse({"env": env, "algo": algo, **settings}))
        folder, parent = None if out is None else RunFolder(out), None
        if folder:
            folder.check_vacant()
        if given.init_from:
            parent = load(given.init_from, trust, encoder=given.encoder if isinstance(given.encoder, type) else None)
            inherited = {name: getattr(parent.settings, name) for name in PolicySettings.model_fields}
            given = Config.parse(inherited | given.given())
        with ExitStack() as resources:
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            if folder:
                folder.lock()
                resources.callback(folder.unlock)
                folder.check_vacant()
                self._records = Records(folder, self._agent, self.progress, None)
            self._resources = resources.pop_all()

    @classmethod
    def resume(
        cls,
        run: str | Path,
        env: Any = None,
        trust: bool = False,
        *,
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
        **settings: Any,
    ) -> Self:
        """Continue a run from its newest sound checkpoint. `settings` replace the stored ones.

        Pass `env` where it was a lambda or an instance. A run from elsewhere that names code needs `trust`.
        """
        folder, changes = RunFolder(run), settings if env is None else {**settings, "env": env}
        stored = folder.read_config()
        kept = {name: value for name, value in stored.items() if name not in changes}
        stored_config.check_saved(kept)
        if not trust:
            check_trusted(stored, kept, folder.path)
        self = cls.__new__(cls)
        with ExitStack() as resources:
            folder.lock()
            resources.callback(folder.unlock)
            checkpoint = Records.newest_checkpoint(folder)
            given = Config.parse(kept | changes)
            parent = load(given.init_from, trust) if given.init_from and not checkpoint else None
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            if checkpoint:
                self._agent.restore(checkpoint)
                self.progress = Progress.from_data(checkpoint.header["progress"])
            self._records = Records(folder, self._agent, self.progress, checkpoint)
            self._resources = resources.pop_all()
        return self

    def _assemble(
        self,
        given: Config,
        parent: Policy | None,
        folder: RunFolder | None,
        callbacks: Iterable[Callback],
        verbose: bool,
        resources: ExitStack,
    ) -> None:
        device = choose_device(given.device)
        own = _checked(callbacks)
        options = training_options(given) | {"seed": given.seed}
        envs = resources.enter_context(open_envs(options, given.action_mask, presets.default_env_count(given)))
        self._agent = Agent(given, envs, device, parent)
        data = stored_config.to_data(self.config)
        if not stored_config.is_saved(data["encoder_kwargs"]):
            raise InputError("encoder_kwargs must be plain data, since the policy file stores them.")
        self.policy.env = {name: data[name] for name in stored_config.RECIPE}
        self._evaluator = Evaluator(self._agent)
        resources.callback(self._evaluator.close)
        watchers = watchers_for(self._agent, folder, lambda path: self._emit("on_video", path))
        self._callbacks = [*([Display()] if verbose else []), *watchers, *own]
        self._records = None
        self._closed = False
        self.out = folder.path if folder else None
        self.progress = Progress()
        self.stop_reason: str | None = None
        """Why the latest `learn` call ended early, if it did."""

    @property
    def config(self) -> Config:
        """Every setting, with the defaults filled in."""
        return self._agent.config

    @property
    def policy(self) -> Policy:
        """The policy being trained, not a copy."""
        return self._agent.policy

    @property
    def envs(self) -> Envs:
        """The training envs, for `call`, `get_attr` and `set_attr`."""
        return self._agent.envs

    @property
    def steps(self) -> int:
        return self.progress.steps

    @property
    def plan(self) -> str:
        rows = self._agent.plan() + [("folder", str(self.out))] * bool(self.out)
        return "\n".join(f"{label:<13} {text}" for label, text in rows)

    def learn(self, steps: int | float) -> Self:
        """Train for that many more env steps, rounded up to whole rollouts.

        Ctrl-C and SIGTERM save a checkpoint, and then raise KeyboardInterrupt and SystemExit.
        """
        self._check_open()
        if not 0 <= steps < math.inf:
            raise InputError(f"learn takes a number of steps that is not negative, not {steps!r}.")
        self.progress.goal, self.stop_reason = self.steps + math.ceil(steps), None
        if self.config.total_steps is None and steps:
            self._agent.config = self.config.model_copy(update={"total_steps": self.progress.goal})
            if self._records:
                self._records.write_config()
        horizon = self.config.total_steps or 0
        if self.progress.goal > horizon + self._agent.rollout.valid.size and not value_at(self.config.learning_rate, 1):
            notice(f"The learning rate is 0 from step {horizon:,} on. Raise total_steps.")

        deadline = time.monotonic() + (self.config.time_limit or math.inf)
        self._agent.collector.deadline = deadline + _SECONDS_TO_FINISH_A_ROLLOUT
        with deferring_signals(self._interrupt), single_threaded_blas(), ExitStack() as ending:
            ending.callback(setattr, self._agent.collector, "deadline", math.inf)
            for callback in self._callbacks:
                callback.on_start(self)
                ending.callback(callback.on_end, self)
            if self._records and not self._records.has_checkpoint:
                self._records.save()
            while self.steps < self.progress.goal and not self.stop_reason:
                self._iterate(deadline)
            if self._records:
                self._records.save()
        return self

    def _iterate(self, deadline: float) -> None:
        agent, progress, config = self._agent, self.progress, self.config
        before, restarts = self.steps, self.envs.restarts
        try:
            with progress.timing("acting"):
                collected = agent.collect()
                progress.seconds["env"] += agent.collector.pop_env_seconds()
        except RolloutAbandonedError:
            self.stop(self.stop_reason or "time limit")
            return
        except (SimulatorError, KeyboardInterrupt, SystemExit):
            self._rescue()
            raise
        with progress.timing("update"):
            trained = agent.update(before / (config.total_steps or 1))
        progress.steps = self.policy.steps = before + collected
        progress.updates += 1
        progress.restarts += self.envs.restarts - restarts
        episodes = self.envs.pop_episodes()
        progress.add_episodes(episodes)
        if self._records:
            self._records.logs.add_episodes(episodes, progress.elapsed)

        try:
            self._emit("on_update")
            if time.monotonic() > deadline:
                self.stop("time limit")
            metrics = {f"train/{name}": value for name, value in trained.items()}
            self._log(metrics, self._evaluate_if_due())
        except CorralError:
            self._rescue()
            raise
        if self._records:
            self._records.save_if_due()

    @property
    def _is_last_update(self) -> bool:
        return self.steps >= self.progress.goal or self.stop_reason is not None

    def _evaluate_if_due(self) -> Evaluation | None:
        config, progress, every = self.config, self.progress, self.config.eval_every
        if every is None:
            horizon = config.total_steps or 0
            is_used = self._records or config.stop_reward is not None or config.stop_plateau or self._has_listeners
            every = max(horizon // 10, min(horizon, 10_000)) if is_used else 0
        # Once there is a best policy, the last one must get its chance to replace it.
        last_chance = every and self._is_last_update and progress.best is not None
        if self.stop_reason == "interrupted" or not (is_due(every, progress.evaluated_at, self.steps) or last_chance):
            return None
        try:
            with progress.timing("evaluation"):
                result = self._evaluator.run(
                    config.eval_episodes, config.eval_deterministic, self._leave_if_interrupted
                )
        except RolloutAbandonedError:
            return None
        progress.evaluated_at = self.steps
        improved = progress.best is None or result.mean > progress.best
        progress.evaluations_since_best = 0 if improved else progress.evaluations_since_best + 1
        if improved or result.mean == progress.best:
            progress.best = result.mean
            if self._records:
                self._records.save_best(result.mean)
        if config.stop_reward is not None and result.mean >= config.stop_reward:
            self.stop(f"reached a return of {config.stop_reward:g}")
        elif config.stop_plateau and progress.evaluations_since_best >= config.stop_plateau:
            self.stop(f"no better in {config.stop_plateau} evaluations")
        self._emit("on_evaluation", result)
        return result

    @property
    def _has_listeners(self) -> bool:
        return any(not isinstance(callback, Display) for callback in self._callbacks)

    def _log(self, trained: Mapping[str, float], result: Evaluation | None) -> None:
        progress, horizon = self.progress, self.config.total_steps or 0
        every = self.config.log_every or max(1, horizon // 1000, min(horizon // 50, 2048))
        if not (result or self._is_last_update or is_due(every, progress.logged_at, self.steps)):
            return
        with progress.timing("logging"):
            progress.logged_at = self.steps
            metrics = {**progress.metrics(), **trained, **(evaluation_metrics(result) if result else {})}
            if self._records:
                self._records.logs.add_row(metrics)
            self._emit("on_log", metrics)

    def _emit(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

    def _interrupt(self) -> None:
        self.stop_reason = "interrupted"
        self._agent.collector.deadline = time.monotonic() + _SECONDS_TO_FINISH_A_ROLLOUT

    def _leave_if_interrupted(self) -> None:
        if self.stop_reason == "interrupted" and time.monotonic() > self._agent.collector.deadline:
            raise RolloutAbandonedError

    def _rescue(self) -> None:
        """Keep what was learned before a failure that left the weights sound."""
        self.stop_reason = self.stop_reason or "failed"
        if self._records:
            self._records.rescue()

    def stop(self, reason: str = "asked to") -> None:
        """End the running `learn` call after this update."""
        self.stop_reason = self.stop_reason or reason

    def evaluate(self, episodes: int | None = None, deterministic: bool | None = None) -> Evaluation:
        """Score the current policy on the evaluation envs. Training is not affected."""
        self._check_open()
        episodes = self.config.eval_episodes if episodes is None else episodes
        return self._evaluator.run(episodes, self.config.eval_deterministic if deterministic is None else deterministic)

    def collect(self, steps: int) -> Experience:
        """At least that many steps of the current policy's experience, with no update. They do not count."""
        self._check_open()
        if steps < 1:
            raise InputError(f"collect takes a positive number of steps, not {steps!r}.")
        agent = self._agent
        agent.begin_episodes()
        agent.in_episodes = False
        with torch_threads(agent.acting_threads):
            experience = record_experience(agent.collector, math.ceil(steps / self.envs.num_envs))
        agent.in_episodes = True
        agent.collector.pop_env_seconds()
        self.envs.pop_episodes()
        return experience

    def save(self, path: str | Path | None = None) -> Path:
        """Write a checkpoint to the run folder or, given a path, one policy file. Returns the file."""
        if path is not None:
            write_policy(Path(path).expanduser(), self.policy)
            return Path(path).expanduser()
        self._check_open()
        if not self._records:
            raise InputError("A checkpoint needs a run folder: pass out= to Trainer, or a file's path to save.")
        return self._records.save()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This trainer is closed. Continue its run with Trainer.resume.")

    def close(self) -> None:
        """End the simulators and let go of the folder. `policy` stays usable."""
        if not self._closed:
            self._closed = True
            with self._resources:
                self._emit("on_close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks takes instances of corral.Callback, not {callback!r}.")
    return listed
