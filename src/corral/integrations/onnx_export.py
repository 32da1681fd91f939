"""A policy as one ONNX file, from raw observations to actions, which is checked before it is written."""

import copy
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.cores import torch_threads
from corral.core.errors import ExportError, InputError, import_extra
from corral.core.files import write_atomically
from corral.core.spaces import Array, Leaf
from corral.nn.policy import Policy
from corral.runs.storage.loading import load

OPSET = 18
_TOLERANCE = 1e-4  # of the largest value; the two runtimes add in different orders
_TIES = 0.02  # the share of choices and resized pixels that may fall on the other side of a tie
_CHECKED_BATCHES = (1, 5)
_CHECKED_STEPS = 25  # beyond those that fill the frame stack


def export_onnx(policy: Policy | str | Path, out: str | Path, trust: bool = False) -> Path:
    """Write the most likely actions of a policy, a policy file or a run folder as ONNX.

    The inputs are `observation` and `state`, and the outputs `action` and `next_state`, each with the batch
    first. A nested space has one for each key, as in `observation.lidar`. Only a policy with a frame stack
    or a memory has a state, which is zeros where an episode starts.

    Args:
        policy: A `Policy`, or the path of a policy file or a run folder.
        out: The file to write, whose path is returned.
        trust: Allow the code that someone else's policy names, such as its encoder.
    """
    out = Path(out).expanduser()
    if not isinstance(policy, Policy):
        if Path(policy).expanduser().resolve() == out.resolve():
            raise InputError(f"{out} is the policy itself. Choose another name for the ONNX file.")
        policy = load(policy, trust)
    write_atomically(out, to_onnx(policy))
    return out


def to_onnx(policy: Policy, metadata: Mapping[str, str] | None = None) -> bytes:
    """The file's contents, once onnxruntime has acted with them as the policy does."""
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    graph = _FlatPolicy(copy.deepcopy(policy).cpu()).eval()
    data = _convert(graph, metadata or {})
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        with torch_threads(1):  # on batches this small, threads only wait for each other
            _check(graph, runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"]))
    except ExportError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise ExportError(f"onnxruntime cannot run the exported policy: {_first_line(error)}") from error
    return data


class _FlatPolicy(nn.Module):
    """The policy with flat arguments, and with its whole state in one float32 matrix."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.leaves = policy, policy.preprocessor.used_leaves
        self.parts = {name: (part.shape[1:], part.dtype) for name, part in policy.initial_state(1).items()}
        self.widths = [math.prod(shape) for shape, _ in self.parts.values()]
        # With action_mask="env", the keys are already `observation` and `action_mask`.
        prefix = "" if policy.settings.action_mask == "env" else "observation"
        self.inputs = [_name(prefix, leaf) for leaf in self.leaves]
        self.outputs = [_name("action", leaf) for leaf in policy.coding.layout.leaves]
        if self.parts:
            self.inputs.append("state")
            self.outputs.append("next_state")

    def blank_state(self, rows: int) -> list[Array]:
        """The inputs that follow the observation at the start of an episode."""
        return [np.zeros((rows, sum(self.widths)), np.float32)] if self.parts else []

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        observation = {leaf.name: value for leaf, value in zip(self.leaves, inputs, strict=False)}
        actions, state = self.policy(observation, self.unpack(inputs[-1]) if self.parts else {})
        return [*actions, self.pack(state)] if self.parts else list(actions)

    def pack(self, state: Mapping[str, Tensor]) -> Tensor:
        parts = zip(self.parts, self.widths, strict=True)
        return torch.cat([state[name].reshape(-1, width).float() for name, width in parts], dim=1)

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        parts = zip(self.parts.items(), packed.split(self.widths, dim=1), strict=True)
        return {name: part.reshape(-1, *shape).to(dtype) for (name, (shape, dtype)), part in parts}


def _name(prefix: str, leaf: Leaf) -> str:
    return ".".join(part for part in (prefix, leaf.name) if part)


def _convert(graph: _FlatPolicy, metadata: Mapping[str, str]) -> bytes:
    generator, rows = np.random.default_rng(0), 2  # PyTorch would fix a batch size of 1 for good
    inputs = [torch.from_numpy(_sample(leaf, rows, generator)) for leaf in graph.leaves]
    inputs += map(torch.from_numpy, graph.blank_state(rows))
    batch = torch.export.Dim("batch")
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (inputs,),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=([{0: batch} for _ in inputs],),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"PyTorch cannot export this policy: {_first_line(error)}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    return bytes(model.SerializeToString())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of much that does not concern us, and the check finds what does."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _first_line(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:300]


def _sample(leaf: Leaf, rows: int, generator: np.random.Generator) -> Array:
    space, shape = leaf.space, (rows, *leaf.shape)
    if isinstance(space, spaces.Box):
        low, high = (np.clip(bound.astype(float), -1e30, 1e30) for bound in (space.low, space.high))
        inside = generator.uniform(low, high + (leaf.dtype.kind != "f"), shape)
        values = np.where(high - low < 1e6, inside, generator.normal(size=shape)).clip(low, high)
        return (values if leaf.dtype.kind == "f" else np.floor(values)).astype(leaf.dtype)
    sizes = (
        2 if isinstance(space, spaces.MultiBinary) else space.n if isinstance(space, spaces.Discrete) else space.nvec
    )
    return np.asarray(generator.integers(sizes, size=shape) + getattr(space, "start", 0), leaf.dtype)


def _check(graph: _FlatPolicy, session: Any) -> None:
    """Give both the same observations. Each step starts from `predict`'s state, so errors cannot grow."""
    policy, generator = graph.policy, np.random.default_rng(1)
    layout, actions = policy.preprocessor.layout, policy.coding.layout
    differing: dict[str, list[float]] = defaultdict(list)
    for rows in _CHECKED_BATCHES:
        state, packed = None, graph.blank_state(rows)
        for _ in range(policy.settings.frame_stack + _CHECKED_STEPS):
            batches = {leaf.name: _sample(leaf, rows, generator) for leaf in graph.leaves}
            if mask := policy.preprocessor.mask_leaf:
                allowed = batches[mask.name].reshape(rows, -1)
                allowed[policy.coding.without_a_choice(allowed != 0)] = 1
            found = session.run(None, dict(zip(graph.inputs, [*batches.values(), *packed], strict=True)))
            observation = layout.unflatten([batches.get(leaf.name) for leaf in layout.leaves])
            action, state = policy.predict(observation, state)
            pairs = list(zip(graph.outputs, found, actions.flatten(action), strict=False))
            if state:
                parts = graph.unpack(torch.from_numpy(found[-1]))
                pairs += [(f"state ({name})", parts[name].numpy(), state[name]) for name in state]
                packed = [graph.pack({name: torch.from_numpy(part) for name, part in state.items()}).numpy()]
            for name, theirs, ours in pairs:
                differing[name].append(_share_that_differs(name, theirs, ours))
    for name, shares in differing.items():
        if np.mean(shares) > _TIES:
            raise _mismatch(name, f"in {np.mean(shares):.0%} of its values")


def _share_that_differs(name: str, found: Array, expected: Array) -> float:
    """Whole numbers may differ now and then. Others must be close, or this raises."""
    if found.shape != expected.shape:
        raise _mismatch(name, f"in shape, {found.shape} against {expected.shape}")
    if expected.dtype.kind != "f":
        return float((found != expected).mean())
    error = np.abs(found.astype(float) - expected).max()
    tolerance = max(_TOLERANCE, float(np.finfo(expected.dtype).eps))
    if not error <= tolerance * max(1.0, float(np.abs(expected).max())):
        raise _mismatch(name, f"by {error:.3g}")
    return 0.0


def _mismatch(name: str, how: str) -> ExportError:
    return ExportError(f"The exported {name} differs from predict's {how}. Nothing was written.")
