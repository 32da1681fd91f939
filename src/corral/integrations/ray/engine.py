"""The engines of all Ray workers as one, so that their envs take the same calls as local ones."""

import itertools
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle
import numpy as np

from corral.core.errors import InputError
from corral.core.seeding import Stream, derive_seeds
from corral.core.spaces import Array, Layout
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.block import Info, InfoWanted, Seeds, State
from corral.envs.engine.buffers import Episode, StepBuffers, allocate_buffers, select_rows
from corral.envs.engine.envs import Envs
from corral.envs.engine.faults import name_envs
from corral.envs.engine.infos import join_infos
from corral.envs.engine.options import EnvCountError
from corral.envs.engine.placement import Placement
from corral.integrations.ray.cluster import Cluster, counted
from corral.integrations.ray.shipping import Opener, Parcel
from corral.integrations.ray.workers import RayWorkers
from corral.runs.ray_settings import RaySettings

Request = tuple[str, tuple[Any, ...]]  # a sampler's method, and its arguments


class RayEngine(BaseEngine):
    def __init__(self, settings: RaySettings, options: Mapping[str, Any], opener: Opener, default_count: int) -> None:
        """Start the workers, and wait until their envs are open.

        Args:
            settings: The cluster, and how many workers to start on it.
            options: Those of `make`, with `n_envs` for all workers together, and the policy's algorithm and encoder.
            opener: Opens a worker's envs from those options.
            default_count: How many envs to open without `n_envs`. It is rounded up to a multiple of the workers.
        """
        super().__init__(may_restart=True)
        workers, asked = settings.ray_workers, options.get("n_envs")
        if isinstance(options["env"], list | tuple):
            if asked not in (None, len(options["env"])):
                raise EnvCountError("the list of envs", asked, len(options["env"]))
            asked = len(options["env"])
        if asked and asked < workers:
            raise InputError(f"n_envs counts the envs of all workers, so {asked} is too few for ray_workers={workers}.")
        total = asked or -(-default_count // workers) * workers
        self._counts = [len(rows) for rows in Placement(workers, False).shares(total)]
        self._opener, self._is_exact, self._seed = opener, bool(asked), options["seed"]
        self.shares: list[range] = []
        self.policy_request: Request | None = None  # how a sampler gets its policy
        self.finished = []
        parcel = Parcel.pack(options, False)  # a mistake here should not wait for Ray to start
        with ExitStack() as resources:
            cluster = resources.enter_context(Cluster.using(settings))
            parcel = parcel if cluster.is_local else Parcel.pack(options, settings.ray_files)
            self._parcel = cluster.ray.put(parcel)
            self.ray_workers = RayWorkers(cluster, settings, options["env"], self._opening)
            resources.callback(self.ray_workers.close)
            name, description, plan, counts, self._groups = _agreed(self.ray_workers.start())
            self._resources = resources.pop_all()

        self._counts = counts
        self.shares = [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(counts)])]
        self.count = sum(counts)
        self.buffers = allocate_buffers(
            Layout(description.observation_space), Layout(description.action_space), self.count
        )
        self.name, self.description = name, description
        each = " or ".join(map(str, sorted(set(counts)))) + (" envs" if max(counts) > 1 else " env")
        sent = f"; {counted(len(parcel.files), 'file')} sent" if parcel.files else ""
        self._plan = [
            f"{counted(workers, 'worker')} on {cluster} with {each} each{sent}",
            f"on each worker, {plan[0]}",
            *plan[1:],
        ]

    def _opening(self, worker: int) -> tuple[Any, ...]:
        generation, requests = self.ray_workers.openings, [self.policy_request] if self.policy_request else []
        if self.shares:  # a replacement
            rows = self.shares[worker]
            for name, values in self._attributes_of(rows):
                requests += [("set_attr", (name, {env - rows.start: value for env, value in values.items()}))]
            for envs, level in self._levels_of(rows):
                requests += [("on_envs", ([env - rows.start for env in envs], *level))]
            seeds = derive_seeds(self._seed, Stream.RAY_WORKERS, rows.stop, 2 * generation + 1)[rows.start :]
            requests += [("start_afresh", (seeds,))]
        # For simulators that are seeded when they are built.
        seed = derive_seeds(self._seed, Stream.RAY_WORKERS, worker + 1, 2 * generation)[-1]
        pickled = cloudpickle.dumps(requests)  # they may hold objects of classes that only opening the envs imports
        rows = range(sum(self._counts[:worker]), sum(self._counts[: worker + 1]))
        self.ray_workers.first_envs[worker] = rows.start
        constructor_seeds = derive_seeds(self._seed, Stream.TRAINING_ENVS, rows.stop)[rows.start :]
        return self._parcel, self._opener, rows, self._is_exact, seed, constructor_seeds, pickled

    def as_envs(self) -> Envs:
        """The workers end with these envs. The engine is in a reference cycle, so it would be collected late."""
        envs = Envs(self)
        weakref.finalize(envs, self.close)
        return envs

    @property
    def plan(self) -> list[str]:
        return self._plan

    @property
    def groups(self) -> int:
        return self._groups

    @property
    def restarts(self) -> int:
        return self.ray_workers.losses.total() + self._restarts

    def waiting_for(self) -> str:
        worker = min(list(self.ray_workers.waiting.values()), default=None)
        return self.name if worker is None else f"{name_envs(self.name, self.shares[worker])} on Ray worker {worker}"

    def add_episodes(self, answers: Mapping[int, tuple[list[Episode], int]]) -> None:
        """Take each worker's episodes and restart count. The lists are interleaved, to keep them in order of time."""
        placed = []
        for worker, (episodes, restarts) in answers.items():
            self._restarts += restarts
            first = self.shares[worker].start
            placed += [(n / len(episodes), one._replace(env=first + one.env)) for n, one in enumerate(episodes, 1)]
        self.finished += [episode for _, episode in sorted(placed, key=lambda pair: pair[0])]

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Info:
        parts = {worker: slice(rows.start, rows.stop) for worker, rows in enumerate(self.shares)}
        arguments = {w: (seeds[part], options, mask[part], with_info) for w, part in parts.items() if mask[part].any()}
        return self._absorb(self.ray_workers.ask("reset", arguments))

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Info:
        before = self.ray_workers.losses.copy()
        requests = {
            worker: (select_rows(self.buffers, rows).actions, with_info, None if hold is None else hold[rows])
            for worker, rows in enumerate(self.shares)
        }
        info = self._absorb(self.ray_workers.ask("step", requests))
        for worker in self.ray_workers.losses - before:
            self._mark_lost(self.shares[worker])
        return info

    def _absorb(self, answers: Mapping[int, tuple[StepBuffers, Info, tuple[list[Episode], int]]]) -> Info:
        for worker, (buffers, _, _) in answers.items():
            for name, target in vars(select_rows(self.buffers, self.shares[worker])).items():
                source = getattr(buffers, name)
                for ours, theirs in (
                    zip(target, source, strict=True) if isinstance(target, list) else [(target, source)]
                ):
                    ours[...] = theirs
        self.add_episodes({worker: answer[2] for worker, answer in answers.items()})
        return join_infos([answers[w][1] if w in answers else {} for w in self.ray_workers.workers], self._counts)

    def _by_worker(self, indices: Any) -> dict[int, list[int]]:
        """The chosen envs of each worker that has some."""
        chosen: dict[int, list[int]] = {}
        stops = [rows.stop for rows in self.shares]
        for index in dict.fromkeys(indices):
            chosen.setdefault(int(np.searchsorted(stops, index, "right")), []).append(index)
        return chosen

    def on_envs(self, indices: list[int], method: str, *arguments: Any) -> tuple[Any, ...]:
        chosen = self._by_worker(indices)
        requests = {w: ([i - self.shares[w].start for i in own], method, *arguments) for w, own in chosen.items()}
        answers = self.ray_workers.ask("on_envs", requests)
        results = {i: x for worker, own in chosen.items() for i, x in zip(own, answers[worker], strict=True)}
        return tuple(results[index] for index in indices)

    def _set_attr(self, name: str, values: dict[int, Any]) -> None:
        chosen = self._by_worker(values).items()
        self.ray_workers.ask(
            "set_attr", {w: (name, {i - self.shares[w].start: values[i] for i in own}) for w, own in chosen}
        )

    def get_state(self) -> State | None:
        states = self.ray_workers.try_asking("get_state")
        if states is None or any(state is None for state in states):
            return None
        return self.joined(states)

    def set_state(self, state: State) -> None:
        self.ray_workers.ask("set_state", self.split(state))

    def close(self) -> None:
        self._resources.close()

    def joined(self, states: list[State]) -> State:
        return {f"{worker}/{key}": array for worker, state in enumerate(states) for key, array in state.items()}

    def split(self, state: State) -> dict[int, tuple[State]]:
        parts: dict[int, tuple[State]] = {worker: ({},) for worker in self.ray_workers.workers}
        for name, array in state.items():
            worker, _, key = name.partition("/")
            if not worker.isdecimal() or int(worker) not in parts:
                raise InputError(f"The saved state is not that of {len(parts)} Ray workers.")
            parts[int(worker)][0][key] = array
        return parts


def _agreed(answers: list[Any]) -> tuple[str, Any, list[str], list[int], int]:
    name, description, plan, *_ = answers[0]
    for worker, (_, other, *_) in enumerate(answers):
        if (other.observation_space, other.action_space) != (description.observation_space, description.action_space):
            raise InputError(f"{name} has other spaces on Ray worker {worker} than on worker 0.")
    return name, description, plan, [answer[3] for answer in answers], sum(answer[4] for answer in answers)
