"""Refuses code that works outside PyTorch's operators, where the tracer would miss it and compile something else."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from corral.compiler.graph import UnsupportedError

READS_A_VALUE = "it reads a tensor's value in Python"
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}  # they read the tensors in a list without an operator


class EscapeDetector(TorchFunctionMode):
    """Sees calls of PyTorch's Python functions. It only notes a reason, since the traced code might catch an error."""

    reason: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READERS:
            self.reason = READS_A_VALUE
        elif name == "register_hook":
            self.reason = "it puts a hook on a gradient"
        elif name in _CONSTRUCTORS:
            data = [*args[1 if name == "new_tensor" else 0 :], *kwargs.values()]
            is_conversion = func is torch.as_tensor and isinstance(data[0], Tensor)
            if not is_conversion and any(isinstance(leaf, Tensor) for leaf in tree_leaves(data)):
                self.reason = READS_A_VALUE
        return func(*args, **kwargs)


def check_gradient_is_standard(loss: Tensor) -> None:
    """The compiler differentiates the forward operations, so it would skip a backward pass that is written by hand."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (function := pending.pop()) is None or function in seen:
            continue
        seen.add(function)
        if isinstance(function, BackwardCFunction):
            raise UnsupportedError(f"its {type(function).__name__.removesuffix('Backward')} has a gradient of its own")
        parameter: Any = getattr(function, "variable", None)
        if parameter is not None and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
            raise UnsupportedError("one of its parameters has a hook")
        pending += [source for source, _ in function.next_functions]
