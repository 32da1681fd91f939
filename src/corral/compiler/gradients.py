"""Reverse-mode differentiation of a graph. The gradient of a node is another node of the same shape."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from corral.compiler.graph import Graph, Node, Stride
from corral.kernels.recurrent import LSTM_GATES


def differentiate(graph: Graph, loss: Node, parameters: list[Node]) -> dict[Node, list[Node]]:
    """For each of these memory nodes that the loss depends on, the uniform nodes whose sum is its gradient."""
    nodes = graph.ancestors([loss], lambda node: not node.differentiable)
    wanted = set(parameters)
    for node in nodes:
        if node.differentiable and wanted.intersection(node.inputs):
            wanted.add(node)
    terms = {loss: [graph.constant(1)]} if loss in wanted else {}
    for node in reversed(nodes):
        if node.inputs and node in terms:
            gradient = functools.reduce(lambda a, b: graph.node("add", a, b), terms.pop(node))
            for source, term in _input_gradients(graph, node, gradient):
                if source in wanted:
                    terms.setdefault(source, []).append(term)
    return terms


def _input_gradients(graph: Graph, node: Node, gradient: Node) -> Iterator[tuple[Node, Node]]:
    if node.op == "take":
        for index, source in enumerate(node.inputs):
            runs = tuple(run._replace(source=0) for run in node.detail if run.source == index)
            term = graph.sum_rows(gradient) if node.per_row and not source.per_row else gradient
            if source.width != node.width or runs != (Stride(0, 0, 0, node.width, 1),):
                term = graph.node("scatter", term, width=source.width, detail=runs)
            yield source, term
    elif node.op == "matmul":
        yield from _matmul_gradients(graph, node, gradient)
    elif node.op == "result":  # a loss reads only the hidden state of a scan
        yield from _scan_gradients(graph, node.inputs[0], gradient)
    else:
        yield from zip(node.inputs, _RULES[node.op](graph, node, gradient, *node.inputs), strict=False)


def _matmul_gradients(graph: Graph, node: Node, gradient: Node) -> Iterator[tuple[Node, Node]]:
    x, weight, *bias = node.inputs
    yield from _parameter_gradients(graph, gradient, x, weight, *bias)
    yield x, graph.node("matmul", gradient, _flipped(graph, weight, x.width), width=x.width)


def _scan_gradients(graph: Graph, scan: Node, gradient: Node) -> Iterator[tuple[Node, Node]]:
    (fresh, weight, bias, keep), size = scan.inputs, scan.detail.size
    before, saved = graph.result(scan, "before", size), graph.result(scan, "saved", size)
    operands = scan, _flipped(graph, weight, size), keep, before, saved, gradient
    d_fresh = graph.node("scan_backward", *operands, detail=scan.detail)
    d_recalled = d_fresh if scan.detail.gate_count == LSTM_GATES else graph.result(d_fresh, "recalled", scan.width)
    yield from _parameter_gradients(graph, d_recalled, before, weight, bias)
    yield fresh, d_fresh


def _parameter_gradients(
    graph: Graph, gradient: Node, x: Node, weight: Node, *bias: Node
) -> Iterator[tuple[Node, Node]]:
    """From the gradient of x @ weight + bias."""
    if weight.op == "transpose":  # stored as PyTorch stores a Linear's
        yield weight.inputs[0], graph.node("outer_sum", gradient, x, width=weight.width, per_row=False)
    else:
        yield weight, graph.node("outer_sum", x, gradient, width=weight.width, per_row=False)
    for source in bias:
        yield source, graph.sum_rows(gradient)


def _flipped(graph: Graph, weight: Node, height: int) -> Node:
    if weight.op == "transpose":
        return weight.inputs[0]
    is_vector = height in (1, weight.width)
    return weight if is_vector else graph.node("transpose", weight, detail=(height, weight.width // height))


def _split(graph: Graph, condition: Node, gradient: Node) -> list[Node]:
    """The gradient where the condition holds, and the gradient where it does not."""
    zeros = graph.filled(0, gradient)
    return [graph.node("where", condition, gradient, zeros), graph.node("where", condition, zeros, gradient)]


def _erf_slope(graph: Graph, x: Node) -> Node:
    bell = graph.node("exp", graph.node("neg", graph.node("mul", x, x)))
    return graph.node("mul", bell, graph.filled(2 / math.sqrt(math.pi), x))


# Each takes the graph, the node y, its gradient d and its inputs, and gives a gradient for each of the first inputs.
_RULES: dict[str, Callable[..., list[Node]]] = {
    "add": lambda g, y, d, a, b: [d, d],
    "sub": lambda g, y, d, a, b: [d, g.node("neg", d)],
    "mul": lambda g, y, d, a, b: [g.node("mul", d, b), g.node("mul", d, a)],
    "div": lambda g, y, d, a, b: [g.node("div", d, b), g.node("neg", g.node("mul", g.node("div", d, b), y))],
    "neg": lambda g, y, d, a: [g.node("neg", d)],
    "abs": lambda g, y, d, a: [g.node("mul", d, g.node("sign", a))],
    "sqrt": lambda g, y, d, a: [g.node("div", d, g.node("add", y, y))],
    "exp": lambda g, y, d, a: [g.node("mul", d, y)],
    "log": lambda g, y, d, a: [g.node("div", d, a)],
    "erf": lambda g, y, d, a: [g.node("mul", d, _erf_slope(g, a))],
    "tanh": lambda g, y, d, a: [g.node("tanh_backward", d, y)],
    "relu": lambda g, y, d, a: [g.node("relu_backward", d, y)],
    "elu": lambda g, y, d, a: [g.node("elu_backward", d, y)],
    "minimum": lambda g, y, d, a, b: _split(g, g.node("le", a, b), d),
    "maximum": lambda g, y, d, a, b: _split(g, g.node("le", b, a), d),
    "where": lambda g, y, d, condition, a, b: [g.filled(0, d), *_split(g, condition, d)],
    "transpose": lambda g, y, d, a: [g.node("transpose", d, detail=y.detail[::-1])],
    "sum_rows": lambda g, y, d, a: [g.take(d.ids, per_row=True)],
    "group_sum": lambda g, y, d, a: [g.take(np.repeat(d.ids, y.detail), d.per_row)],
    "pick": lambda g, y, d, a, indices: [g.node("unpick", d, indices, width=a.width, detail=y.detail)],
    "standardize": lambda g, y, d, a, epsilon: [g.node("standardize_backward", d, a, epsilon, detail=y.detail)],
}
