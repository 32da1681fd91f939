"""A block that is one natively batched env, converted to same-step resets from whatever rule it has."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.engine.block import NUMBERS, Block, Info, InfoWanted, Report, Seeds, State
from corral.envs.engine.buffers import StepBuffers
from corral.envs.engine.building import build_env, generators_for, reach_of_copy
from corral.envs.engine.endings import (
    FINAL_OBSERVATION_KEYS,
    metrics_by_row,
    same_step_info,
    store_final_observations,
    without_final_observations,
)
from corral.envs.engine.faults import UnusableError, close_simulator, discard, fault_from
from corral.envs.engine.info_totals import BatchTotals
from corral.envs.engine.infos import GAME_RETURN, STEP_INFO, snapshot
from corral.envs.engine.members import members_of
from corral.envs.engine.reset_rules import declared_rule, has_masked_reset
from corral.envs.engine.rule_inference import RuleInference
from corral.envs.engine.simulator_state import restore_simulator, save_simulator
from corral.envs.engine.sources import Description, Source
from corral.envs.engine.values import as_array, checked_leaves
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain


class BatchedBlock(Block):
    """The source may add to Gymnasium's interface; `corral.envs.adapters.contract` lists what is looked for."""

    def __init__(self, source: Source, description: Description, rows: range, buffers: StepBuffers, env: Any) -> None:
        super().__init__(source, description, rows)
        self.env = env
        self._buffers = buffers
        self._generators = generators_for(source, reach_of_copy(source, env), 0)
        self._draws = bool(self._generators)
        self.known_rule = source.autoreset or declared_rule(env)
        self._rule = self.known_rule or "same_step"
        self._inference = None if self.known_rule else RuleInference(buffers)
        self._masked_reset = has_masked_reset(env, self._rule)
        self._whole_games = description.whole_games
        self._in_place = hasattr(type(env), "step_into")
        self._filler = np.zeros(len(rows), bool)  # rows that a next-step source resets in its next step
        self._totals = BatchTotals(len(rows))
        self._wants_float64: bool | None = None  # unknown until a step has worked
        self._takes_seed_lists = True

    @contextlib.contextmanager
    def calling(self, call: str) -> Iterator[None]:
        """Give the env its global generators, and name `call` in any error."""
        try:
            with self._generators:
                yield
        except BaseException as error:
            raise fault_from(error, self.source.name, self.rows, call) from error

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Report | None:
        if not self._draws:
            return self._step(with_info, hold)
        with self._generators:
            return self._step(with_info, hold)

    def _step(self, with_info: InfoWanted, hold: Array | None) -> Report | None:
        try:
            if (with_info and with_info != NUMBERS) or not self._in_place:
                return self._step_by_gymnasium(with_info, hold)
            if (columns := self.env.step_into(self._buffers)) is None:
                return None
            ended = (self._buffers.terminated | self._buffers.truncated).nonzero()[0].tolist()
            numbers = {row: {key: column.item(row) for key, column in columns.items()} for row in ended}
            return Report({row: {k: float(v) for k, v in n.items() if v == v} for row, n in numbers.items()})
        except BaseException as error:
            return Report(faults=[fault_from(error, self.source.name, self.rows, "step()")])

    def _step_by_gymnasium(self, with_info: InfoWanted, hold: Array | None) -> Report | None:
        observations, rewards, terminated, truncated, info = self._send_actions()
        self._store(observations)
        return self.conclude_step(rewards, terminated, truncated, info, with_info, hold)

    def conclude_step(
        self,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info: Info,
        with_info: InfoWanted = False,
        hold: Array | None = None,
    ) -> Report | None:
        """Take in all that a step returned but its observations."""
        buffers = self._buffers
        buffers.rewards[:] = as_array(rewards)
        buffers.terminated[:], buffers.truncated[:] = as_array(terminated), as_array(truncated)
        buffers.has_final.fill(True)
        inference = self._inference if self._inference and not self._inference.is_settled else None
        if inference:
            self._filler = inference.after_step(any(key in info for key in FINAL_OBSERVATION_KEYS))
            self._adopt_rule(inference.rule)
        skipped = self._filler if hold is None else self._filler | hold
        np.logical_not(skipped, out=buffers.valid)
        if np.count_nonzero(skipped):
            buffers.rewards[skipped] = buffers.terminated[skipped] = buffers.truncated[skipped] = 0
        ended = buffers.terminated | buffers.truncated
        numbers = self._totals.add(info, buffers.valid, ended) if info and not self._in_place else {}
        if not (with_info or np.count_nonzero(ended) or (inference and self._rule == "disabled")):
            self._filler = ended
            return None

        report = Report(metrics_by_row(info, ended, self._whole_games))
        if self._totals.columns:
            self._add_summaries(report, ended)
        if self._rule == "same_step" and not (inference and ended.any() and inference.shows_final(ended)):
            store_final_observations(buffers, self.observation_layout, info, ended)
        else:
            for final, latest in zip(buffers.final_observations, buffers.observations, strict=True):
                final[ended] = latest[ended]
        restart_info = None
        # A batch steps as one, so rows that were to be held have moved, and must start again.
        restart = skipped if self._rule == "same_step" else skipped | ended
        if with_info == NUMBERS:
            report.info, with_info = snapshot(numbers), False
        info = without_final_observations(info) if with_info else {}
        self._filler = ended & (self._rule == "next_step" and not self._masked_reset)
        if self._masked_reset and restart.any():
            restart_info = self._reset_rows(None, {"reset_mask": restart.copy()}, restart)
        if with_info:
            report.info = same_step_info(info, ended, restart, restart_info)
        return report

    def _add_summaries(self, report: Report, ended: Array) -> None:
        for row in ended.nonzero()[0].tolist():
            metrics = report.metrics.setdefault(row, {})
            if GAME_RETURN in metrics or not self._whole_games:
                metrics[STEP_INFO] = self._totals.summary(row)
                self._totals.clear(row)

    def _adopt_rule(self, rule: str) -> None:
        self._rule = rule
        self._masked_reset = has_masked_reset(self.env, rule)

    def _send_actions(self) -> Any:
        def send(widen: bool) -> Any:
            leaves = self._buffers.actions
            copies = [a.astype(np.float64) if widen and a.dtype.kind == "f" else a.copy() for a in leaves]
            return self.env.step(self.action_layout.unflatten(copies))

        if self._wants_float64 is not None:
            return send(self._wants_float64)
        try:
            result, self._wants_float64 = send(False), False
        except TypeError:  # native bindings that declare float32 and take only float64
            if not any(leaf.dtype == np.float32 for leaf in self.action_layout.leaves):
                raise
            result, self._wants_float64 = send(True), True
        return result

    def _store(self, observations: Any, mask: Array | None = None) -> None:
        leaves = checked_leaves(self.observation_layout, observations, len(self.rows), rows=mask)
        for target, leaf in zip(self._buffers.observations, leaves, strict=True):
            if mask is None:
                target[...] = leaf
            else:
                target[mask] = leaf[mask]

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Report:
        options = copy.copy(options)
        if not mask.all():
            if not (self._masked_reset or has_masked_reset(wrapper_chain(self.env)[-1], self._rule)):
                raise InputError(f"{self.source.name} can only reset all of its envs at once.")
            options = {**(options or {}), "reset_mask": mask.copy()}
        first = next((seed for seed in seeds if seed is not None), None)
        if first is not None and mask.all():
            self._generators.seed(first)
        try:
            with self._generators:
                info = self._reset_rows(None if first is None else seeds, options, mask)
        except BaseException as error:
            return Report(faults=[fault_from(error, self.source.name, self.rows, "reset()")])
        self._filler = self._filler & ~mask
        self._totals.clear(mask)
        return Report(info=snapshot(info) if with_info else {})

    def _reset_rows(self, seeds: Seeds | None, options: Info | None, mask: Array) -> Info:
        result = None
        if seeds is not None and self._takes_seed_lists:
            try:
                result = self.env.reset(seed=list(seeds), options=copy.copy(options))
            except Exception:  # if the list was not the cause, the next try raises again
                self._takes_seed_lists = False
        if result is None:
            first = next((seed for seed in seeds or () if seed is not None), None)
            result = self.env.reset(seed=first, options=options)
        observations, info = result
        if self._inference and self._rule == "disabled" and not mask.all():
            self._require_untouched(observations, ~mask)
        self._store(observations, mask)
        if self._inference and not self._inference.is_settled:
            self._inference.after_reset(mask)
        return dict(info)

    def _require_untouched(self, observations: Any, others: Array) -> None:
        """An env that declares nothing may not know `reset_mask`, and reset every row."""
        leaves = checked_leaves(self.observation_layout, observations, len(self.rows), rows=others)
        for shown, leaf in zip(self._buffers.observations, leaves, strict=True):
            if not np.array_equal(shown[others], leaf[others].astype(shown.dtype)):
                raise UnusableError(
                    "new episodes for envs outside options['reset_mask'], which it must heed as it never resets itself"
                )

    def rebuild(self, rows: range) -> None:
        discard(self.env)
        with self.calling("its constructor"):
            self.env = build_env(self.source, 0)

    def _require_all(self, indices: list[int], name: str) -> None:
        if len(set(indices)) < len(self.rows):
            raise InputError(f"{self.source.name} is one batched env, so {name!r} reaches all of its envs.")

    def get_attr(self, indices: list[int], name: str) -> list[Any]:
        if members := members_of(self.env, name):
            return list(members.get_envs_attr(indices, name))
        return [getattr(owner_of(self.env, name), name)] * len(indices)

    def set_attr(self, indices: list[int], name: str, values: Mapping[int, Any]) -> list[None]:
        chosen = [values[index] for index in indices]
        if members := members_of(self.env, name):
            members.set_envs_attr(indices, name, chosen)
        else:
            self._require_all(indices, name)
            same = all(value is chosen[0] for value in chosen)
            with self.calling("set_attr()"):
                setattr(owner_of(self.env, name), name, chosen[0] if same else chosen)
        return [None] * len(indices)

    def call(self, indices: list[int], name: str, args: Sequence[Any], kwargs: Info) -> list[Any]:
        if members := members_of(self.env, name):
            with self.calling(f"{name}()"):
                return list(members.call_envs(indices, name, *args, **kwargs))
        found = getattr(owner_of(self.env, name), name)
        if callable(found):
            self._require_all(indices, name)
            with self.calling(f"{name}()"):
                found = found(*args, **kwargs)
        return [found] * len(indices)

    def render(self, indices: list[int]) -> list[Any]:
        with self.calling("render()"):
            if hasattr(owner := owner_of(self.env, "render_envs"), "render_envs"):
                return list(owner.render_envs(indices))
            frames = self.env.render()
            if isinstance(frames, list | tuple) or np.ndim(frames) == 4:
                return [copy.copy(frames[min(index, len(frames) - 1)]) for index in indices]
            return [copy.copy(frames)] * len(indices)  # one picture of the whole batch

    def is_wrapped(self, indices: list[int], wrapper: type) -> list[bool]:
        return [any(isinstance(layer, wrapper) for layer in wrapper_chain(self.env))] * len(indices)

    def get_state(self) -> State | None:
        with self.calling("get_state()"):
            state = save_simulator(self.env, "batch")
        own = self._totals.get_state() | (self._inference.get_state() if self._inference else {})
        return state and state | own | self._generators.get_state("batch") | {"batch/filler": self._filler.copy()}

    def set_state(self, state: State) -> None:
        with self.calling("set_state()"):
            restore_simulator(self.env, "batch", state)
        self._filler = state["batch/filler"].copy()
        self._totals.set_state(state)
        self._generators.set_state("batch", state)
        if self._inference:
            self._inference.set_state(state)
            self._adopt_rule(self._inference.rule)

    def close(self) -> None:
        close_simulator(self.env, self.source.name, self.rows)
