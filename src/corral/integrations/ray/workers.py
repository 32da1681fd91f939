"""The workers as Ray actors: starts them, asks them, and replaces those that are lost."""

import os
import pickle
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from corral.core.cores import worker_environment
from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.envs.locate import anchor, locate_env
from corral.integrations.ray.actor import VERSION, Failure, SamplerActor
from corral.integrations.ray.cluster import Cluster
from corral.runs.ray_settings import RaySettings

Arguments = Mapping[int, tuple[Any, ...]]  # by worker
_POLL_SECONDS = 0.2
_STARTING_SECONDS = 120.0  # with no new worker in this long, the rest are not coming
_REPLACING_SECONDS = 10.0  # after this, another worker's actor takes on a lost worker's envs
_CLOSING_SECONDS = 10.0
_MAX_LOSSES = 3  # of one worker during one request
_LOST = object()


@dataclass
class PendingCalls:
    """A request that is under way."""

    method: str
    arguments: Arguments
    tickets: dict[int, tuple[Any, Any]]  # the actor that was asked, and its promise


def _renumbered(message: str, first: int) -> str:
    """A worker counts its envs from 0."""
    pattern = r"(?<=\(env )\d+(?=\))|(?<=\(envs )\d+|(?<=\d to )\d+(?=\) )|(?<=^Env )\d+"
    line, newline, rest = message.partition("\n")
    return re.sub(pattern, lambda number: str(first + int(number[0])), line) + newline + rest


class RayWorkers:
    def __init__(
        self, cluster: Cluster, settings: RaySettings, env: Any, opening: Callable[[int], tuple[Any, ...]]
    ) -> None:
        """Nothing starts until `start` is called.

        Args:
            cluster: The connection to Ray.
            settings: How many workers there are, and what each needs.
            env: The env as the user named it. An answer may need its file to be imported here.
            opening: Gives, for a worker, the arguments that open its sampler in the run's present state.
        """
        self.ray, self.cluster, self.settings, self._opening = cluster.ray, cluster, settings, opening
        self.workers = range(settings.ray_workers)
        self.losses: Counter[int] = Counter()
        self.openings = 0
        self.first_envs: dict[int, int] = {}  # each worker's, as the run counts them
        self._failed_starts: defaultdict[int, list[str]] = defaultdict(list)  # the reasons, by worker
        self._env_name = anchor(env) if isinstance(env, str) else None
        self._sampling: list[Any] = []  # the promises of the latest rollout
        self.waiting: dict[Any, int] = {}  # the workers whose answers the caller is waiting for, by promise
        self._actors: dict[int, Any] = {}
        self._awaited: dict[int, tuple[Any, Any]] = {}  # new actors, and the promise of their first answer
        variables = worker_environment(max(1, int(settings.ray_cpus)))
        if cluster.is_local:  # it was started with a home folder of its own
            variables["HOME"] = os.path.expanduser("~")  # noqa: PTH111 (`Path.home` raises where there is none)
        needs = cluster.needs(settings)
        kind = self.ray.remote(num_cpus=needs["CPU"], num_gpus=needs["GPU"], scheduling_strategy="SPREAD")(SamplerActor)
        self._new_actor: Callable[[], Any] = lambda: kind.remote(variables)

    def start(self) -> list[Any]:
        """Open every worker's envs, and return what each says about them."""
        patience = 0 if self.cluster.is_local else self.settings.ray_wait
        if not patience and (shortfall := self.cluster.shortfall(self.settings)):
            raise InputError(shortfall)
        self._request_actors(self.workers)
        started = progressed = time.monotonic()
        while self._awaited:
            arrived = self._take_arrivals(_POLL_SECONDS)
            for worker, reasons in self._failed_starts.items():
                if len(reasons) >= _MAX_LOSSES:
                    raise SimulatorError(f"Ray worker {worker} failed to start {len(reasons)} times: {reasons[-1]}")
            if arrived:
                progressed = time.monotonic()
            elif patience and time.monotonic() > started + patience and (why := self.cluster.shortfall(self.settings)):
                raise InputError(why)
            elif time.monotonic() > progressed + max(patience, _STARTING_SECONDS):
                raise InputError(
                    f"Ray has started {len(self._actors)} of {len(self.workers)} workers, and no more in "
                    f"{time.monotonic() - progressed:.0f} s. `ray status` shows whether other jobs hold the CPUs or "
                    "GPUs. If not, a node's raylet.err says why its workers do not start."
                )
        return list(self.ask("open", {worker: self._opening(worker) for worker in self.workers}).values())

    def ask(self, method: str, arguments: Arguments) -> dict[int, Any]:
        return self.gather(self.send(method, arguments))

    def send(self, method: str, arguments: Arguments) -> PendingCalls:
        if not self._actors:
            raise InputError("These envs are closed, or all their Ray workers are lost.")
        tickets = {worker: self._ticket(worker, method, own) for worker, own in arguments.items()}
        if method == "sample":
            self._sampling = [promise for _, promise in tickets.values()]
        return PendingCalls(method, arguments, tickets)

    def gather(self, job: PendingCalls, while_waiting: Callable[[], None] = lambda: None) -> dict[int, Any]:
        """Each worker's answer. A worker that is lost is replaced, and its replacement is asked."""
        answers: dict[int, Any] = {}
        tickets, attempts = job.tickets, 0
        while True:
            answers |= self._outcomes(tickets, while_waiting)
            if not (lost := [worker for worker in tickets if answers[worker] is _LOST]):
                return {worker: answers[worker] for worker in job.arguments}
            if (attempts := attempts + 1) >= _MAX_LOSSES:
                raise SimulatorError(
                    f"Ray worker {lost[0]} was lost {attempts} times in a row. "
                    "Its simulator may crash the process, or its node may be out of memory."
                )
            self._replace([tickets[worker][0] for worker in lost], while_waiting)
            tickets = {worker: self._ticket(worker, job.method, job.arguments[worker]) for worker in lost}

    def try_asking(self, method: str) -> list[Any] | None:
        """Every worker's answer, or None if one is lost. It starts nothing, so it suits a run that is ending."""
        with suppress(self.ray.exceptions.RayError):
            if self._actors:
                answers = self._outcomes(self.send(method, dict.fromkeys(self.workers, ())).tickets, lambda: None)
                if not any(answer is _LOST for answer in answers.values()):
                    return [answers[worker] for worker in self.workers]
        return None

    def busy_workers(self) -> list[int]:
        """Those that have not yet answered the request that `gather` is waiting for."""
        if self.waiting:
            pending = self.ray.wait(list(self.waiting), num_returns=len(self.waiting), timeout=0)[1]
            self.waiting = {promise: self.waiting[promise] for promise in pending}
        return list(self.waiting.values())

    def cancel_sampling(self) -> bool:
        """Tell the workers to give up the latest rollout. Returns whether this version of Ray lets them know."""
        # If a call is cancelled before Ray has sent it, the actor waits for it, and holds back all later calls.
        self.ray.wait(self._sampling, num_returns=len(self._sampling), timeout=_POLL_SECONDS)
        for promise in self._sampling:
            self.ray.cancel(promise)
        return hasattr(self.ray.get_runtime_context(), "is_canceled")

    def _ticket(self, worker: int, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        return self._actors[worker], self._actors[worker].run.remote(worker, method, *arguments)

    def _outcomes(self, tickets: Mapping[int, tuple[Any, Any]], while_waiting: Callable[[], None]) -> dict[int, Any]:
        self.waiting = waiting = {promise: worker for worker, (_, promise) in tickets.items()}
        outcomes = {}
        while waiting:
            for promise in self.ray.wait(list(waiting), num_returns=len(waiting), timeout=_POLL_SECONDS)[0]:
                worker = waiting.pop(promise)
                outcomes[worker] = self._read(promise, worker)
            if waiting:
                while_waiting()
        return outcomes

    def _read(self, promise: Any, worker: int) -> Any:
        errors = self.ray.exceptions
        try:
            answer = self.ray.get(promise)
        except errors.RayTaskError as error:  # its arguments or its result would not travel
            raise SimulatorError(f"Ray worker {worker}: {type(error.cause).__name__}: {error.cause}") from None
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError, errors.LocalRayletDiedError):
            return _LOST
        if isinstance(answer, Failure):
            raise answer.kind(f"Ray worker {worker}: {_renumbered(answer.message, self.first_envs.get(worker, 0))}")
        return self._unpickled(answer) if isinstance(answer, bytes) else answer

    def _unpickled(self, answer: bytes) -> Any:
        """The env's code is imported here only if an answer needs it, as it may run on the nodes alone."""
        try:
            return pickle.loads(answer)
        except ImportError as error:
            if not (name := self._env_name):
                raise InputError(f"An env's answer holds an object that cannot be read here: {error}.") from None
        self._env_name = None
        with suppress(InputError):
            locate_env(name)
        return self._unpickled(answer)

    def _request_actors(self, workers: Iterable[int]) -> None:
        for worker in workers:
            actor = self._new_actor()
            self._awaited[worker] = actor, actor.version.remote()

    def _take_arrivals(self, seconds: float) -> list[int]:
        """Give the workers whose new actors have come up to those actors."""
        promises = {promise: worker for worker, (_, promise) in self._awaited.items()}
        arrived = []
        for promise in self.ray.wait(list(promises), num_returns=len(promises), timeout=seconds)[0]:
            worker = promises[promise]
            try:
                version = self.ray.get(promise)
            except self.ray.exceptions.RayError as error:
                if "No module named" in (reason := str(error).strip().splitlines()[-1]):
                    raise InputError(f"A Ray node cannot load Corral: {reason}. Install it on every node.") from None
                died = "worker process has died" in str(error)  # then the last line only says that it never ran
                self._failed_starts[worker].append("its process died. Is memory short?" if died else reason)
                self._request_actors([worker])  # its node may have gone down meanwhile
                continue
            if version != VERSION:
                raise InputError(f"A Ray node has Corral {version}, and this machine has {VERSION}.")
            if worker in self._actors:
                self._actors[worker].release.remote(worker)
            self._actors[worker] = self._awaited.pop(worker)[0]
            arrived.append(worker)
        return arrived

    def _replace(self, dead: list[Any], while_waiting: Callable[[], None]) -> None:
        lost = [worker for worker, actor in self._actors.items() if actor in dead]
        if not lost:  # another request has seen to it
            return
        for worker in lost:
            self.ray.kill(self._actors.pop(worker))
            self.losses[worker] += 1
        self._request_actors(worker for worker in lost if worker not in self._awaited)
        started, moved = time.monotonic(), set(lost)
        try:
            while unplaced := [worker for worker in lost if worker not in self._actors]:
                waited = time.monotonic() - started
                if self._actors and waited > _REPLACING_SECONDS:
                    break
                if waited > max(self.settings.ray_wait, _STARTING_SECONDS):
                    raise SimulatorError(f"Every Ray worker is lost, and none could be replaced in {waited:.0f} s.")
                moved.update(self._take_arrivals(_POLL_SECONDS))
                if not self._actors:  # otherwise the wait is short, and leaves workers that can go on
                    while_waiting()
        except BaseException:
            self.close()
            raise
        for worker in unplaced:
            load = Counter(self._actors.values())
            self._actors[worker] = min(load, key=load.__getitem__)
        for worker in lost:
            fate = "Another worker runs its envs until there is room" if worker in unplaced else "It is replaced"
            notice(f"Ray worker {worker} was lost. {fate}, and its episodes start afresh.")
        self._open(moved)

    def use_new_actors(self) -> None:
        """Move workers that share an actor to their own, where the cluster now has room. Call it between requests."""
        if self._awaited and (arrived := self._take_arrivals(0)):
            notice(f"There is room again for Ray worker {', '.join(map(str, sorted(arrived)))}.")
            self._open(arrived)

    def _open(self, workers: Iterable[int]) -> None:
        """One that is lost again meanwhile shows in the next request."""
        self.openings += 1
        self._outcomes(self.send("open", {worker: self._opening(worker) for worker in workers}).tickets, lambda: None)

    def close(self, seconds: float = _CLOSING_SECONDS) -> None:
        """Let the actors close their envs, and then end them."""
        working, awaited = set(self._actors.values()), [actor for actor, _ in self._awaited.values()]
        self._actors, self._awaited = {}, {}
        if not self.ray.is_initialized():
            return
        with suppress(self.ray.exceptions.RayError):
            self.cancel_sampling()  # or a long rollout would keep the envs from closing
            if working:
                self.ray.wait([actor.close.remote() for actor in working], num_returns=len(working), timeout=seconds)
            for actor in (*working, *awaited):
                self.ray.kill(actor)
