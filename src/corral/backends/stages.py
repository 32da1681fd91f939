"""Arranges a gradient step as the stages that `kernels.update` runs, and shares each stage out into tasks.

For each loss the stages are: the gradient, over the rows; the sum of the shards' gradients, if there are shards; one
task that finishes the figures and decides whether to step; and the optimisers' step. How the work is shared depends
only on the loss and the size of the minibatch, so sums are taken in the same order on any number of threads.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from corral.backends.optimizer import Optimizer
from corral.backends.steps import LossOutput, Objective, TargetNetwork
from corral.compiler.assembly import Assembler, Code
from corral.compiler.gradients import differentiate
from corral.compiler.graph import PRODUCTS, REDUCTIONS, Graph, Node
from corral.compiler.tracing import Tracer
from corral.core.spaces import Array
from corral.kernels import interpreter as ops
from corral.kernels.memory import CACHE_LINE_FLOATS
from corral.kernels.update import UpdateProgram

TASKS = 2
WORTH_A_SHARD = 2 * 10**6  # multiply-adds in a step, below which adding up two gradients costs more than it saves


class _Place(NamedTuple):
    """Where a gradient term goes: the optimiser, the parameter's span in its vectors, and the term's own offset."""

    optimizer: Optimizer
    span: range
    offset: int


class _Sum(NamedTuple):
    """A reduction over the rows. With a place it is added straight to a gradient, and otherwise it is kept."""

    node: Node
    place: _Place | None


Spans = dict[Optimizer, list[range]]


class Stages:
    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.code = batch_size, Code()
        self.work = 0.0  # multiply-adds in an average step
        self.fixed_buffers: list[tuple[torch.Tensor, torch.Tensor]] = []  # of targets, which the kernels cannot copy
        self._stages: list[list[int]] = []
        self._tasks: list[list[int]] = []
        self._gradients: list[Array] = []

    @property
    def most_tasks(self) -> int:
        return max(count for _, count, _ in self._stages)

    def program(self) -> UpdateProgram:
        return UpdateProgram(np.array(self._stages, np.int64), np.array(self._tasks, np.int64), *self.code.tables())

    def clear_gradients(self) -> None:
        """The kernels add to the gradients, and leave them at zero only when they take the step."""
        for gradients in self._gradients:
            gradients.fill(0)

    def _begin_stage(self, every: int) -> None:
        self._stages.append([len(self._tasks), 0, every])

    @contextmanager
    def _task(self) -> Iterator[None]:
        first = len(self.code.blocks)
        self.code.begin_block()
        yield
        self._tasks.append([first, len(self.code.blocks)])
        self._stages[-1][1] += 1

    def add_polyak_update(self, target: TargetNetwork[Any]) -> None:
        tau = self.code.allocate(1)
        self.code.buffers[-1][0] = target.tau
        self._begin_stage(target.every or 1)
        for task in range(TASKS):
            with self._task():
                for own, source in zip(target.parameters, target.source_parameters, strict=True):
                    assert own.stride() == source.stride()
                    if part := _share(range(own.numel()), task):
                        addresses = (tensor.data_ptr() + 4 * part.start for tensor in (own, source))
                        self.code.emit(ops.POLYAK_UPDATE, *addresses, tau, len(part))
                if task == 0:
                    self._add_buffer_copies(target)

    def _add_buffer_copies(self, target: TargetNetwork[Any]) -> None:
        for own, source in target.buffer_pairs():
            if own.dtype == torch.float32 and own.is_contiguous() and source.is_contiguous():
                self.code.buffers += [own.numpy().ravel(), source.numpy().ravel()]  # this keeps their memory
                self.code.emit(ops.COPY, own.data_ptr(), source.data_ptr(), 0, 0, own.numel(), 1)
            else:
                self.fixed_buffers.append((own, source))

    def add_objective(self, objective: Objective, tracer: Tracer, output: LossOutput) -> Array:
        """Returns the array in which the kernels add up `stop` and the objective's figures, and count its steps."""
        graph, optimizers = tracer.graph, objective.optimizers
        with torch.enable_grad():
            loss = tracer.scalars(output.loss)
            figures = tracer.scalars([output.stop, output.loss, *output.metrics.values()])
        places = {node: place for node in tracer.memory if (place := _place_of(node, optimizers))}
        terms = [(term, places[node]) for node, own in differentiate(graph, loss, list(places)).items() for term in own]
        # Most gradients are sums over the rows. The others, such as that of a log_std, are computed from such sums.
        late_terms = [(term, place) for term, place in terms if term.op not in REDUCTIONS]
        late_nodes = graph.ancestors([figures, *(term for term, _ in late_terms)], lambda node: node.op in REDUCTIONS)
        sums = [_Sum(term, place) for term, place in terms if term.op in REDUCTIONS]
        sums += [_Sum(node, None) for node in late_nodes if node.op in REDUCTIONS]
        late = {(place.optimizer, place.span) for _, place in late_terms}

        self._gradients += [optimizer.gradients.numpy() for optimizer in optimizers]
        work = self.batch_size * _multiply_adds(graph, sums)
        self.work += work / objective.every
        groups = _independent_groups(graph, sums)
        if len(groups) == 1 and work > WORTH_A_SHARD and self.batch_size >= max(16, graph.sequence_length) * TASKS:
            kept, squares, shares = self._add_row_shards(objective, graph, sums, late)
        else:
            kept, squares, shares = self._add_groups(objective, graph, groups, late)
        totals = self._add_decision(objective, graph, kept, squares, figures, late_terms)
        self._begin_stage(objective.every)
        for share in shares:
            with self._task():
                for optimizer, span in _joined(share):
                    scalars, vectors, decay = optimizer.addresses(span.start)
                    self.code.emit(ops.OPTIMIZER_STEP, scalars, *vectors, decay, len(span))
        return totals

    def _add_gradient_task(
        self, graph: Graph, sums: list[_Sum], rows: range, gradients: dict[Optimizer, int]
    ) -> dict[Node, int]:
        """Emit the forward and backward passes over these rows. Returns the addresses of the sums that are kept."""
        assembler = Assembler(self.code, graph, self.batch_size)
        kept = {node: assembler.zeroed(node.width) for node, place in sums if place is None}
        direct = [(node, gradients[place.optimizer] + 4 * place.offset) for node, place in sums if place]
        assembler.run_rows([], [*direct, *kept.items()], rows)
        self.code.begin_block()
        return kept

    def _add_squared_norms(self, spans: Spans, late: set[tuple[Optimizer, range]]) -> dict[Optimizer, int]:
        """Emit the squared norm of these spans of each gradient, less the parameters whose gradient is not done."""
        squares = {optimizer: self.code.allocate(1) for optimizer in spans}
        for address in squares.values():
            self.code.emit(ops.ZERO, address, 1)
        done = {
            optimizer: [
                span for span in own if not any(one is optimizer and span.start in whole for one, whole in late)
            ]
            for optimizer, own in spans.items()
        }
        for optimizer, span in _joined(done):
            self.code.emit(ops.SQUARED_NORM, squares[optimizer], optimizer.addresses(span.start)[1][1], len(span))
        return squares

    def _add_groups(
        self, objective: Objective, graph: Graph, groups: list[list[_Sum]], late: set[tuple[Optimizer, range]]
    ) -> tuple[list[dict[Node, int]], list[dict[Optimizer, int]], list[Spans]]:
        """A task for each group of networks. Their weights then never leave one core's cache."""
        optimizers = objective.optimizers
        owners = {(place.optimizer, place.span): k for k, group in enumerate(groups) for _, place in group if place}
        shares = [
            {one: [span for span in one.spans.values() if owners.get((one, span), 0) == k] for one in optimizers}
            for k in range(len(groups))
        ]
        gradients = {optimizer: optimizer.gradients.data_ptr() for optimizer in optimizers}
        kept, squares = [], []
        self._begin_stage(objective.every)
        for group, share in zip(groups, shares, strict=True):
            with self._task():
                kept.append(self._add_gradient_task(graph, group, range(self.batch_size), gradients))
                squares.append(self._add_squared_norms(share, late))
        return kept, squares, shares

    def _add_row_shards(
        self, objective: Objective, graph: Graph, sums: list[_Sum], late: set[tuple[Optimizer, range]]
    ) -> tuple[list[dict[Node, int]], list[dict[Optimizer, int]], list[Spans]]:
        """A task for each shard of the rows, with a gradient of its own, and a stage that adds those up."""
        optimizers = objective.optimizers
        gradients = [{optimizer: optimizer.gradients.data_ptr() for optimizer in optimizers}]
        for _ in range(1, TASKS):
            gradients.append({optimizer: self.code.allocate(optimizer.size) for optimizer in optimizers})
            self._gradients += self.code.buffers[-len(optimizers) :]
        kept, squares = [], []
        self._begin_stage(objective.every)
        for task in range(TASKS):
            with self._task():
                rows = _share(range(self.batch_size), task, graph.sequence_length if graph.sequence_length > 1 else 16)
                kept.append(self._add_gradient_task(graph, sums, rows, gradients[task]))
        shares = [
            {one: [part for span in one.spans.values() if (part := _share(span, task))] for one in optimizers}
            for task in range(TASKS)
        ]
        self._begin_stage(objective.every)
        for share in shares:
            with self._task():
                for optimizer, span in _joined(share):
                    first, *others = (shard[optimizer] + 4 * span.start for shard in gradients)
                    for other in others:
                        self.code.emit(ops.MERGE_GRADIENTS, first, other, len(span))
                squares.append(self._add_squared_norms(share, late))
        return kept, squares, shares

    def _add_decision(
        self,
        objective: Objective,
        graph: Graph,
        kept: list[dict[Node, int]],
        squares: list[dict[Optimizer, int]],
        figures: Node,
        late_terms: list[tuple[Node, _Place]],
    ) -> Array:
        """One task finishes the gradient and the figures, and ends the update if it is asked to or meets a NaN."""
        code, optimizers = self.code, objective.optimizers
        self._begin_stage(objective.every)
        with self._task():
            given: dict[Node, int] = {}
            for node, address in (item for own in kept for item in own.items()):
                if given.setdefault(node, address) != address:
                    code.emit(ops.ADD_INTO, given[node], address, 0, 0, node.width, 1)
            assembler = Assembler(code, graph, self.batch_size, given)
            values, *terms = assembler.compute_uniform([figures, *(term for term, _ in late_terms)])
            for address, (term, place) in zip(terms, late_terms, strict=True):
                code.emit(ops.ADD_INTO, place.optimizer.addresses(place.offset)[1][1], address, 0, 0, term.width, 1)
            late = {one: list({place.span for _, place in late_terms if place.optimizer is one}) for one in optimizers}
            total, count = self._add_squared_norms(late, set()), figures.width + len(optimizers)
            record = code.allocate(count)  # stop, the loss, each gradient's norm, the metrics
            code.emit(ops.COPY, record, values, 0, 0, 2, 1)
            code.emit(ops.COPY, record + 4 * (2 + len(optimizers)), values + 8, 0, 0, figures.width - 2, 1)
            for index, optimizer in enumerate(optimizers, start=2):
                for part in squares:
                    code.emit(ops.ADD_INTO, total[optimizer], part[optimizer], 0, 0, 1, 1)
                code.emit(ops.GRADIENT_NORM, record + 4 * index, optimizer.scalars.data_ptr(), total[optimizer])
            totals = np.zeros(count + 1)
            code.emit(ops.RECORD, totals.ctypes.data, record, count, 2 + len(optimizers))
            for optimizer in optimizers:
                code.emit(ops.COUNT_STEP, optimizer.scalars.data_ptr())
        return totals


def _place_of(node: Node, optimizers: Iterable[Optimizer]) -> _Place | None:
    for optimizer in optimizers if node.differentiable else ():
        offset = (node.detail - optimizer.values.data_ptr()) // 4
        for span in optimizer.spans.values():
            if offset in span:
                return _Place(optimizer, span, offset)
    return None


def _products(graph: Graph, sums: Iterable[_Sum]) -> list[Node]:
    return [node for node in graph.ancestors([node for node, _ in sums]) if node.op in (*PRODUCTS, "outer_sum")]


def _multiply_adds(graph: Graph, sums: Iterable[_Sum]) -> int:
    """For one row."""
    return sum(node.inputs[1].width if node.op in PRODUCTS else node.width for node in _products(graph, sums))


def _independent_groups(graph: Graph, sums: list[_Sum]) -> list[list[_Sum]]:
    """Up to `TASKS` groups of similar cost that share no matrix product and no parameter, as actor and critic do."""
    connected: list[tuple[set[Any], list[_Sum]]] = []
    for one in sums:
        uses: set[Any] = {*_products(graph, [one]), *([one.place[:2]] if one.place else [])}
        touched = [entry for entry in connected if entry[0] & uses]
        connected = [entry for entry in connected if not entry[0] & uses]
        connected.append((uses.union(*(used for used, _ in touched)), [*(s for _, own in touched for s in own), one]))
    groups: list[list[_Sum]] = [[] for _ in range(TASKS)]
    for _, members in sorted(connected, key=lambda entry: -_multiply_adds(graph, entry[1])):
        min(groups, key=lambda group: _multiply_adds(graph, group)).extend(members)
    costs = [_multiply_adds(graph, group) for group in groups]
    return groups if 4 * min(costs) > max(costs) else [sums]


def _share(span: range, task: int, unit: int = CACHE_LINE_FLOATS) -> range:
    """A task's part of a span, cut at a multiple of `unit`."""
    size = -(-len(span) // (TASKS * unit)) * unit
    return span[task * size : (task + 1) * size]


def _joined(spans: Spans) -> Iterator[tuple[Optimizer, range]]:
    """Each optimiser's spans in order, with neighbours made one."""
    for optimizer, own in spans.items():
        merged: list[range] = []
        for span in sorted(own, key=lambda span: span.start):
            is_neighbour = merged and merged[-1].stop == span.start
            merged.append(range(merged.pop().start, span.stop) if is_neighbour else span)
        yield from ((optimizer, span) for span in merged)
