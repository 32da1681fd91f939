"""Chooses the back end: the kernels wherever they can run the losses, and otherwise autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn

from corral.backends.fused import FusedBackend
from corral.backends.steps import Backend, UpdateResult
from corral.compiler.graph import UnsupportedError
from corral.compiler.guards import TraceGuard
from corral.core.notices import notice


class BackendSelector(Backend):
    """
    Args:
        autograd: The back end that runs everything.
        compile_losses: Builds the fused one, or raises `UnsupportedError`.
        network: Holds all the modules that the losses may call.
        owner: The object whose methods the losses are.
        training: Gives a context in which the networks are in training mode, as they must be when traced.
    """

    def __init__(
        self,
        autograd: Backend,
        compile_losses: Callable[[], FusedBackend],
        network: nn.Module,
        owner: object,
        training: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.autograd, self.training = autograd, training
        self.fused: FusedBackend | None = None
        self.fallback_reason: str | None = None
        self.guard = TraceGuard(network, owner)
        try:
            with training(), self.guard.tracing():
                fused = compile_losses()
            if self.guard.owners:
                with training(), self.guard.tracing():
                    fused.check_unchanged()
            self.fused = fused
        except UnsupportedError as error:
            self.fallback_reason = str(error)

    def train_minibatches(self, count: int, done: int) -> UpdateResult:
        if self.fused and self.guard.is_trace_due(count):
            try:
                with self.training(), self.guard.tracing():
                    self.fused.check_unchanged()
            except UnsupportedError as error:
                self.fused, self.fallback_reason = None, str(error)
                notice(f"Updates go on through PyTorch's autograd, which is slower: {error}.")
        return (self.fused or self.autograd).train_minibatches(count, done)
