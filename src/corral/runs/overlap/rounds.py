"""The order of stepping and learning: in turn, or side by side.

Side by side, a round collects rollout k on the training thread while the learner thread learns from rollout k - 1. It
ends when both have ended. The weights that act are those from the start of the round, whichever is faster, so a seed
still fixes the run. Between rounds no update runs, so callbacks and evaluations need to know nothing of this.

Once the update has ended, the weights of rollout k + 1 are known. Envs that are done with rollout k may then begin it.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from corral.algorithms.base import Algorithm, Groups, Metrics
from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.data import pacing
from corral.data.actors import choose_actor
from corral.data.collector import Collector
from corral.data.head_start import HeadStart
from corral.data.local import LocalCollector
from corral.data.rollout import Frames, Rollout
from corral.data.step_infos import join_infos, split_infos
from corral.kernels.array_jobs import assignment
from corral.kernels.sequences import CallSequence
from corral.nn.policy import Policy
from corral.runs.config import Config
from corral.runs.overlap.acting_copy import ActingCopy
from corral.runs.overlap.learner_thread import LearnerThread
from corral.runs.overlap.trial import OverlapTrial, OverlapVerdict

# The first updates take turns with stepping under any setting. They move the policy most, and `auto` times them.
_LEAST_UPDATES_IN_TURN, _LEAST_STEPS_IN_TURN = 4, 32


class Rounds:
    """A round is a `fill` between the two `_collection` methods, `wait_for_update` even if that failed, and `update`.

    Args:
        config: The run's settings.
        algorithm: Learns from its own rollout.
        collector: Fills `rollout`.
        lock: Held while the run's state changes.
        learn: Runs the algorithm's update, given the fraction of the schedules and whether older weights acted.
        act_with: Makes the collector act with another policy.
    """

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        collector: Collector,
        lock: AbstractContextManager[Any],
        learn: Callable[[float, bool], Metrics],
        act_with: Callable[[Policy], None],
    ) -> None:
        self.algorithm, self.collector, self.lock = algorithm, collector, lock
        self.learn, self.act_with = learn, act_with
        self.rollout: Rollout = algorithm.rollout
        is_on_ray, device = config.collector == "ray", algorithm.policy.device
        self._acting_device = torch.device("cpu") if is_on_ray else device
        self.overlaps = True if config.ray_overlap else None if config.overlap == "auto" else config.overlap
        if self.overlaps and config.cuda_graphs and self._acting_device.type == "cuda":
            raise InputError("overlap cannot be used with cuda_graphs, which cannot be recorded while an update runs.")
        self.trial: OverlapTrial | None = None
        if self.overlaps is None and algorithm.suits_overlap and self._acting_device.type == "cpu":
            remote_workers, step_wait = config.ray_workers if is_on_ray else 0, collector.envs.engine.step_wait
            self.trial = OverlapTrial(self.rollout.steps, self.rollout.envs, remote_workers, step_wait)
        self.reason = ""  # for the verdict
        self.is_consistent = True  # false from a failure in the middle of an overlapped update, until the next one
        self.allows_head_start = True
        self._fast_paths = config.kernels, config.cuda_graphs
        self._is_learning = False  # on the learner thread
        self._updates_in_turn = 0
        self._first_overlapped = max(_LEAST_UPDATES_IN_TURN, math.ceil(_LEAST_STEPS_IN_TURN / self.rollout.steps))
        self._is_pending = False  # whether the algorithm's rollout waits to be learned from
        self._breaks_episodes = False  # after that rollout
        self._acting: ActingCopy | None = None
        self._thread: LearnerThread | None = None
        self._metrics: Metrics = {}

    def before_collection(self, progress: float) -> None:
        """Start the update that is pending, if any, at that fraction of the schedules."""
        if self.trial:
            self.trial.before_collection()
            self._env_seconds = self.collector.env_seconds
        elif self.overlaps and self._updates_in_turn >= self._first_overlapped:
            if self._acting is None:
                self._start_overlapping()
            self.refresh_actor()
            if self._is_pending:
                self._thread, self._is_learning = self._thread or LearnerThread(), True
                self._thread.submit(functools.partial(self._learn_from_pending, progress))
                if self.algorithm.calls_envs:  # or its gradient steps could not begin before the rollout has ended
                    self._thread.answer_calls()

    def after_collection(self) -> None:
        if self.trial:
            tail = early.pace.tail_seconds() if (early := self._early_starter) else 0.0
            self.trial.after_collection(self.collector.env_seconds - self._env_seconds, tail)

    def wait_for_update(self) -> None:
        """Wait for the update that ran meanwhile, if any, and raise its error."""
        if self._thread and self._thread.is_busy:
            try:
                self._metrics = self._thread.result()
            except BaseException:
                self.end_thread()
                self.algorithm.break_episodes()  # the rollout that was collected meanwhile is lost
                raise

    def update(self, progress: float, learns: bool) -> Metrics:
        """Learn from the rollout now or in the next round, or drop it. Returns the metrics of this round's update."""
        metrics, self._metrics = self._metrics, {}
        if not learns:
            self.algorithm.break_episodes()
        elif self._acting:
            self._hand_over()
            self._is_pending = True
            if isinstance(self.collector, LocalCollector):
                self.collector.begin_next_rollout()
        elif self.overlaps or self.trial:
            return self._update_in_turn(progress)
        else:
            return self.learn(progress, False)
        return metrics

    def _update_in_turn(self, progress: float) -> Metrics:
        trial, before = self.trial, self.algorithm.gradient_steps
        metrics = self.learn(progress, False)
        if self.algorithm.gradient_steps > before:
            self._updates_in_turn += 1
            if trial:
                trial.after_update()
        if trial and (trial.envs_are_cheap or (trial.rounds and self._updates_in_turn >= self._first_overlapped)):
            self._follow(OverlapVerdict(False) if trial.envs_are_cheap else trial.verdict())
        return metrics

    def _follow(self, verdict: OverlapVerdict) -> None:
        """Where the clock might choose otherwise in another run, the user must know that the seed is not enough."""
        self.overlaps, self.reason, self.trial = verdict.pays, verdict.reason, None
        if verdict.pays or verdict.is_close:
            choice = f"is now {self.describe()}" if verdict.pays else f"stays off, narrowly: {verdict.reason}"
            setting = f"overlap={str(verdict.pays).lower()}"
            notice(f"Overlap {choice}. That rests on timings, so set {setting} to repeat this run from its seed.")

    def _start_overlapping(self) -> None:
        self.rollout = copy.deepcopy(self.algorithm.rollout)
        pairs = _arrays(self.algorithm.rollout).values(), _arrays(self.rollout).values()
        self._hand_over = CallSequence(job for pair in zip(*pairs, strict=True) for job in assignment(*pair))
        self._acting = ActingCopy(self.algorithm.policy, self._acting_device)
        self.act_with(self._acting.policy)
        self._give_head_start()

    @property
    def _early_starter(self) -> LocalCollector | None:
        """The collector, if its envs are to begin each rollout early once learning overlaps stepping."""
        collector = self.collector
        if not (self.allows_head_start and isinstance(collector, LocalCollector)):
            return None
        return collector if pacing.may_start_early(collector.envs, self.rollout) else None

    def _give_head_start(self) -> None:
        if not (collector := self._early_starter):
            return
        following = ActingCopy(self.algorithm.policy, self._acting_device)

        def take_next_weights() -> bool:
            if self._is_learning:
                return False
            following.refresh()
            return True

        collector.catch_up()
        actor = choose_actor(following.policy, self.rollout.envs, *self._fast_paths)
        collector.head_start = HeadStart(collector.pace, actor, self.rollout, take_next_weights)

    def _learn_from_pending(self, progress: float) -> Metrics:
        """On the learner thread. The watchdog may save the run as soon as it lets go of the lock."""
        with self.lock:
            self._is_pending = self.is_consistent = False
            try:
                metrics = self.learn(progress, True)
            except BaseException as error:
                self.is_consistent = isinstance(error, SimulatorError)  # those come between gradient steps
                self.collector.deadline = -math.inf
                raise
            if self._breaks_episodes:
                self.break_episodes()
            self.is_consistent, self._is_learning = True, False
            return metrics

    def on_training_thread(self, call: Callable[[], Any]) -> Any:
        """Make an update's call to the envs. They are never called from another thread, or during a step."""
        return self._thread.hand_back(call) if self._thread and self._thread.is_current else call()

    def release_envs(self) -> None:
        """An update that calls the envs has done so for now."""
        if self._thread and self._thread.is_current:
            self._thread.release_caller()

    def refresh_actor(self) -> None:
        """Let the collector act with the weights as they are now."""
        if self._acting:
            self._acting.refresh()

    def follow_network_changes(self) -> None:
        """A part of the network has been added, replaced or frozen."""
        if self._acting:
            self._acting = ActingCopy(self.algorithm.policy, self._acting_device)
            self._give_head_start()
        self.act_with(self._acting.policy if self._acting else self.algorithm.policy)

    def break_episodes(self) -> None:
        """The envs are about to take steps that the algorithm will not see."""
        self._breaks_episodes = self._is_pending
        if not self._is_pending:
            self.algorithm.break_episodes()

    def end_thread(self) -> None:
        """The next overlapped round starts a new one."""
        if self._thread:
            self._thread.close()
            self._thread, self._is_learning = None, False

    def describe(self) -> str:
        """The plan's line. It is empty where stepping and learning take turns."""
        if self.trial and not self.collector.envs.engine.description.is_known:  # a library's envs seldom are
            return "auto: on if the first updates show that the envs are slow enough"
        line = "on: learns while the envs step, with a lag of one update" if self.overlaps else ""
        if line and self._early_starter:
            line += ", and envs that finish a rollout early begin the next"
        return f"{line}; {self.reason}" if line and self.reason else line

    def state(self) -> tuple[dict[str, Any], Groups]:
        header = {"overlap": {"updates_in_turn": self._updates_in_turn, "breaks_episodes": self._breaks_episodes}}
        if not self._is_pending:
            return header, {}
        arrays = _arrays(self.algorithm.rollout).items()
        pending = {name: join_infos(array.ravel()) if array.dtype == object else array for name, array in arrays}
        return header, {"pending_rollout": pending}

    def restore(self, header: Mapping[str, Any], groups: Groups, has_same_envs: bool) -> None:
        """Call it last. A pending rollout that no longer fits the settings or the envs is dropped."""
        saved = header.get("overlap", {})
        self._updates_in_turn = saved.get("updates_in_turn", 0)
        if "pending_rollout" not in groups:
            return
        pending, arrays = dict(groups["pending_rollout"]), _arrays(self.algorithm.rollout)
        if "infos" in pending:
            pending["infos"] = split_infos(pending["infos"]).reshape(pending["valid"].shape)
        if self.overlaps and has_same_envs and _shapes(pending) == _shapes(arrays):
            for name, array in arrays.items():
                array[...] = pending[name]
            self._is_pending, self._breaks_episodes = True, saved["breaks_episodes"]
        else:
            self.algorithm.break_episodes()


def _arrays(frames: Frames, prefix: str = "") -> dict[str, Array]:
    """All that a rollout holds, by name. Checkpoints store these names."""
    members = vars(frames) | {f"frames_{index}": part for index, part in enumerate(frames.frames)}
    found = {prefix + name: part for name, part in members.items() if isinstance(part, np.ndarray) and part.size}
    return found | (_arrays(frames.finals, "final_") if isinstance(frames, Rollout) and frames.finals else {})


def _shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
