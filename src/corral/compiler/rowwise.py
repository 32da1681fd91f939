"""Compiles a function that treats each row of a matrix on its own, as acting does."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from corral.compiler.assembly import Assembler, Code
from corral.compiler.graph import REDUCTIONS, Node, UnsupportedError
from corral.compiler.tracing import Tracer
from corral.compiler.values import MIXES_ROWS
from corral.kernels import interpreter

_EXAMPLE_ROWS = 3


class RowwiseProgram:
    """`outputs[:] = function(inputs)`, for `kernels.interpreter.run_blocks`. Raises `UnsupportedError`.

    Args:
        function: From a matrix to a matrix with as many rows, in PyTorch.
        rows: How many rows the inputs have.
        columns: How many columns.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], rows: int, columns: int) -> None:
        self.function, self.inputs = function, np.zeros((rows, columns), np.float32)
        self.tracer, result = self._trace()
        self.signature = self.tracer.graph.signature()
        if any(node.op in REDUCTIONS for node in self.tracer.graph.ancestors([result])):
            raise UnsupportedError(MIXES_ROWS)
        self.outputs, self.code = np.zeros((rows, result.width), np.float32), Code()
        self.code.begin_block()
        [address] = Assembler(self.code, self.tracer.graph, rows).run_rows([result], [], range(rows))
        self.code.emit(interpreter.STORE, self.outputs.ctypes.data, address, result.width)
        self.arrays = *self.code.tables(), np.arange(rows), self.inputs, self.outputs

    def _trace(self) -> tuple[Tracer, Node]:
        tracer = Tracer(_EXAMPLE_ROWS)
        with torch.inference_mode(False), torch.no_grad():
            value = tracer.value(tracer.run(self.function, tracer.input(torch.from_numpy(self.inputs))))
        if value.row_axis != 0:
            raise UnsupportedError(MIXES_ROWS)
        return tracer, value.node()

    def check_unchanged(self) -> None:
        """Raise if the function no longer computes what was compiled."""
        if self._trace()[0].graph.signature() != self.signature:
            raise UnsupportedError("it does not compute the same in every step")
