"""PyTorch's global generator, which weight initialisation and dropout draw from, lent to one thread at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from corral.core.cores import TORCH_GENERATOR_LOCK, TORCH_GENERATOR_USERS


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator and that of `device`, then put them back. `torch.manual_seed` would reseed every GPU."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    TORCH_GENERATOR_USERS.append(threading.get_ident())
    try:
        with TORCH_GENERATOR_LOCK, torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield
    finally:
        TORCH_GENERATOR_USERS.remove(threading.get_ident())
