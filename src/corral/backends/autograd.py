"""Gradient steps through PyTorch's autograd, for any network and device. On a GPU each can be replayed as a graph."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from corral.backends.steps import Backend, Objective, Step, UpdateResult
from corral.data.minibatches import DataSource
from corral.nn.cuda_graphs import CudaGraph
from corral.nn.network import Network

_GPU_STEPS_BETWEEN_LOOKS = 16  # asking whether the update has stopped makes the host wait for the device


class AutogradBackend(Backend):
    """
    Args:
        steps: What a gradient step consists of, in order.
        source: Gives the minibatches.
        network: The one that learns.
        cuda_graphs: On a GPU, record each loss's step once and replay it.
        training: Gives a context in which the networks are in training mode, with seeded dropout.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        source: DataSource,
        network: Network,
        cuda_graphs: bool,
        training: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.steps, self.source, self.training = steps, source, training
        self.running = torch.ones((), dtype=torch.bool, device=next(network.parameters()).device)
        self.objectives = {step.name: step for step in steps if isinstance(step, Objective)}
        self.graphs = {
            name: CudaGraph(functools.partial(self.minimize, objective), network, cuda_graphs)
            for name, objective in self.objectives.items()
        }
        self.figure_names: dict[str, list[str]] = {}

    def train_minibatches(self, count: int, done: int) -> UpdateResult:
        records: dict[str, list[Tensor]] = {name: [] for name in self.objectives}
        look_every = 1 if self.running.is_cpu else _GPU_STEPS_BETWEEN_LOOKS
        for objective in self.objectives.values():
            for optimizer in objective.optimizers:
                optimizer.prepare()
        self.running.fill_(True)
        begun = []
        with self.training():
            for number, batch in enumerate(itertools.islice(self.source.minibatches(), count), start=done + 1):
                begun.append(self.running.clone())
                for step in (step for step in self.steps if step.every and number % step.every == 0):
                    if isinstance(step, Objective):
                        records[step.name].append(self.graphs[step.name](batch))
                    elif not self.running.is_cpu or self.running:
                        step.polyak_update(step.tau)
                if len(begun) % look_every == 0 and not self.running:
                    break
        totals: dict[str, tuple[float, int]] = {}
        finite = True
        for name, rows in records.items():
            table = torch.stack(rows).cpu().double() if rows else torch.zeros(0, 1)
            if len(table := table[table[:, 0] > 0, 1:]):
                finite &= bool(table[:, : 1 + len(self.objectives[name].optimizers)].isfinite().all())
                sums = zip(self.figure_names[name], table.sum(0).tolist(), strict=True)
                totals |= {figure: (total, len(table)) for figure, total in sums}
        return UpdateResult(int(torch.stack(begun).sum()), totals, finite)

    def minimize(self, objective: Objective, batch: Any) -> Tensor:
        """One step on one loss, with fixed shapes and no host sync. Returns whether it was reached, and its figures."""
        output, optimizers = objective.compute(batch), objective.optimizers
        self.figure_names[objective.name] = objective.figure_names(output)
        for optimizer in optimizers:
            optimizer.gradients.zero_()
        parameters = [part for one in optimizers for part in one.parameters.values() if part.requires_grad]
        if parameters and output.loss.requires_grad:
            torch.autograd.backward(output.loss, inputs=parameters)
        with torch.no_grad():
            norms = [torch.linalg.vector_norm(optimizer.gradients) for optimizer in optimizers]
            figures = self.running, output.loss, *norms, *output.metrics.values()
            record = torch.stack([figure.float().reshape(()) for figure in figures])
            self.running &= record[1 : 2 + len(norms)].isfinite().all() & ~output.stop
            for optimizer, norm in zip(optimizers, norms, strict=True):
                optimizer.step(norm, self.running)
        return record
