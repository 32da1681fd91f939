"""Arranges a gradient step as the stages that `kernels.update` runs.

For each loss the stages are:

1. The forward and backward passes, with a task for each shard of the rows and each independent group of networks.
2. If there are several shards, the gradient's sums over them, with a task for each share of the parameters.
3. One task that finishes the figures, and decides whether to step.
4. The optimisers' step, with the same shares.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from corral.backends import sharding
from corral.backends.optimizer import Optimizer
from corral.backends.sharding import MEMORY_PASS, Place, Sum
from corral.backends.steps import LossOutput, Objective, TargetNetwork
from corral.backends.tasks import TaskCode
from corral.compiler.assembly import Assembler
from corral.compiler.gradients import differentiate
from corral.compiler.graph import REDUCTIONS, Graph, Node
from corral.compiler.tracing import Tracer
from corral.core.spaces import Array
from corral.kernels import interpreter as ops
from corral.kernels.memory import CACHE_LINE_FLOATS, padded

Share = list[tuple[Optimizer, range]]  # parts of the optimisers' vectors


class _Gradient(NamedTuple):
    """What the stages that take the gradient leave to those that follow."""

    kept: dict[Node, int]  # the addresses of the sums that are no parameter's gradient
    shares: list[Share]
    squares: list[dict[Optimizer, int]]  # the addresses of each share's squared norms


class _Partial(NamedTuple):
    """What the shards leave of a sum: the address of their own sums, or else those of its two factors in all rows."""

    node: Node
    place: Place | None
    addresses: list[int]


class Stages:
    """The program for minibatches of `batch_size` rows, which up to `threads` threads can run."""

    def __init__(self, batch_size: int, threads: int) -> None:
        self.batch_size, self.code = batch_size, TaskCode(threads)
        self.work = 0.0  # multiply-adds in an average step
        self.fixed_buffers: list[tuple[torch.Tensor, torch.Tensor]] = []  # of targets, which the kernels cannot copy
        self._gradients: list[Array] = []

    def clear_gradients(self) -> None:
        """The kernels add to the gradients, and leave them at zero only when they take the step."""
        for gradients in self._gradients:
            gradients.fill(0)

    def add_polyak_update(self, target: TargetNetwork[Any]) -> None:
        tau, parts = self.code.allocate(1), []
        self.code.buffers[-1][0] = target.tau
        for own, source in zip(target.parameters, target.source_parameters, strict=True):
            assert own.stride() == source.stride()
            parts += [((own.data_ptr(), source.data_ptr()), part, MEMORY_PASS) for part in sharding.pieces(own.numel())]
        self.code.begin_stage(target.every or 1)
        for task, share in enumerate(sharding.deal(parts)):
            with self.code.task():
                for addresses, part in share:
                    self.code.emit(ops.POLYAK_UPDATE, *(first + 4 * part.start for first in addresses), tau, len(part))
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
        sums = [Sum(term, place) for term, place in terms if term.op in REDUCTIONS]
        sums += [Sum(node, None) for node in late_nodes if node.op in REDUCTIONS]
        late = list(dict.fromkeys((place.optimizer, place.span) for _, place in late_terms))

        self._gradients += [optimizer.gradients.numpy() for optimizer in optimizers]
        work = self.batch_size * sharding.multiply_adds(graph, sums)
        self.work += work / objective.every
        groups = sharding.independent_groups(graph, sums)
        shards = sharding.row_shards(self.batch_size, graph.sequence_length, work, len(groups))
        if len(shards) == 1:
            gradient = self._add_groups(objective, graph, groups, late)
        else:
            partials = self._add_shards(objective, graph, groups, shards)
            gradient = self._add_sums_over_shards(objective, partials, len(shards), late)
        totals = self._add_decision(objective, graph, gradient, figures, late_terms, late)
        self.code.begin_stage(objective.every)
        for share in gradient.shares:
            with self.code.task():
                for optimizer, part in share:
                    scalars, vectors, decay = optimizer.addresses(part.start)
                    self.code.emit(ops.OPTIMIZER_STEP, scalars, *vectors, decay, len(part))
        return totals

    def _add_groups(self, objective: Objective, graph: Graph, groups: list[list[Sum]], late: Share) -> _Gradient:
        """A task for each group of networks, over all rows. Their weights then never leave one core's cache."""
        owners = {place[:2]: index for index, group in enumerate(groups) for _, place in group if place}
        spans = [(optimizer, span) for optimizer in objective.optimizers for span in optimizer.spans.values()]
        gradient = _Gradient({}, [], [])
        self.code.begin_stage(objective.every)
        for index, group in enumerate(groups):
            with self.code.task():
                assembler = Assembler(self.code, graph, self.batch_size)
                kept = {node: assembler.zeroed(node.width) for node, place in group if place is None}
                direct = [(node, _gradient_at(place.optimizer, place.offset)) for node, place in group if place]
                assembler.run_rows([], [*direct, *kept.items()], range(self.batch_size))
                gradient.kept.update(kept)
                gradient.shares.append(list(sharding.joined(one for one in spans if owners.get(one, 0) == index)))
                gradient.squares.append(self._add_squared_norms(gradient.shares[-1], late))
        return gradient

    def _add_shards(
        self, objective: Objective, graph: Graph, groups: list[list[Sum]], shards: list[range]
    ) -> list[_Partial]:
        """One task for what all rows have in common, and then a task for each shard of each group."""
        code, partials = self.code, []
        code.begin_stage(objective.every)
        with code.task():
            common = Assembler(code, graph, self.batch_size)
            common.prepare_rows([node for group in groups for node, _ in group])
        code.begin_stage(objective.every)
        for group in groups:
            factors: dict[Node, int] = {}
            totals = []
            for one in group:
                if sharding.is_summed_later(one, len(shards[0]), graph.sequence_length):
                    for factor in (own := common.operands(one.node)):
                        factors[factor] = factors.get(factor) or code.allocate_for_rows(factor.width, self.batch_size)
                    partials.append(_Partial(*one, [factors[factor] for factor in own]))
                else:
                    totals.append((one.node, code.allocate_for_shards(one.node.width, len(shards))))
                    partials.append(_Partial(*one, [totals[-1][1]]))
            with code.shard_tasks(shards):
                assembler = Assembler(code, graph, self.batch_size, common.addresses)
                assembler.emit_pass([], totals, shards[0], factors)
        return partials

    def _add_sums_over_shards(
        self, objective: Objective, partials: list[_Partial], shards: int, late: Share
    ) -> _Gradient:
        code, parts = self.code, []
        for optimizer in objective.optimizers:
            for span in optimizer.spans.values():
                own = [one for one in partials if one.place and one.place[:2] == (optimizer, span)]
                widths = [one.node.inputs[1].width for one in own if len(one.addresses) == 2]
                cost = len(widths) * self.batch_size + (3 + (len(own) - len(widths)) * shards) * MEMORY_PASS
                unit = CACHE_LINE_FLOATS * math.lcm(*widths)  # whole rows of a weight
                parts += [(optimizer, span[part.start : part.stop], cost) for part in sharding.pieces(len(span), unit)]
        gradient = _Gradient({}, sharding.deal(parts), [])
        code.begin_stage(objective.every)
        for share in gradient.shares:
            with code.task():
                for node, place, addresses in partials:
                    if place:
                        for part in _within(share, place, node.width):
                            out = _gradient_at(place.optimizer, place.offset + part.start)
                            self._add_sum(out, node, addresses, part, shards)
                    elif share is gradient.shares[0]:
                        gradient.kept[node] = code.allocate(node.width)
                        code.emit(ops.ZERO, gradient.kept[node], node.width)
                        self._add_sum(gradient.kept[node], node, addresses, range(node.width), shards)
                gradient.squares.append(self._add_squared_norms(share, late))
        return gradient

    def _add_sum(self, out: int, node: Node, addresses: list[int], part: range, shards: int) -> None:
        """Add this part of a reduction to `out`, from what the shards have left at those addresses."""
        if len(addresses) == 1:
            self.code.emit(ops.MERGE_SHARDS, out, addresses[0] + 4 * part.start, len(part), shards, padded(node.width))
            return
        rows, (height, width) = self.batch_size, (factor.width for factor in node.inputs)
        first = addresses[0] + 4 * (part.start // width)
        self.code.begin_block(range(rows), chunk=rows)
        self.code.emit(ops.OUTER_SUM, out, first, addresses[1], height, width, len(part) // width, rows)
        self.code.begin_block()

    def _add_squared_norms(self, share: Share, unfinished: Share) -> dict[Optimizer, int]:
        """Emit the squared norm of this share of each gradient, less the parameters that are unfinished."""
        squares = {optimizer: self.code.allocate(1) for optimizer in dict(share)}
        self.code.begin_block()
        for address in squares.values():
            self.code.emit(ops.ZERO, address, 1)
        done = [
            (optimizer, both)
            for optimizer, part in share
            for span in optimizer.spans.values()
            if (both := _overlap(part, span)) and (optimizer, span) not in unfinished
        ]
        for optimizer, part in sharding.joined(done):
            self.code.emit(ops.SQUARED_NORM, squares[optimizer], _gradient_at(optimizer, part.start), len(part))
        return squares

    def _add_decision(
        self,
        objective: Objective,
        graph: Graph,
        gradient: _Gradient,
        figures: Node,
        late_terms: list[tuple[Node, Place]],
        late: Share,
    ) -> Array:
        """One task finishes the gradient and the figures, and ends the update if it is asked to or meets a NaN."""
        code, optimizers = self.code, objective.optimizers
        code.begin_stage(objective.every)
        with code.task():
            assembler = Assembler(code, graph, self.batch_size, gradient.kept)
            values, *terms = assembler.compute_uniform([figures, *(term for term, _ in late_terms)])
            for address, (term, place) in zip(terms, late_terms, strict=True):
                code.emit(ops.ADD_INTO, _gradient_at(place.optimizer, place.offset), address, 0, 0, term.width, 1)
            squares, count = [*gradient.squares, self._add_squared_norms(late, [])], figures.width + len(optimizers)
            record = code.allocate(count)  # stop, the loss, each gradient's norm, the metrics
            code.emit(ops.COPY, record, values, 0, 0, 2, 1)
            code.emit(ops.COPY, record + 4 * (2 + len(optimizers)), values + 8, 0, 0, figures.width - 2, 1)
            for index, optimizer in enumerate(optimizers, start=2):
                total, *others = (own[optimizer] for own in squares if optimizer in own)
                for other in others:
                    code.emit(ops.ADD_INTO, total, other, 0, 0, 1, 1)
                code.emit(ops.GRADIENT_NORM, record + 4 * index, optimizer.scalars.data_ptr(), total)
            totals = np.zeros(count + 1)
            code.emit(ops.RECORD, totals.ctypes.data, record, count, 2 + len(optimizers))
            for optimizer in optimizers:
                code.emit(ops.COUNT_STEP, optimizer.scalars.data_ptr())
        return totals


def _place_of(node: Node, optimizers: Iterable[Optimizer]) -> Place | None:
    for optimizer in optimizers if node.differentiable else ():
        offset = (node.detail - optimizer.values.data_ptr()) // 4
        for span in optimizer.spans.values():
            if offset in span:
                return Place(optimizer, span, offset)
    return None


def _gradient_at(optimizer: Optimizer, offset: int) -> int:
    return optimizer.gradients.data_ptr() + 4 * offset


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _within(share: Share, place: Place, size: int) -> list[range]:
    """Which of the `size` values of a term at that place belong to the share."""
    own = (part for optimizer, part in share if optimizer is place.optimizer)
    shifted = (range(part.start - place.offset, part.stop - place.offset) for part in own)
    return [both for part in shifted if (both := _overlap(part, range(size)))]
