"""`corral.Trainer`: puts a run together, new or resumed, and is its public face."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from corral.algos.schedules import value_at
from corral.collect.experience import Experience
from corral.core.cores import single_threaded_blas
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.policy.file import write_policy
from corral.policy.policy import Policy
from corral.policy.settings import PolicySettings
from corral.runs.agent import Agent
from corral.runs.callbacks import Callback
from corral.runs.config import Config
from corral.runs.devices import choose_device
from corral.runs.display import Display
from corral.runs.evaluation import Evaluation
from corral.runs.evaluator import Evaluator
from corral.runs.loop import Loop
from corral.runs.opening import open_training_envs
from corral.runs.preset_arguments import with_env_kwargs
from corral.runs.progress import Progress
from corral.runs.signals import deferring_signals
from corral.runs.storage import resuming, stored_config
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.loading import load
from corral.runs.storage.records import Records
from corral.runs.watchers import watchers_for
from corral.vector.envs import Envs


class Trainer:
    """Trains one policy on one env. docs/settings.md lists the `settings`.

    `algo` is `ppo`, `a2c`, `dqn` or `sac`: by default that of `init_from`, or else `ppo`.
    With `out`, the run's logs, policies and checkpoints go to that folder; without, nothing is written.
    """

    def __init__(
        self,
        env: Any,
        algo: str | None = None,
        *,
        out: str | Path | None = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
        trust: bool = False,
        **settings: Any,
    ) -> None:
        if env is None:
            raise InputError("Name an env to train on.")
        settings = self._take_settings(settings, None, trust)
        given = Config.parse({"env": env, **({"algo": algo} if algo is not None else {}), **settings})
        given.check_collector()
        folder, parent = None if out is None else RunFolder(out), None
        if folder:
            folder.check_vacant()
        if given.init_from:
            parent = load(given.init_from, trust, encoder=given.encoder if isinstance(given.encoder, type) else None)
            given = Config.parse(PolicySettings.values_in(parent.settings) | given.given())
        given = with_env_kwargs(given)  # only now, since the parent's memory decides the preset
        with ExitStack() as resources:
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            if folder:
                folder.lock()
                resources.callback(folder.unlock)
                folder.check_vacant()
            self._start_from(None, folder)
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
        self = cls.__new__(cls)
        given = resuming.read_settings(folder, self._take_settings(changes, folder, trust), trust)
        with ExitStack() as resources:
            folder.lock()
            resources.callback(folder.unlock)
            checkpoint = resuming.read_checkpoint(folder)
            parent = load(given.init_from, trust) if given.init_from and not checkpoint else None
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            self._start_from(checkpoint, folder)
            self._resources = resources.pop_all()
        return self

    def _take_settings(self, settings: dict[str, Any], resumed: RunFolder | None, trust: bool) -> dict[str, Any]:
        """A subclass takes its own out, and leaves those of `Config`."""
        if resumed and resumed.levels.exists():
            raise InputError(f"{resumed.path} evolves its levels. Continue it with corral.curricula.Evolver.resume.")
        return settings

    def _new_evaluator(self) -> Evaluator:
        return Evaluator(self._agent)

    def _assemble(
        self,
        given: Config,
        parent: Policy | None,
        folder: RunFolder | None,
        callbacks: Iterable[Callback],
        verbose: bool,
        resources: ExitStack,
    ) -> None:
        given.check_algorithm()
        device = choose_device(given.device)
        own = _checked(callbacks)
        envs = resources.enter_context(open_training_envs(given))
        self._agent = Agent(given, envs, device, parent)
        data = stored_config.to_data(self.config)
        if not stored_config.is_saved(data["encoder_kwargs"]):
            raise InputError("encoder_kwargs must be plain data, since the policy file stores them.")
        self.policy.env = {name: data[name] for name in stored_config.RECIPE}
        self._evaluator = self._new_evaluator()
        resources.callback(self._evaluator.close)
        watchers = watchers_for(self._agent, folder, lambda path: self._emit("on_video", path))
        self._callbacks = [*([Display()] if verbose else []), *watchers, *own]
        self._closed = False
        self.out = folder.path if folder else None

    def _start_from(self, checkpoint: Checkpoint | None, folder: RunFolder | None) -> None:
        """The first step that writes to the folder."""
        if checkpoint:
            self._agent.restore(checkpoint)
        self.progress = Progress.from_data(checkpoint.header["progress"]) if checkpoint else Progress()
        self._records = Records(folder, self._agent, self.progress, checkpoint) if folder else None
        has_listeners = any(not isinstance(callback, Display) for callback in self._callbacks)
        self._loop = Loop(self._agent, self._evaluator, self.progress, self._records, self._emit, has_listeners)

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
    def stop_reason(self) -> str | None:
        """Why the latest `learn` call ended early, if it did."""
        return self._loop.stop_reason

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
        self.progress.goal, self._loop.stop_reason = self.steps + math.ceil(steps), None
        if self.config.total_steps is None and steps:
            self._agent.config = self.config.model_copy(update={"total_steps": self.progress.goal})
            if self._records:
                self._records.write_config()
        horizon = self.config.total_steps or 0
        if self.progress.goal > horizon + self._agent.rollout.valid.size and not value_at(self.config.learning_rate, 1):
            notice(f"The learning rate is 0 from step {horizon:,} on. Raise total_steps.")
        if 0 < horizon <= self.steps + (idle := self._agent.learner.idle_steps()) and 0 < steps <= idle:
            notice(f"These steps will change no weight: learning_starts holds updates back for the next {idle:,}.")

        with (
            deferring_signals(self._loop.interrupt, self._loop.in_simulator),
            single_threaded_blas(),
            ExitStack() as ending,
        ):
            for callback in self._callbacks:
                callback.on_start(self)
                ending.callback(callback.on_end, self)
            self._loop.run()
        return self

    def stop(self, reason: str = "asked to") -> None:
        """End the running `learn` call after this update."""
        self._loop.stop(reason)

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
        return self._agent.record(math.ceil(steps / self.envs.num_envs))

    def save(self, path: str | Path | None = None) -> Path:
        """Write a checkpoint to the run folder or, given a path, one policy file. Returns the file."""
        if path is not None:
            write_policy(Path(path).expanduser(), self.policy)
            return Path(path).expanduser()
        self._check_open()
        if not self._records:
            raise InputError("A checkpoint needs a run folder: pass out= to Trainer, or a file's path to save.")
        return self._records.save()

    def _emit(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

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
