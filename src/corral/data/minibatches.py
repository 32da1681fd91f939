"""What a back end asks of the data that an algorithm learns from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.compiler.graph import UnsupportedError
from corral.core.spaces import Array
from corral.nn.preprocessing import Preprocessor


class DataSource(ABC):
    """Gives the same minibatches in two forms: as tensors for autograd, and as tables for the kernels.

    A table is a float32 matrix that keeps its address for the life of the source. A minibatch is some rows of each.
    """

    batch_size: int
    sequence_length = 1  # in the rows that `fill_tables` gives, each sequence's steps follow each other
    repeats_rows: bool  # whether a row of the tables can be in several minibatches of one update

    @abstractmethod
    def minibatches(self) -> Iterator[Any]:
        """Those of the current update, on the policy's device. Their shapes never change."""

    @abstractmethod
    def tables(self) -> dict[str, Tensor]:
        """Allocate the tables, or raise `UnsupportedError`."""

    @abstractmethod
    def fill_tables(self) -> Array:
        """Write the current update's data. Returns the rows of each minibatch, as (minibatches, `batch_size`)."""

    @abstractmethod
    def unpack(self, rows: dict[str, Tensor]) -> Any:
        """A minibatch like those of `minibatches`, from some rows of each table."""


def input_table(preprocessor: Preprocessor, rows: int) -> Tensor:
    """For that many observations, as `kernels.acting.encode` writes them: stacked and normalised, key after key."""
    if preprocessor.images:
        raise UnsupportedError("it sees images")
    # NumPy asks for huge pages, with which reading rows at random misses the TLB far less often.
    return torch.from_numpy(np.zeros((rows, preprocessor.stack * preprocessor.columns), np.float32))


def inputs_by_key(preprocessor: Preprocessor, rows: Tensor) -> dict[str, Tensor]:
    """Rows of such a table, as an encoder takes them."""
    stack = preprocessor.stack
    return {
        part.leaf.name: rows[:, stack * part.columns.start : stack * part.columns.stop] for part in preprocessor.vectors
    }
