"""Runs PyTorch code once, on an example minibatch, and builds the graph of what it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from corral.compiler.escapes import READS_A_VALUE, EscapeDetector
from corral.compiler.graph import Graph, Node, UnsupportedError
from corral.compiler.operators import BOOLEAN_OPERATORS, OPERATORS
from corral.compiler.values import MIXES_ROWS, Value
from corral.core.spaces import Array

# These read no tensor's values and draw no random numbers, so their result is a constant.
_FACTORIES = {"lift_fresh", "scalar_tensor", "arange", "linspace", "eye", "zeros", "ones", "full"}
_FACTORIES |= {name for fill in ("zeros", "ones", "full") for name in (f"{fill}_like", f"new_{fill}")}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split"}
_EXACT_TYPES = (torch.float32, torch.bool, torch.int32, torch.int64)  # the kernels hold them all as float32
_LARGEST_INTEGER = 2**12  # a product of larger ones may be rounded in float32
_LARGE_INTEGERS = "it computes with large integers"
_UNSET = -1  # the id of a value that the graph does not have


class _Storage(NamedTuple):
    """The ids of the values in a traced tensor's memory: of all, or of one row where rows follow each other."""

    ids: Array
    per_row: bool


class Tracer(TorchDispatchMode):
    """Sees each operator after PyTorch has decomposed it, whichever module or function called it.

    A tensor that the traced code did not make, such as a parameter, becomes a node that reads its memory in each
    step. Python numbers become constants.
    """

    def __init__(
        self, rows: int, normal_table: Callable[[int, int], Tensor] | None = None, sequence_length: int = 1
    ) -> None:
        """
        Args:
            rows: How many rows the example has; at least 2.
            normal_table: Gives a table of normal numbers for the n-th `torch.randn_like`, with that many columns.
            sequence_length: How many steps each of the example's sequences has.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.rows, self.normal_table = Graph(sequence_length), rows, normal_table
        self.memory: dict[Node, Tensor] = {}  # the tensor behind each memory node
        self._storages: dict[int, _Storage] = {}
        self._tensors: list[Tensor] = []  # held, so that no address is used twice
        self._checks: list[Tensor] = []
        self._draws = 0
        self._refusal: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    @staticmethod
    def running() -> "Tracer | None":
        """The one that is tracing the caller."""
        mode = _get_current_dispatch_mode()
        return mode if isinstance(mode, Tracer) else None

    def standing_for(self, example: Tensor, node: Node) -> Tensor:
        """Make a new, contiguous tensor stand for a per-row node."""
        self._bind(example, node.ids, per_row=True)
        return example

    def input(self, table: Tensor) -> Tensor:
        """An example tensor that stands for the minibatch's rows of a float32 table."""
        example = torch.zeros(self.rows, *table.shape[1:])
        if example.numel():
            assert table[0].is_contiguous()
            width, place = table[0].numel(), (table.data_ptr(), table.stride(0))
            self._bind(example, self.graph.node("table", width=width, per_row=True, detail=place).ids, per_row=True)
            self._tensors.append(table)
        return example

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the function under this tracer."""
        detector = EscapeDetector()
        with self, detector:
            result = function(*arguments)
        if self._refusal:  # the function has caught it, and taken another path than it does in PyTorch
            raise self._refusal
        if detector.reason:
            raise UnsupportedError(detector.reason)
        return result

    def value(self, tensor: Tensor) -> Value:
        shape, strides = list(tensor.shape), tensor.stride()
        if not tensor.numel():
            return Value(self.graph, np.zeros(shape, np.int64), shape, None)
        storage, offset, row_axis = self._storages.get(_address(tensor)), int(tensor.storage_offset()), None
        if storage is None:
            if tensor.dtype != torch.float32:
                return self._constant(tensor)
            span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            storage, offset = _Storage(self._memory_node(tensor, span).ids, per_row=False), 0
        if storage.per_row:
            steps = list(zip(shape, strides, strict=True))
            if (self.rows, len(storage.ids)) not in steps:
                raise UnsupportedError(MIXES_ROWS)
            row_axis = steps.index((self.rows, len(storage.ids)))
            shape[row_axis] = 1
        if offset + sum((length - 1) * step for length, step in zip(shape, strides, strict=True)) >= len(storage.ids):
            raise UnsupportedError(MIXES_ROWS)
        ids = np.lib.stride_tricks.as_strided(storage.ids[offset:], shape, [8 * stride for stride in strides])
        if storage.ids[0] == _UNSET:
            raise UnsupportedError("it reads a tensor that the kernels do not compute")
        value = Value(self.graph, ids, tensor.shape, row_axis)
        return value if _passes_gradient(tensor) else value.detach()

    def _memory_node(self, tensor: Tensor, span: int) -> Node:
        learns = _passes_gradient(tensor)
        node = self.graph.node("memory", width=span, per_row=False, detail=tensor.data_ptr(), differentiable=learns)
        self.memory[node] = tensor.detach()  # this keeps the memory, even if the tensor is given other data
        return node

    def _constant(self, tensor: Tensor) -> Value:
        _check_type(tensor)
        with torch._C.DisableTorchFunction():  # or the detector would take this read for the traced code's
            values = tensor.detach().numpy()
        if tensor.dtype != torch.float32 and (values.astype(np.float32) != values).any():
            raise UnsupportedError(_LARGE_INTEGERS)
        return Value.constant(self.graph, values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.noting_refusals():
            return self._trace_operator(func, args, kwargs or {})

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """`run` raises what is raised in here, even if the traced code catches it."""
        try:
            yield
        except Exception as error:
            self._refusal = error
            raise

    def _trace_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name in _FACTORIES:
            result = func(*args, **kwargs)
            return self._output(result, self._constant(result))
        if func.is_view or name in _UNMARKED_VIEWS:
            if func._overloadname == "dtype":
                raise UnsupportedError("it reinterprets a tensor's bits")
            return func(*args, **kwargs)
        if name in ("empty", "empty_like", "new_empty"):
            result = func(*args, **kwargs)
            self._bind(result, np.full(result.numel(), _UNSET), per_row=False)
            return result
        if name in ("randn", "randn_like", "normal_"):
            return self._normal(name, func, args, kwargs)
        if name == "_is_all_true":  # torch.distributions checks its arguments so; the guard against NaN covers that
            self._checks.append(torch.tensor(True))
            return self._checks[-1]
        if name == "_local_scalar_dense" and _address(args[0]) in map(_address, self._checks):
            return True
        in_place = name.endswith("_")
        lower = OPERATORS.get(name.removesuffix("_"))
        if name.removesuffix("_") in BOOLEAN_OPERATORS and args[0].dtype == torch.bool:
            lower = BOOLEAN_OPERATORS[name.removesuffix("_")]
        if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            lower = None
        if name == "_local_scalar_dense":
            raise UnsupportedError(READS_A_VALUE)
        if lower is None or "out" in kwargs:
            raise UnsupportedError(f"it uses {name}")
        if in_place and not self._is_whole_storage(args[0]):
            raise UnsupportedError(f"it changes a parameter, a buffer or a part of a tensor with {name}")
        if in_place and not _passes_gradient(args[0]) and self._has_gradient(args[0]):
            raise UnsupportedError(f"it hides {name} from autograd")
        traced_args, traced_kwargs = tree_map_only(Tensor, self.value, (args, kwargs))
        values, results = lower(*traced_args, **traced_kwargs), func(*args, **kwargs)
        if isinstance(results, Tensor):
            if results.dtype == torch.bool and name.startswith("add"):
                values = values.apply("ne", 0)
            if not results.is_floating_point() and any(
                type(one) is int and abs(one) > _LARGEST_INTEGER for one in args
            ):
                raise UnsupportedError(_LARGE_INTEGERS)
            return self._output(results, values, in_place)
        return tuple(self._output(result, value) for result, value in zip(results, values, strict=True))

    def _has_gradient(self, tensor: Tensor) -> bool:
        """Whether any value in its memory depends on a parameter."""
        ids = self._storages[_address(tensor)].ids
        return any(self.graph.nodes[owner].differentiable for owner in np.unique(self.graph.owners(ids)))

    def _is_whole_storage(self, tensor: Tensor) -> bool:
        storage = self._storages.get(_address(tensor))
        whole = storage is not None and tensor.numel() == len(storage.ids) * (self.rows if storage.per_row else 1)
        return whole and tensor.is_contiguous()

    def _normal(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        shape = tuple(args[0] if name == "randn" else args[0].shape)
        is_standard = name != "normal_" or (len(args) == 1 and self._is_whole_storage(args[0]))
        if self.normal_table is None or shape[:1] != (self.rows,) or not is_standard or kwargs.get("generator"):
            raise UnsupportedError(f"it uses {name}")
        example = self.input(self.normal_table(self._draws, int(np.prod(shape[1:])))).view(shape)
        self._draws += 1
        return self._output(args[0], self.value(example), in_place=True) if name == "normal_" else example

    def _output(self, result: Tensor, value: Value | None, in_place: bool = False) -> Tensor:
        """Note which values a result holds. It is laid out with the rows outermost, so that views keep them apart."""
        _check_type(result)
        if value is None:
            self._bind(result, np.full(result.numel(), _UNSET), per_row=False)
            return result
        value = Value(self.graph, value.ids, result.shape, value.row_axis)
        if in_place and value.row_axis:
            raise UnsupportedError(MIXES_ROWS)
        if value.row_axis:
            result = result.movedim(value.row_axis, 0).contiguous().movedim(0, value.row_axis)
        else:
            result = result.contiguous()
        self._bind(result, value.expanded().flatten(), value.per_row)
        return result

    def _bind(self, tensor: Tensor, ids: Array, per_row: bool) -> None:
        if tensor.numel():
            self._storages[_address(tensor)] = _Storage(ids, per_row)
            self._tensors.append(tensor)

    def scalars(self, tensors: Any) -> Node:
        """One uniform node with the value of each of these tensors, which have one element each."""
        values = [self.value(tensor) for tensor in tree_leaves(tensors)]
        return self.graph.take(np.array([value.ids.item() for value in values]), per_row=False)


def _check_type(tensor: Tensor) -> None:
    if tensor.dtype not in _EXACT_TYPES:
        raise UnsupportedError(f"it computes in {tensor.dtype}")


def _passes_gradient(tensor: Tensor) -> bool:
    """`requires_grad` does not tell, since it also holds for a view that was taken under `no_grad`."""
    is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    return torch.is_grad_enabled() and (is_parameter or tensor.grad_fn is not None)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
