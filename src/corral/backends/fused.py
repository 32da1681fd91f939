"""Gradient steps on the CPU kernels: the losses are compiled from their PyTorch code, and an update is one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.backends.stages import Stages
from corral.backends.steps import Backend, LossOutput, Objective, Step, UpdateResult
from corral.compiler.escapes import check_gradient_is_standard
from corral.compiler.graph import UnsupportedError
from corral.compiler.tracing import Tracer
from corral.core.lazy import LazyMapping
from corral.core.load import spare_cores
from corral.data.minibatches import DataSource
from corral.kernels.interpreter import NOT_FINITE, RUNNING
from corral.kernels.update import MOST_THREADS, UpdateRunner

# Multiply-adds for each thread in one call, below which starting it costs more than it saves.
WORTH_A_THREAD = 15 * 10**6


class FusedBackend(Backend):
    """Raises `UnsupportedError` where the kernels cannot run a loss.

    Args:
        steps: What a gradient step consists of, in order.
        source: Gives the minibatches.
        generator: Draws the numbers of `torch.randn_like` in a loss.
        threads: How many may work on an update. The result is the same for any number.
    """

    def __init__(self, steps: Sequence[Step], source: DataSource, generator: np.random.Generator, threads: int) -> None:
        if source.batch_size < 2:
            raise UnsupportedError("its minibatches have one row")
        self.steps, self.source, self.generator = steps, source, generator
        self.tables = source.tables()
        self.normal_tables: dict[tuple[str, int], Tensor] = {}
        self.stages = Stages(source.batch_size, min(threads, MOST_THREADS))
        self.traces = {step.name: self._trace(step) for step in steps if isinstance(step, Objective)}
        self.signatures = {name: tracer.graph.signature() for name, (tracer, _) in self.traces.items()}
        self.records = []
        for step in steps:
            if isinstance(step, Objective):
                tracer, output = self.traces[step.name]
                self.records.append((step.figure_names(output), self.stages.add_objective(step, tracer, output)))
            elif step.every:
                self.stages.add_polyak_update(step)
        self.runner = UpdateRunner(self.stages.code.program())
        self.threads = min(threads, self.stages.code.most_tasks)
        self.stages.clear_gradients()

    def _trace(self, objective: Objective) -> tuple[Tracer, LossOutput]:
        def normal_table(draw: int, width: int) -> Tensor:
            rows = len(next(iter(self.tables.values())))
            return self.normal_tables.setdefault((objective.name, draw), torch.zeros(rows, width))

        def compute(tables: dict[str, Tensor]) -> Any:
            return objective.compute(self.source.unpack(tables))

        source = self.source
        tracer = Tracer(source.batch_size, None if source.repeats_rows else normal_table, source.sequence_length)
        with torch.inference_mode(False), torch.enable_grad():
            output = tracer.run(compute, {name: tracer.input(table) for name, table in self.tables.items()})
        check_gradient_is_standard(output.loss)
        return tracer, output

    def check_unchanged(self) -> None:
        """Raise if the losses no longer compute what was compiled, as where they use a Python number that changes."""
        if not all(own.equal(source) for own, source in self.stages.fixed_buffers):
            raise UnsupportedError("a buffer of its target network changes, and is no float32 tensor")
        for step in self.steps:
            if isinstance(step, Objective) and self._trace(step)[0].graph.signature() != self.signatures[step.name]:
                raise UnsupportedError(f"{step.name} does not compute the same in every step")

    def train_minibatches(self, count: int, done: int) -> UpdateResult:
        order = self.source.fill_tables()[:count]
        for table in self.normal_tables.values():
            self.generator.standard_normal(dtype=np.float32, out=table.numpy())
        threads = spare_cores(min(self.threads, int(count * self.stages.work / WORTH_A_THREAD)))
        steps, status = self.runner.run(order, done, threads)
        if status != RUNNING:
            self.stages.clear_gradients()
        rows = []
        for names, sums in self.records:
            rows.append((names, sums.tolist()))
            sums.fill(0)
        return UpdateResult(steps, LazyMapping(_totals, rows), status != NOT_FINITE)


def _totals(rows: list[tuple[list[str], list[float]]]) -> dict[str, tuple[float, int]]:
    return {
        name: (total, int(reached))
        for names, (_, *figures, reached) in rows
        if reached
        for name, total in zip(names, figures, strict=True)
    }
