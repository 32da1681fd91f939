"""A block of single Gymnasium envs, stepped one after another."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from corral.core.errors import InputError
from corral.core.memory import check_fits
from corral.core.spaces import Array, describe
from corral.envs.engine.block import NUMBERS, RESETTING, Block, Info, InfoWanted, NextLevel, Report, Seeds, State
from corral.envs.engine.buffers import StepBuffers
from corral.envs.engine.building import build_env, generators_for, reach_of_copy
from corral.envs.engine.faults import UnusableError, close_simulator, discard, fault_from
from corral.envs.engine.generators import PrivateGenerators
from corral.envs.engine.info_totals import (
    Totals,
    add_numbers,
    numbers_in,
    summary_of,
    totals_from_state,
    totals_to_state,
)
from corral.envs.engine.infos import GAME_RETURN, STEP_INFO, batch_infos, episode_metrics, pack_infos, snapshot
from corral.envs.engine.moving import PackedEnvs, pack_env, unpack_envs
from corral.envs.engine.simulator_state import restore_simulator, save_simulator
from corral.envs.engine.sources import Description, Source
from corral.envs.engine.values import as_array, checked_leaves, unfit_value
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain

_SAMPLE_OF_ENVS = 64  # whose growth in memory stands for that of the rest


def without_outer_wrappers(env: Any) -> tuple[Any, float]:
    """The env inside the outer wrappers that only check or count, and the time limit that they set."""
    limit = math.inf
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        if type(env) is TimeLimit:
            limit = min(limit, env._max_episode_steps)
        env = env.env
    return env, limit


class _WithGenerators:
    """Stands in for an env that draws from global generators, so that the others pay nothing in a step."""

    def __init__(self, env: Any, generators: PrivateGenerators) -> None:
        self._env, self._generators = env, generators

    def step(self, action: Any) -> Any:
        with self._generators:
            return self._env.step(action)

    def reset(self) -> Any:
        with self._generators:
            return self._env.reset()


class SingleBlock(Block):
    """Single envs. Call `populate` to build them.

    Args:
        source: How to build them.
        description: Their spaces.
        rows: Their rows in the whole batch.
        buffers: A view of those rows.
        cursor: `cursor[0]` always holds the env at work, so that another process can name one that hangs.
    """

    def __init__(
        self, source: Source, description: Description, rows: range, buffers: StepBuffers, cursor: Any
    ) -> None:
        super().__init__(source, description, rows)
        self._buffers = buffers
        self._cursor = cursor
        self._whole_games = description.whole_games
        # A memoryview takes a number, or a few bytes, several times faster than an array does.
        self._rewards: Any = buffers.rewards.data
        flags = buffers.terminated, buffers.truncated, buffers.valid, buffers.has_final
        self._flags = [flag.data.cast("B") for flag in flags]
        self._none, self._all = bytes(len(rows)), b"\1" * len(rows)
        self._finals_and_latest = list(zip(buffers.final_observations, buffers.observations, strict=True))
        self._envs: list[Any] = []
        self._generators: list[PrivateGenerators] = []
        self._cores: list[Any] = []
        self._limits: list[float] = []
        self._elapsed = [0] * len(rows)
        self._totals: list[Totals] = [{} for _ in rows]
        self._queued: dict[int, NextLevel] = {}  # by row
        self._attributes: dict[int, dict[str, Any]] = {}
        self._plain_integers = False
        self._plain_shape = None if self.observation_layout.nested else buffers.observations[0].shape[1:]
        # Any numbers fit a buffer of floats, so there the shape is all that needs a check.
        self._float_shape = self._plain_shape if buffers.observations[0].dtype.kind == "f" else None

    def populate(self, first: Any | None) -> None:
        """Build the envs. `first` is one that was built already."""
        if first is not None:
            self._envs.append(first)
        held = 0
        for index in self.rows[len(self._envs) :]:
            self._envs.append(self._build(index))
            if len(self._envs) == _SAMPLE_OF_ENVS:
                held = psutil.Process().memory_info().rss
            elif len(self._envs) == 2 * _SAMPLE_OF_ENVS:
                each = (psutil.Process().memory_info().rss - held) // _SAMPLE_OF_ENVS
                check_fits(f"Building {len(self.rows):,} of {self.source.name}", each * len(self.rows), "Lower n_envs.")
        cores = [wrapper_chain(env)[-1] for env in self._envs]
        if len({id(getattr(core, "foreign", core)) for core in cores}) < len(cores):
            raise InputError(f"{self.source.name} gives the same env each time it is called. It must build a new one.")
        reach = None
        for index, env in zip(self.rows, self._envs, strict=True):
            reach = reach if reach and not self.source.builds else reach_of_copy(self.source, env)
            self._generators.append(generators_for(self.source, reach, index))
        self._find_cores()

    def _build(self, index: int, /, **arguments: Any) -> Any:
        self._cursor[0] = index
        try:
            env = build_env(self.source, index, **arguments)
            if hasattr(env, "single_observation_space"):
                env.close()
                raise UnusableError("a batched env, where env 0 is a single one")
            for space, layout in (
                (env.observation_space, self.observation_layout),
                (env.action_space, self.action_layout),
            ):
                if space != layout.space and describe(space) != describe(layout.space):
                    env.close()
                    raise UnusableError(f"the space {describe(space)}, not env 0's {describe(layout.space)}")
        except BaseException as error:
            raise fault_from(error, self.source.name, range(index, index + 1), "its constructor") from error
        return env

    def _find_cores(self) -> None:
        """Steps go straight to the env inside Gymnasium's outer wrappers, and this block applies the time limit."""
        self._cores, self._limits = map(list, zip(*map(without_outer_wrappers, self._envs), strict=True))
        # Gymnasium's own envs check a Python integer faster. Others may count on NumPy's methods.
        self._plain_integers = isinstance(self.action_layout.space, spaces.Discrete) and all(
            type(core).__module__.startswith("gymnasium.envs.") for core in self._cores
        )
        for row, generators in enumerate(self._generators):
            if generators:
                self._cores[row] = _WithGenerators(self._cores[row], generators)

    def _split_actions(self) -> Iterable[Any]:
        """One action for each env. They are copies, since an env may keep its action or change it."""
        actions = self._buffers.actions
        if self._plain_integers:
            return actions[0].tolist()  # type: ignore[no-any-return]
        if self.action_layout.nested:
            return map(self.action_layout.unflatten, zip(*(leaf.copy() for leaf in actions), strict=True))
        if len(actions[0]) == 1:
            return (actions[0][0].copy(),)
        copies = actions[0].copy()
        return map(copies.__getitem__, range(len(copies)))  # an array's own iterator ends by raising, slowly

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Report | None:
        buffers, cursor, start, elapsed = self._buffers, self._cursor, self.rows.start, self._elapsed
        cores, limits, rewards, totals = self._cores, self._limits, self._rewards, self._totals
        is_whole = with_info and with_info != NUMBERS
        observations, shape = buffers.observations[0], self._float_shape
        terminations, truncations, valid, has_final = self._flags
        terminations[:] = truncations[:] = self._none
        valid[:] = has_final[:] = self._all
        report = None
        infos: dict[int, Info] = {}
        for row, action in enumerate(self._split_actions()):
            cursor[0] = start + row
            if hold is not None and hold[start + row]:
                rewards[row] = valid[row] = 0
                continue
            call = "step()"
            try:
                observation, reward, terminated, truncated, info = cores[row].step(action)
                try:
                    rewards[row] = reward
                    if observation.shape != shape:
                        self._store(buffers.observations, row, observation)
                    else:
                        observations[row] = observation
                except (TypeError, AttributeError, ValueError, RuntimeError):
                    rewards[row] = _as_reward(reward)
                    self._store(buffers.observations, row, observation)
                elapsed[row] = length = elapsed[row] + 1
                if info:
                    add_numbers(totals[row], info)
                    if with_info and not is_whole:
                        infos[row] = numbers_in(info)
                if terminated or truncated or length >= limits[row]:
                    terminations[row] = bool(terminated)
                    truncations[row] = bool(truncated) or length >= limits[row]
                    if (info or totals[row]) and (metrics := self._end_metrics(row, info or {})):
                        report = report or Report()
                        report.metrics[start + row] = metrics
                    call, cursor[0] = "reset()", RESETTING - start - row
                    info = self._next_episode(row, info if is_whole else None)
                if is_whole and info:
                    infos[row] = info
            except BaseException as error:
                report = report or Report()
                report.faults.append(fault_from(error, self.source.name, self.rows[row : row + 1], call))
        if infos:
            report = report or Report()
            report.info = pack_infos(infos, len(cores))
        return report

    def _end_metrics(self, row: int, info: Info) -> dict[str, Any]:
        metrics = episode_metrics(info, self._whole_games)
        if self._totals[row] and (GAME_RETURN in metrics or not self._whole_games):
            metrics[STEP_INFO], self._totals[row] = summary_of(self._totals[row]), {}
        return metrics

    def _next_episode(self, row: int, final_info: Info | None) -> Info:
        for final, latest in self._finals_and_latest:
            final[row] = latest[row]
        kept = snapshot(final_info) if final_info else None
        if self._queued and (seed := self._take_level(row)) is not None:
            observation, info = self._reset_row(row, seed, None)
        else:
            observation, info = self._cores[row].reset()
        self._store(self._buffers.observations, row, observation)
        self._elapsed[row] = 0
        return {**info, "final_info": kept} if kept else info

    def _take_level(self, row: int) -> int | None:
        """Put the queued level in place, if there is one. Returns the seed of an env that it has built anew."""
        if row not in self._queued:
            return None
        (level, seed), index = self._queued.pop(row), self.rows[row]
        if seed is None:
            self.call([index], "load_level", (level,), {})
            return None
        discard(self._envs[row])  # first, since it may hold a port
        self._envs[row] = env = self._build(index, **level)
        for name, value in self._attributes.get(row, {}).items():
            setattr(owner_of(env, name), name, value)
        self._find_cores()
        return seed

    def _reset_row(self, row: int, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        if seed is not None:
            self._generators[row].seed(seed)
        with self._generators[row]:
            result = self._envs[row].reset(seed=seed, options=copy.copy(options))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UnusableError("something other than the pair (observation, info)")
        return result

    def _store(self, targets: list[Array], row: int, observation: Any) -> None:
        is_plain = type(observation) is np.ndarray and observation.shape == self._plain_shape
        if is_plain and observation.dtype.kind in "biuf" and unfit_value(observation, targets[0].dtype) is None:
            targets[0][row] = observation
            return
        for target, leaf in zip(targets, checked_leaves(self.observation_layout, observation), strict=True):
            target[row] = leaf

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Report:
        report = Report()
        infos = {}
        for row, index in enumerate(self.rows):
            if mask[index]:
                self._cursor[0] = index
                try:
                    own_seed = self._take_level(row)
                    result = self._reset_row(row, own_seed if seeds[index] is None else seeds[index], options)
                    self._store(self._buffers.observations, row, result[0])
                    infos[row], self._elapsed[row], self._totals[row] = result[1], 0, {}
                except BaseException as error:
                    fault = fault_from(error, self.source.name, range(index, index + 1), "reset()")
                    report.faults.append(fault)
        if with_info:
            report.info = batch_infos(infos, len(self.rows))
        return report

    def rebuild(self, rows: range) -> None:
        for index in rows:
            discard(self._envs[index - self.rows.start])
            self._envs[index - self.rows.start] = self._build(index)
        self._find_cores()

    def _each(self, indices: Iterable[int], call: str, action: Callable[[Any, int], Any]) -> list[Any]:
        results = []
        for index in indices:
            self._cursor[0] = index
            try:
                with self._generators[index - self.rows.start]:
                    results.append(action(self._envs[index - self.rows.start], index))
            except BaseException as error:
                raise fault_from(error, self.source.name, range(index, index + 1), call) from error
        return results

    def get_attr(self, indices: list[int], name: str) -> list[Any]:
        return [getattr(owner_of(self._envs[index - self.rows.start], name), name) for index in indices]

    def set_attr(self, indices: list[int], name: str, values: Mapping[int, Any]) -> list[None]:
        done = self._each(indices, "set_attr()", lambda env, i: setattr(owner_of(env, name), name, values[i]))
        self._find_cores()  # the attribute may be the time limit
        for index in indices:
            self._attributes.setdefault(index - self.rows.start, {})[name] = values[index]
        return done

    def call(self, indices: list[int], name: str, args: Sequence[Any], kwargs: Info) -> list[Any]:
        found = dict(zip(indices, self.get_attr(indices, name), strict=True))
        return self._each(
            indices, f"{name}()", lambda _, i: found[i](*args, **kwargs) if callable(found[i]) else found[i]
        )

    def queue_level(self, indices: list[int], following: NextLevel) -> list[Any]:
        self._queued.update({index - self.rows.start: following for index in indices})
        return [None] * len(indices)

    def render(self, indices: list[int]) -> list[Any]:
        return self._each(indices, "render()", lambda env, _: copy.copy(without_outer_wrappers(env)[0].render()))

    def is_wrapped(self, indices: list[int], wrapper: type) -> list[bool]:
        return self._each(
            indices, "is_wrapped()", lambda env, _: any(isinstance(x, wrapper) for x in wrapper_chain(env))
        )

    def get_state(self) -> State | None:
        saved = self._each(
            self.rows, "get_state()", lambda env, i: save_simulator(without_outer_wrappers(env)[0], f"env{i}")
        )
        if any(part is None for part in saved):
            return None
        state = {f"env{i}/elapsed": np.array([n]) for i, n in zip(self.rows, self._elapsed, strict=True)}
        for index, generators in zip(self.rows, self._generators, strict=True):
            state |= generators.get_state(f"env{index}")
            state |= totals_to_state(self._totals[index - self.rows.start], f"env{index}/info")
        return state | {key: value for part in saved for key, value in part.items()}

    def set_state(self, state: State) -> None:
        self._each(
            self.rows, "set_state()", lambda env, i: restore_simulator(without_outer_wrappers(env)[0], f"env{i}", state)
        )
        self._elapsed[:] = [state[f"env{index}/elapsed"].item() for index in self.rows]
        self._totals = [totals_from_state(state, f"env{index}/info") for index in self.rows]
        for index, generators in zip(self.rows, self._generators, strict=True):
            generators.set_state(f"env{index}", state)

    def pack(self) -> PackedEnvs | None:
        """All that another process needs to go on with these envs, or None if it cannot be copied exactly."""
        state: State = {}
        for index, generators in zip(self.rows, self._generators, strict=True):
            state |= generators.get_state(f"env{index}")
        try:
            return PackedEnvs(
                list(map(pack_env, self._envs)), self._elapsed, self._totals, state, self._queued, self._attributes
            )
        except Exception:
            return None

    def unpack(self, packed: PackedEnvs, sibling: "SingleBlock | None" = None) -> bool:
        """Go on with these envs, and say whether that worked. An empty block needs one that has envs."""
        try:
            envs = unpack_envs(packed.envs, (sibling or self)._envs[0])
        except Exception:
            return False
        self._envs, self._generators, self._elapsed = envs, [], list(packed.elapsed)
        self._totals = copy.deepcopy(packed.totals)
        self._queued, self._attributes = dict(packed.queued), dict(packed.attributes)
        self.populate(None)
        for index, generators in zip(self.rows, self._generators, strict=True):
            generators.set_state(f"env{index}", packed.generators)
        return True

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # closes them all, even if one raises
            for index, env in enumerate(self._envs, self.rows.start):
                closing.callback(close_simulator, env, self.source.name, range(index, index + 1))


def _as_reward(reward: Any) -> float:
    try:
        return float(as_array(reward).item())
    except (TypeError, ValueError):
        raise UnusableError(f"the reward {reward!r}, which is not one number") from None
