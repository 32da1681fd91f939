"""`corral.Trainer`: the public interface of a run, new or resumed."""

import functools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from corral.algorithms.base import Algorithm
from corral.algorithms.registry import AUTO
from corral.core.cores import single_threaded_blas
from corral.core.credentials import scrubbed
from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.data.experience import Experience
from corral.envs.engine.attributes import require_attributes
from corral.envs.engine.envs import Envs
from corral.envs.fingerprint import fingerprint
from corral.envs.locate import forget_edited_files
from corral.envs.resolve import name_of
from corral.kernels.interpreter import start_compiling
from corral.nn.policy import Policy
from corral.reporting.diagnosis.verdict import Verdict
from corral.reporting.display import Display
from corral.runs import footprint
from corral.runs.agent import Agent
from corral.runs.callbacks import Callback
from corral.runs.config import Config
from corral.runs.devices import choose_device
from corral.runs.evaluation import Evaluation, noting_cuts
from corral.runs.faults.advice import way_on
from corral.runs.faults.signals import deferring_signals
from corral.runs.faults.watchdog import Watchdog
from corral.runs.plan import describe_run
from corral.runs.preset_arguments import with_env_kwargs
from corral.runs.presets import default_steps
from corral.runs.progress import Progress
from corral.runs.storage import agent_state, env_changes, resuming, stored_config
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.env_attributes import set_stored_attributes
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import checked_name, checked_number
from corral.runs.storage.policy_file import write_policy
from corral.runs.storage.records import Records
from corral.runs.storage.trust import remember
from corral.training import folder_claim
from corral.training.assembly import load_parent, new_agent, open_training_envs, record_recipe, with_parents_settings
from corral.training.auto.first_choice import FirstChoice
from corral.training.auto.resuming import resumed_learner
from corral.training.auto.trials import Trials
from corral.training.diagnosing import Diagnosis
from corral.training.evaluator import Evaluator
from corral.training.horizon import stretch_horizon
from corral.training.loop import Loop
from corral.training.periodic_evaluation import PeriodicEvaluation
from corral.training.run_callbacks import built_in_callbacks, checked_callbacks, overrides
from corral.training.time_budget import TimeBudget, budget_for, say_if_too_short

_SECONDS_TO_CLOSE = 5  # for a simulator that was stuck


class Trainer:
    """Trains one policy on one env.

    Args:
        env: The simulator, in any form that `corral.make` takes.
        algo: An algorithm's name, `auto` (see docs/auto.md), or your own as a class or `file.py:Class` (see
            docs/algorithms.md). With `init_from`, it defaults to that policy's.
        out: The folder for the run's logs, policies and checkpoints. Without one, nothing is written.
        callbacks: Instances of `corral.Callback`.
        verbose: Show the plan and the progress bar.
        trust: Use the code that `init_from` names, if that is someone else's policy.
        move_old: If `out` already holds a run, move that into its subfolder `previous-N`.
        settings: Any of those in docs/settings.md, and the algorithm's own.
    """

    _is_busy = True  # while it starts or learns, `move_old` in another trainer must not close it
    was_too_short = False  # whether the time of the latest `learn` call ended before the run's first gradient step

    def __init__(
        self,
        env: Any,
        algo: str | type[Algorithm] | None = None,
        *,
        out: str | Path | None = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
        trust: bool = False,
        move_old: bool = False,
        **settings: Any,
    ) -> None:
        if env is None:
            raise InputError("Name an env to train on.")
        settings = settings if algo is None else {"algo": algo, **settings}
        given = Config.parse({"env": env, **self._take_settings(settings, None, trust)})
        forget_edited_files()
        given.check_collector()
        folder = None if out is None else RunFolder(out)
        if folder and not move_old:
            folder_claim.check_vacant(folder)
        if (parent := load_parent(given, trust)) is not None:
            given = with_parents_settings(given, parent)
        given = with_env_kwargs(given)  # only now, since the parent's memory decides the preset
        with ExitStack() as resources, ExitStack() as starting:
            is_moving = folder is not None and move_old and folder.holds_a_run()
            if folder and is_moving:
                starting.enter_context(folder_claim.take_over(folder, self, resources))
            starting.enter_context(self._watch_over(given))
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            if folder and not is_moving:
                folder_claim.claim(folder, self, resources)
                folder_claim.check_vacant(folder)
            self._start_from(None, folder)
            if self._records:
                self._records.note_provenance(settings, is_resumed=False)
            self.progress.has_chosen_horizon = given.total_steps is not None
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
        """Continue a run from its newest undamaged checkpoint.

        Args:
            run: Its folder.
            env: The simulator, if it was a lambda or an instance, or to continue on another one.
            trust: Use the code, files and addresses that someone else's run names.
            callbacks: Instances of `corral.Callback`. A run does not store them.
            verbose: Show the plan and the progress bar.
            settings: Values that replace the stored ones.
        """
        folder, changes = RunFolder(run), settings if env is None else {**settings, "env": env}
        self = cls.__new__(cls)
        forget_edited_files()
        given = resuming.read_settings(folder, self._take_settings(changes, folder, trust), trust)
        with ExitStack() as resources, self._watch_over(given):
            folder_claim.claim(folder, self, resources)
            if checkpoint := resuming.read_checkpoint(folder):
                given, checkpoint = resumed_learner(given, checkpoint, settings, folder)
            parent = None if checkpoint else load_parent(given, trust)
            self._assemble(given, parent, folder, callbacks, verbose, resources)
            if checkpoint:
                set_stored_attributes(self.envs, checkpoint, self.policy.env, None if trust else folder.path)
            self._start_from(checkpoint, folder)
            if self._records:
                self._records.note_provenance(settings, is_resumed=True)
            if "total_steps" in settings:
                self.progress.has_chosen_horizon = given.total_steps is not None
            self._resources = resources.pop_all()
        return self

    def _watch_over(self, given: Config) -> AbstractContextManager[None]:
        self._watchdog = Watchdog(name_of(given.env), given.step_timeout, given.backend != "process")
        self._watchdog.way_on = functools.partial(way_on, given, None)
        return self._watchdog.watching(given.time_limit or given.total_time)

    def _take_settings(self, settings: dict[str, Any], resumed: RunFolder | None, trust: bool) -> dict[str, Any]:
        """Return the settings that belong to `Config`. A subclass removes and keeps its own."""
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
        """Open the envs, and build the agent, the evaluator and the callbacks. It writes nothing."""
        resources.enter_context(self._watchdog.keeping_guard())  # or each short `learn` call would start a process
        given = given.with_absolute_algorithm()
        if given.algo != AUTO:
            given.check_algorithm()
        if given.kernels:
            start_compiling()
        device = choose_device(given.device)
        own = checked_callbacks(callbacks)
        footprint.check_settings_fit(given)
        footprint.check_evaluation_fits(given.eval_episodes)
        self._first_choice = FirstChoice(given, device) if given.algo == AUTO else None
        if self._first_choice:
            resources.callback(self._first_choice.close)
            self._agent = self._first_choice.start()
        else:
            self._agent = new_agent(given, resources.enter_context(open_training_envs(given)), device, parent)
        record_recipe(
            self.policy, self.config, fingerprint(self._agent.envs, given.env, given.wrappers, given.eval_env)
        )
        self._evaluator = self._new_evaluator()
        resources.callback(self._evaluator.close)
        built_in = built_in_callbacks(self._agent, folder, lambda path: self._emit("on_video", path))
        self._callbacks = [*([Display(lambda: self._diagnosis)] if verbose else []), *built_in, *own]
        self._verbose = verbose
        self._built_in_callbacks = built_in
        self._has_own_callbacks, self._closed = bool(own), False
        self._watches_updates = any(overrides(callback, "on_update") for callback in own)
        self.out = folder.path if folder else None

    def _start_from(self, checkpoint: Checkpoint | None, folder: RunFolder | None) -> None:
        """Restore the checkpoint, if there is one, and open the logs. Nothing before this writes to the folder."""
        has_other_env = checkpoint is not None and env_changes.has_other_env(checkpoint, self.policy)
        if checkpoint and folder:
            env_changes.check_key_order_of_run(folder, self.policy)
            if edited := env_changes.edited_since(checkpoint.header, self.policy):
                notice(f"The simulator has changed since the checkpoint: {', '.join(edited[:5])} was edited.")
            if has_other_env:
                agent_state.check_fits(self._agent, checkpoint)
                env_changes.set_replay_aside(checkpoint, folder)
            agent_state.restore(self._agent, checkpoint)
        self.progress = Progress.from_data(checkpoint.header) if checkpoint else Progress()
        if has_other_env:
            self.progress.forget_env()
        if self._first_choice:
            self.progress.auto = self._first_choice.state
        self._records = Records(folder, self._agent, self.progress, checkpoint) if folder else None
        if self._records:
            self._watchdog.save = self._records.rescue_while_stuck
            self._watchdog.way_on = functools.partial(way_on, self.config, self._records)
        self._is_busy = False
        has_listeners = any(not isinstance(callback, Display) for callback in self._callbacks)
        evaluations = PeriodicEvaluation(self._evaluator, self.progress, self._records, has_listeners)
        self._diagnosis = Diagnosis(evaluations, is_wanted=self._verbose or folder is not None)
        self._loop = Loop(self._agent, self._diagnosis, self.progress, self._records, self._emit)
        self._loop.pauses_after_each_update = self._watches_updates

    def _use_agent(self, agent: Agent) -> None:
        """Put another learner in the place of the one in training."""
        former = self._agent
        record_recipe(agent.policy, agent.config, former.policy.simulator)
        if agent.envs is not former.envs:
            self._evaluator.close()  # the number of its envs follows that of the training envs
        self._agent = self._evaluator.agent = agent
        self._loop.use_agent(agent)
        for callback in self._built_in_callbacks:
            if hasattr(callback, "agent"):
                callback.agent = agent
        if self._records:
            self._records.agent = agent
            self._records.write_config()
        former.release()

    def _prepare_auto(self, steps: float, budget: TimeBudget) -> None:
        """Choose a learner, if that has waited for a budget, and let the loop try others."""
        if self._first_choice and self._first_choice.is_pending:
            with self._watchdog.watching(budget.left):
                self._use_agent(self._first_choice.choose(steps, budget.seconds, self._agent))
        if (auto := self.progress.auto) and (auto.survey or auto.events) and not self._loop.trials:
            self._loop.trials = Trials(lambda: self._agent, self.progress, self._records, self._use_agent)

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
        if self._first_choice and self._first_choice.may_reopen_envs and not self._closed:
            with self._watchdog.watching():  # what the user does to them must last, so their number is settled now
                self._use_agent(self._first_choice.scout(keeps_envs=True))
        return self._agent.envs

    @property
    def steps(self) -> int:
        """The env steps that the run has trained on, over all its resumes."""
        return self.progress.steps

    @property
    def stop_reason(self) -> str | None:
        """Why the latest `learn` call ended early, if it did."""
        return self._loop.stop_reason

    @property
    def plan(self) -> str:
        """What the run prints before it starts: its env, spaces, network, algorithm and back end."""
        rows = [
            *(self._last_plan if self._closed else describe_run(self._agent)),
            *(self.progress.auto.describe() if self.progress.auto else ()),
            *([("folder", str(self.out))] if self.out else []),
        ]
        return scrubbed("\n".join(f"{label:<13} {text}" for label, text in rows))

    def learn(self, steps: int | float | None = None, *, time: float | str | TimeBudget | None = None) -> Self:
        """Train for more steps or more time. With neither, for the setting `total_time`. Cloning alone needs neither.

        Ctrl-C, SIGTERM and SIGHUP save a checkpoint, and then raise KeyboardInterrupt or SystemExit.

        Args:
            steps: Env steps, which are rounded up to whole rollouts.
            time: Seconds, or text such as `5m`. Without `steps` the call uses all of it, evaluation included, and
                schedules follow the clock. With them it is a cap.
        """
        self._check_open()
        if only_clones := not self.config.algorithm.learns_from_envs:  # it ends by itself, so a time is only a cap
            time = self.config.total_time if time is None else time
            steps = default_steps(self.config) if self._agent.algorithm.wants_cloning and steps != 0 else 0
        budget = budget_for(steps, time, self.config)
        self.was_too_short = False
        if steps != 0:
            self._prepare_auto(math.inf if steps is None else steps, budget)
        self._loop.set_goal(None if steps is None else math.ceil(steps), budget)
        if steps != 0 and stretch_horizon(self._agent, self.progress) and self._records:
            self._records.write_config()
        horizon = self.config.total_steps or 0
        if 0 < horizon <= self.steps + (idle := self._agent.algorithm.idle_steps()) and steps and steps <= idle:
            notice(f"These steps will change no weight: learning_starts holds updates back for the next {idle:,}.")

        with (
            deferring_signals(self._loop.interrupt, self._loop.in_simulator),
            single_threaded_blas(),
            ExitStack() as ending,
        ):
            self._is_busy = True
            ending.callback(setattr, self, "_is_busy", False)
            for callback in self._callbacks:
                callback.on_start(self)
                ending.callback(callback.on_end, self)
            self._agent.follow_network_changes()
            require_attributes(self._agent.envs.engine)
            self._loop.run(self._watchdog)
        if not only_clones and self.stop_reason == ("time limit" if budget.is_cap else None):
            self.was_too_short = not self._agent.algorithm.gradient_steps
            say_if_too_short(self._agent, self.progress)
        return self

    def stop(self, reason: str = "asked to") -> None:
        """End the running `learn` call after this update."""
        self._loop.stop(reason)

    def evaluate(self, episodes: int | None = None, deterministic: bool | None = None) -> Evaluation:
        """Score the current policy on the evaluation envs. Training is not affected.

        Args:
            episodes: How many to play. By default `eval_episodes`.
            deterministic: Take the most likely actions, and not sampled ones. By default `eval_deterministic`.
        """
        self._check_open()
        episodes = self.config.eval_episodes if episodes is None else episodes
        deterministic = self.config.eval_deterministic if deterministic is None else deterministic
        with self._watchdog.watching():
            return noting_cuts(self._evaluator.run(episodes, deterministic))

    def diagnose(self) -> Verdict:
        """Whether the run has learned, and what may have held it back. It plays whatever episodes that still needs."""
        self._check_open()
        with self._watchdog.watching():
            return self._diagnosis.verdict(lambda: None)

    def record(self, name: str, value: float) -> None:
        """Put a value of your own in the next row of every log. Until then, a later one of that name replaces it."""
        self._check_open()
        self.progress.recorded[checked_name(name)] = checked_number(name, value)

    def collect(self, steps: int) -> Experience:
        """At least that many steps of the current policy's experience, with no update. They do not count."""
        self._check_open()
        if not 1 <= steps < math.inf:
            raise InputError(f"collect takes a positive number of steps, not {steps!r}.")
        require_attributes(self.envs.engine)
        with self._watchdog.watching():
            return self._agent.record(math.ceil(steps / self.envs.num_envs))

    def save(self, path: str | Path | None = None) -> Path:
        """Write a checkpoint to the run folder or, given a path, one policy file. Returns the file."""
        if path is not None:
            remember(stored_config.to_data(self.config))  # so that the file counts as this user's own
            write_policy(Path(path).expanduser(), self.policy)
            return Path(path).expanduser()
        self._check_open()
        if not self._records:
            raise InputError("A checkpoint needs a run folder: pass out= to Trainer, or a file's path to save.")
        return self._records.save()

    def _emit(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)
        if self._has_own_callbacks and hook != "on_close":  # they may have changed the network
            self._agent.follow_network_changes()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This trainer is closed. Continue its run with Trainer.resume.")

    def close(self) -> None:
        """End the simulators, and let go of the folder and of the memory that training took. `policy` stays usable."""
        if self._closed:
            return
        with ExitStack() as closing:
            closing.callback(self._agent.release)
            closing.callback(self._close_resources)
            closing.callback(self._emit, "on_close")
            closing.callback(setattr, self, "_closed", True)
            self._last_plan = describe_run(self._agent)
            if self.progress.recorded:
                self._loop.log(self.progress.metrics(self.config.info_keywords))
            if self.out and self._diagnosis.is_behind:
                self._diagnosis.conclude(None)

    def _close_resources(self) -> None:
        if not self._watchdog.was_stuck:
            self._resources.close()
            return
        # The simulator may hang in `close` too. That error is dropped, since the one about the first hang says more.
        with suppress(SimulatorError), self._watchdog.watching(0, _SECONDS_TO_CLOSE):
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
