"""`Policy.predict` on the kernels. It answers only where it is sure, and leaves the rest, errors too, to PyTorch."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numba import typeof
from torch import Tensor, nn

from corral.compiler.graph import UnsupportedError
from corral.compiler.guards import TraceGuard
from corral.compiler.rowwise import RowwiseProgram
from corral.compiler.snapshot import ModuleSnapshot, runs_users_code
from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.kernels import interpreter, predicting
from corral.nn.actions import ActionCoding
from corral.nn.network import Network
from corral.nn.observations import read_observation
from corral.nn.preprocessing import Preprocessor

State = dict[str, Array]
Prediction = tuple[Any, State | None]

MOST_ROWS = 4096  # for more, PyTorch's threads pay
_PAUSE = 500  # calls that PyTorch answers before the next try, where compiling is not possible or does not pay
_WORTH_A_TRACE = 50  # calls that a program must answer to save the time that it took to compile
_TOLERATED_WASTE = 8  # programs in a row that were not worth their trace
_tracing = threading.Lock()  # PyTorch keeps a part of a dispatch mode's state in globals


class CompiledPolicy:
    """One program, with the buffers of one call. Raises `UnsupportedError`.

    Args:
        policy: One on the CPU that sees no images. This object does not keep it alive.
        deterministic: Whether the program takes the best action, or samples one.
    """

    def __init__(self, policy: Any, deterministic: bool) -> None:
        self.preprocessor: Preprocessor = policy.preprocessor
        self.network: Network = policy.network
        self.coding: ActionCoding = policy.coding
        preprocessor, network, moments = self.preprocessor, self.network, self.preprocessor.moments
        doubles = [preprocessor.origins, moments.mean, moments.variance, moments.epsilon, self.coding.units]
        if any(one.dtype != torch.float64 or not one.is_contiguous() for one in doubles):
            raise UnsupportedError("its buffers have been converted")

        self.calls = 0
        self.draws = 0 if deterministic else sum(network.noise_columns)
        self.logits = self.coding.logits if preprocessor.mask_leaf else 0
        widths = [preprocessor.stack * preprocessor.columns, self.logits, self.draws, network.actor_state_size]
        with TraceGuard(network).tracing():
            function = functools.partial(_predict_rows, preprocessor, network, widths)
            self.program = RowwiseProgram(function, interpreter.CHUNK, sum(widths))

        origins, mean, variance, epsilon, units = doubles
        read = [*self.program.tracer.memory.values(), units]
        read += [origins] if preprocessor.wide_vectors else []
        read += [mean, variance, epsilon] if preprocessor.normalizes else []
        self._doubles = [one.detach() for one in doubles]  # these keep the memory, even if a buffer gets other data
        self.snapshot = ModuleSnapshot(policy, lambda tensor: any(_overlap(tensor, other) for other in read))
        self._constants = self._kernel_constants()
        self._entry_point: Any = None
        self._allocate(())

    def _kernel_constants(self) -> tuple[Any, ...]:
        preprocessor, coding = self.preprocessor, self.coding
        origins, mean, variance, epsilon, units = (one.numpy() for one in self._doubles)
        normalization = torch.stack([*preprocessor.normalization(), preprocessor.normalized]).float().numpy()
        edges = np.array([0, *(vector.columns.stop for vector in preprocessor.vectors)], np.int64)
        choice_ends = np.cumsum(coding.choice_sizes if self.logits else [], dtype=np.int64)
        program = interpreter.interpreter_address(), *self.program.arrays
        statistics = origins, mean, variance, epsilon, normalization, edges
        return *program, _reading_rules(preprocessor), choice_ends, *statistics, units, coding.table is not None

    def _allocate(self, batch_shape: tuple[int, ...]) -> None:
        """Buffers for one observation, or for a batch of that shape, and views of them in the caller's shapes."""
        preprocessor, coding, rows = self.preprocessor, self.coding, batch_shape[0] if batch_shape else 1
        leaves, self.rows = preprocessor.used_leaves, rows
        ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
        raw, self._noise = np.zeros((rows, ends[-1])), np.zeros((rows, self.draws), np.float32)
        frames, ages = np.zeros((preprocessor.stack, rows, preprocessor.columns), np.float32), np.zeros(rows, np.int64)
        memory = np.zeros((rows, self.network.actor_state_size), np.float32)
        actions = np.zeros((rows, sum(leaf.size for leaf in coding.layout.leaves)))

        self._observations = [
            (leaf.path, raw[:, end - leaf.size : end].reshape((*batch_shape, *leaf.shape)))
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        self._actions = [
            (actions[:, columns].reshape((*batch_shape, *leaf.shape)), leaf.dtype, isinstance(leaf.space, spaces.Box))
            for leaf, columns in zip(coding.layout.leaves, coding.columns, strict=True)
        ]
        self._state: State = {}
        self._new_state: State = {}
        if preprocessor.stack > 1:
            self._state = {"age": ages, "frames_0": frames[:-1].swapaxes(0, 1)}
            self._new_state = {"age": ages, "frames_0": frames[1:].swapaxes(0, 1)}
        if memory.size:
            self._state["memory"] = self._new_state["memory"] = memory

        arguments = *self._constants, raw, self._noise, frames, ages, memory, actions
        if self._entry_point is None:  # through this, Numba does not look up the arguments' types in each call
            kernel: Any = predicting.predict_rows
            self._entry_point = kernel.compile(tuple(map(typeof, arguments)))
        self._run = functools.partial(self._entry_point, *arguments)

    def predict(self, observation: Any, state: Any, starts: Any, generator: np.random.Generator) -> Prediction | None:
        """As `Policy.predict`, or None where PyTorch must answer."""
        self.calls += 1
        if not (self._load(observation) or self._load_in_another_shape(observation)):
            return None
        if (self._state or state is not None) and not self._load_state(state, starts):
            return None
        if self.draws:
            self._noise[...] = next(self.network.noise(generator, self.rows, 1))
        if not self._run():
            return None
        parts = [view.astype(dtype) if is_box else view.astype(dtype)[()] for view, dtype, is_box in self._actions]
        new_state = {name: view.copy() for name, view in self._new_state.items()} if self._state else None
        return self.coding.layout.unflatten(parts), new_state

    def _load(self, observation: Any) -> bool:
        """The quick way, for an observation of the same shape as the last."""
        try:
            for path, target in self._observations:
                value = observation
                for key in path:
                    value = value[key]
                array = np.asarray(value)
                if array.shape != target.shape or array.dtype.kind not in "biuf":
                    return False
                target[...] = array
        except (LookupError, TypeError, ValueError):
            return False
        return True

    def _load_in_another_shape(self, observation: Any) -> bool:
        try:
            arrays, rows, single = read_observation(self.preprocessor, observation)
        except InputError:
            return False
        if not 0 < rows <= MOST_ROWS:
            return False
        self._allocate(() if single else (rows,))
        for (_, target), array in zip(self._observations, arrays.values(), strict=True):
            target[...] = array.reshape(target.shape)
        return True

    def _load_state(self, state: Any, starts: Any) -> bool:
        if state is None:
            for target in self._state.values():
                target.fill(0)
            return True
        if self._state and not (isinstance(state, Mapping) and state.keys() == self._state.keys()):
            return False
        for name, target in self._state.items():
            if not isinstance(value := state[name], np.ndarray) or value.shape != target.shape:
                return False
            target[...] = value
        if starts is not None:
            starts = np.asarray(starts, bool).ravel()
            if len(starts) not in (1, self.rows):
                return False
            if np.count_nonzero(starts):
                for target in self._state.values():
                    target[starts if len(starts) > 1 else ...] = 0
        return True


class PolicyPrograms:
    """A policy's compiled programs. Each call takes one for itself, so threads never share buffers."""

    def __init__(self) -> None:
        self._idle: dict[bool, list[CompiledPolicy]] = {True: [], False: []}  # by `deterministic`
        self._pause = 0
        self._wasted = 0  # programs in a row that the modules outgrew before they were worth their trace
        self._was_cold = False

    def prepare(self, policy: nn.Module, deterministic: bool) -> bool:
        """Compile now, however long that takes, so that earlier calls and the cache have no say. False if it cannot."""
        self._pause = self._wasted = 0
        if program := self._take(policy, deterministic, waits=True):
            self._idle[deterministic].append(program)
        return program is not None

    def predict(
        self,
        policy: nn.Module,
        observation: Any,
        state: Any,
        starts: Any,
        deterministic: bool,
        generator: np.random.Generator,
    ) -> Prediction | None:
        """As `Policy.predict`, or None where PyTorch must answer."""
        if (program := self._take(policy, deterministic)) is None:
            return None
        prediction = program.predict(observation, state, starts, generator)
        self._idle[deterministic].append(program)
        return prediction

    def _take(self, policy: nn.Module, deterministic: bool, waits: bool = False) -> CompiledPolicy | None:
        try:
            program = self._idle[deterministic].pop()
        except IndexError:
            return self._compile(policy, deterministic, waits)
        if program.snapshot.is_current():
            return program
        self._idle = {True: [], False: []}
        self._wasted = self._wasted + 1 if program.calls < _WORTH_A_TRACE else 0
        if self._wasted > _TOLERATED_WASTE:  # as where the user assigns new weights before each call
            self._pause = _PAUSE
        return self._compile(policy, deterministic, waits)

    def _compile(self, policy: Any, deterministic: bool, waits: bool) -> CompiledPolicy | None:
        if self._pause > 0:
            self._pause -= 1
            return None
        if policy.preprocessor.images or not policy.preprocessor.recency.is_cpu or runs_users_code(policy):
            self._pause = _PAUSE
            return None
        # The first call may wait for the small kernel, but not for the interpreter, which takes as long to compile as
        # 100,000 calls do. Later calls may be in a control loop, so they wait for neither.
        if not (waits or (predicting.are_kernels_at_hand() if self._was_cold else predicting.is_interpreter_at_hand())):
            if self._was_cold:
                predicting.start_compiling()
            self._was_cold, self._pause = True, _PAUSE
            return None
        try:
            with _tracing:
                return CompiledPolicy(policy, deterministic)
        except UnsupportedError:
            self._pause = _PAUSE
            return None


def _predict_rows(preprocessor: Preprocessor, network: Network, widths: list[int], rows: Tensor) -> Tensor:
    """What is compiled: from a row of `predicting.predict_rows`' inputs to one of its outputs."""
    stacked, mask, noise, memory = rows.split(widths, dim=1)
    parts = stacked.split([preprocessor.stack * vector.width for vector in preprocessor.vectors], dim=1)
    features = network.encoder(
        {vector.leaf.name: part for vector, part in zip(preprocessor.vectors, parts, strict=True)}
    )
    allowed = mask != 0 if mask.numel() else None
    actions, memory = network.predict(features, memory, allowed, noise if noise.numel() else None)
    return torch.cat([actions, memory], dim=1)


def _reading_rules(preprocessor: Preprocessor) -> Array:
    """A row for each number of the leaves that acting needs, as `kernels.predicting` describes."""
    vectors, tables = {vector.leaf.name: vector for vector in preprocessor.vectors}, []
    for leaf in preprocessor.used_leaves:
        rules = np.zeros((leaf.size, 4), np.int64)
        if (vector := vectors.get(leaf.name)) is None:
            rules[:, 0], rules[:, 1] = predicting.MASK, np.arange(leaf.size)
        elif vector.one_hot:
            rules[:, 0], rules[:, 1] = predicting.ONE_HOT, vector.start + vector.hot_offsets + vector.lowest
            rules[:, 2], rules[:, 3] = vector.lowest, vector.sizes
        else:
            kind = predicting.REAL if isinstance(leaf.space, spaces.Box) else predicting.WHOLE
            rules[:, 0] = predicting.WIDE if vector in preprocessor.wide_vectors else kind
            rules[:, 1] = vector.start + np.arange(leaf.size)
        tables.append(rules)
    return np.concatenate(tables)


def _overlap(tensor: Tensor, other: Tensor) -> bool:
    """Whether `other` starts within a dense tensor's memory."""
    return 0 <= other.data_ptr() - tensor.data_ptr() < tensor.nbytes
