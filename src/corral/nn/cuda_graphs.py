"""CUDA graphs: the hundreds of small kernels of a step are recorded once, and then launched as one."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from corral.core.notices import notice
from corral.nn.network import Network

_WARM_UP_CALLS = 2  # in which cuDNN, cuBLAS and autograd set up what cannot be recorded


def why_no_graphs(network: Network) -> str | None:
    """A replay runs no Python. It would silently freeze a user's module that counts its calls or draws from NumPy."""
    for part in network.modules():
        is_users_network = part is network and not type(part).__module__.startswith("corral.")
        if (is_users_network or hasattr(part, "keeps_its_weights")) and not getattr(part, "capturable", False):
            return f"{type(part).__name__} does not set capturable = True"
    return None


class CudaGraph:
    """Calls `function`, and on CUDA soon replays it. Either way the same inputs give the same bits.

    The arguments are tensors on any device, also inside tuples, lists and dicts. Their shapes, and all
    arguments that are no tensors, must never change. Any other tensor that the function uses may change only
    in place.
    """

    def __init__(self, function: Callable[..., Tensor], network: Network, enabled: bool) -> None:
        self.function, self.parameters = function, list(network.parameters())
        self.device = self.parameters[0].device
        self.enabled = enabled and not why_no_graphs(network)
        self.recording: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self.arguments: tuple[Any, ...] = ()
        self.trainable: list[bool] = []
        self.calls = 0

    def __call__(self, *arguments: Any) -> Tensor:
        if self.device.type != "cuda":
            return self.function(*arguments)
        self._copy_in(arguments)
        if self.trainable != (trainable := [parameter.requires_grad for parameter in self.parameters]):
            self.trainable, self.recording, self.calls = trainable, None, 0  # the user has frozen a part
        self.calls += 1
        if self.enabled and not self.recording and self.calls > _WARM_UP_CALLS:
            self._record()
        if not self.recording:
            with _deterministic_cudnn(), _on_side_stream(self.device):
                output = self.function(*self.arguments)
        else:
            graph, output = self.recording
            graph.replay()
        return output.clone()

    def _copy_in(self, arguments: tuple[Any, ...]) -> None:
        if not self.arguments:
            self.arguments = tree_map_only(Tensor, lambda given: torch.empty_like(given, device=self.device), arguments)
            self.leaves = tree_leaves(self.arguments)
        for own, given in zip(self.leaves, tree_leaves(arguments), strict=True):
            if isinstance(own, Tensor) and own.numel():
                own.copy_(given, non_blocking=True)

    def _record(self) -> None:
        """Recording runs no kernel, so one that fails has changed nothing."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # the graph cannot reuse the memory that the warm-up left
        try:
            with _deterministic_cudnn(), _on_side_stream(self.device), _capturing(graph):
                output = self.function(*self.arguments)
        except RuntimeError as error:
            notice(f"Going on without a CUDA graph, which is slower: {str(error).splitlines()[0]}")
            self.enabled = False
        else:
            self.recording = graph, output


@contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot record."""
    usual, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(usual)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        usual.wait_stream(side)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph`, guarded against two things that spoil a capture and leave PyTorch unusable.

    A wait for the device raises before it reaches CUDA, and the garbage collector frees no older graph.
    """
    collecting, sync_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        with torch.inference_mode(False):  # the random generator's tensors outlive this graph
            graph.capture_begin(capture_error_mode="thread_local")
        gc.disable()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            if collecting:
                gc.enable()
            graph.capture_end()
