"""From nodes to the interpreter's instructions: in which pass each is computed, and in which buffer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from corral.compiler.graph import REDUCTIONS, Graph, Node
from corral.core.spaces import Array
from corral.kernels import interpreter as ops
from corral.kernels.elementwise import CODES, VECTOR_BYTES
from corral.kernels.interpreter import CHUNK, INSTRUCTION_SIZE, ONCE
from corral.kernels.memory import CACHE_LINE_FLOATS, aligned_zeros, padded
from corral.kernels.recurrent import LSTM_GATES, Scan, scan_address
from corral.kernels.tile import PLAIN, RELU

_GROUP_OPS = {"group_sum": ops.GROUP_SUM, "argmax": ops.ARGMAX, "argsort": ops.ARGSORT}
_SCANS = ("scan", "scan_backward")
_SEQUENCES_IN_A_CHUNK = 8  # a scan reads its whole weight at each step, so it should do so for several rows


class Code:
    """The tables of a whole program, and the buffers whose addresses they hold."""

    def __init__(self) -> None:
        self.instructions: list[list[int]] = []
        self.blocks: list[list[int]] = []
        self.buffers: list[Array] = []

    def allocate(self, size: int) -> int:
        """The address of that many new floats, all zero."""
        self.buffers.append(aligned_zeros(size))
        return int(self.buffers[-1].ctypes.data)

    def begin_block(self, rows: range | None = None, chunk: int = CHUNK) -> None:
        """What is emitted next runs on these rows of the minibatch, chunk by chunk; or else once."""
        here = len(self.instructions)
        self.blocks.append([here, here, *((0, ONCE) if rows is None else (rows.start, rows.stop)), chunk])

    def emit(self, *words: int) -> None:
        self.instructions.append([*words, *[0] * (INSTRUCTION_SIZE - len(words))])
        self.blocks[-1][1] += 1

    def emit_call(self, kernel: int, words: Sequence[int]) -> None:
        """Call the kernel at that address, with the address of these words. They follow as rows of the table."""
        self.emit(ops.CALL, kernel, -(-len(words) // INSTRUCTION_SIZE))
        for first in range(0, len(words), INSTRUCTION_SIZE):
            self.emit(*words[first : first + INSTRUCTION_SIZE])

    def tables(self) -> tuple[Array, Array]:
        return np.array(self.blocks, np.int64), np.array(self.instructions, np.int64)


class Assembler:
    """Emits one task's code. Its buffers are its own, so tasks can run at the same time."""

    def __init__(self, code: Code, graph: Graph, rows: int, given: Mapping[Node, int] | None = None) -> None:
        """`rows` is the size of the minibatch, and `given` has the addresses of nodes that others compute."""
        self.code, self.graph, self.rows = code, graph, rows
        self.addresses = dict(given or {})
        self._free: dict[int, list[int]] = defaultdict(list)  # buffers for per-row nodes, by width
        length = graph.sequence_length
        if length > 1:
            self.chunk = min(length * max(CHUNK // length, _SEQUENCES_IN_A_CHUNK), rows)
        else:
            self.chunk = CHUNK if rows >= 2 * CHUNK else padded(rows)  # a short second chunk costs more than it saves

    def compute_uniform(self, nodes: list[Node]) -> list[int]:
        """Emit all that these uniform nodes need, with a pass over the whole minibatch for each depth of reductions."""
        needed = self.graph.ancestors(nodes, self.addresses.__contains__)
        needed += [self._operand(node, source) for node in needed if node.per_row for source in node.inputs]
        missing = self.graph.ancestors([node for node in needed if not node.per_row], self.addresses.__contains__)
        missing = [node for node in missing if not node.per_row and node not in self.addresses]
        for depth in sorted({node.depth for node in missing}):
            sums = [node for node in missing if node.depth == depth and node.op in REDUCTIONS]
            if sums:
                totals = [(node, self.zeroed(node.width)) for node in sums]
                self.emit_pass([], totals, range(self.rows))
                self.addresses.update(totals)
            self.code.begin_block()
            for node in missing:
                if node.depth == depth and node.op not in REDUCTIONS:
                    self._emit_uniform(node)
        return [self.addresses[node] for node in nodes]

    def zeroed(self, size: int) -> int:
        """The address of a buffer that is set to zero at this point of each step."""
        address = self.code.allocate(size)
        if self.code.blocks[-1][3] != ONCE:
            self.code.begin_block()
        self.code.emit(ops.ZERO, address, size)
        return address

    def run_rows(self, outputs: list[Node], totals: list[tuple[Node, int]], rows: range) -> list[int]:
        """Emit a pass over these rows. It adds each reduction in `totals` to an address, and computes `outputs`.

        Returns the address of each output's current chunk. Instructions that are emitted next are part of the pass.
        """
        self.prepare_rows([*outputs, *(node for node, _ in totals)])
        return self.emit_pass(outputs, totals, rows)

    def prepare_rows(self, nodes: list[Node]) -> None:
        """Emit the uniform values that a pass which computes these nodes reads."""
        operands = [operand for node in self._steps(nodes) for operand in self.operands(node)]
        self.compute_uniform([node for node in operands if not node.per_row])

    def operands(self, node: Node) -> list[Node]:
        return [self._operand(node, source) for source in node.inputs]

    def _steps(self, nodes: list[Node]) -> list[Node]:
        """The nodes that a pass computes, in order."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [operand for operand in self.operands(node) if operand.per_row and operand.op != "table"]
        return sorted(found, key=lambda node: node.first_id)

    def _operand(self, node: Node, source: Node) -> Node:
        """What `node` really reads for this input. A formula reads a repeated number from one vector."""
        if _is_read_transposed(node, source):
            source = source.inputs[0]
        while source.op == "detach":
            source = source.inputs[0]
        if node.op in CODES and node.per_row and source.op == "take" and not source.inputs[0].per_row:
            run, *more = source.detail
            if not more and (run.length == 1 or run.step == 0):
                repeated = np.full(CACHE_LINE_FLOATS, source.inputs[0].first_id + run.source_start)
                return self.graph.take(repeated, per_row=False)
        if node.op in CODES and source.op == "memory":  # a formula reads whole vectors, past the tensor's end
            return self.graph.node("take", source, detail=((0, 0, 0, source.width, 1),))
        return source

    def emit_pass(
        self, outputs: list[Node], totals: list[tuple[Node, int]], rows: range, kept: Mapping[Node, int] | None = None
    ) -> list[int]:
        """`run_rows`, once the rows are prepared. It also computes each node in `kept`, at its address there.

        On a chunk of several shards as long as `rows`, each adds to totals of its own, `padded(width)` floats apart.
        """
        kept = kept or {}
        wanted = [*outputs, *kept]
        reads = {node: self.operands(node) for node in self._steps([*wanted, *(node for node, _ in totals)])}
        products = _fuse_relus(reads, wanted)
        steps = list(reads)
        last_reader = {operand: node for node in steps for operand in reads[node]}
        places: dict[Node, int] = {}
        further: dict[Node, dict[str, int]] = {}  # the addresses of a node's other results
        assert rows.start % self.graph.sequence_length == rows.stop % self.graph.sequence_length == 0
        self.code.begin_block(rows, self.chunk)
        for node in steps:
            addresses = [places.get(operand) or self.addresses.get(operand, 0) for operand in reads[node]]
            finished = [
                operand
                for operand in dict.fromkeys(reads[node])
                if operand in places and last_reader[operand] is node and operand not in wanted
            ]
            if node.op in REDUCTIONS:
                for address in (address for total, address in totals if total is node):
                    self._emit_sum(node, address, addresses, len(rows))
            elif node.op == "result":
                places[node] = further[reads[node][0]][node.detail]
            elif node.op in _SCANS:
                in_place = finished[:1] == reads[node][:1]
                places[node] = places[finished.pop(0)] if in_place else self._buffer(node.width)
                further[node] = self._emit_scan(node, places[node], addresses)
            else:
                # A formula may overwrite its operand.
                in_place = node.op in CODES and node not in products and bool(finished)
                places[node] = kept.get(node) or (places[finished.pop()] if in_place else self._buffer(node.width))
                if node in products:
                    ending = RELU if node.op == "relu" else addresses.pop()
                    self._emit_product(products[node], places[node], addresses, ending)
                else:
                    self._emit(node, places[node], reads[node], addresses)
            if kept.get(node, 0) not in (0, places.get(node)):
                self.code.emit(ops.COPY, kept[node], places[node], node.width, node.width, node.width, 1)
            for operand in finished:
                self._free[operand.width].append(places[operand])
        return [places[node] for node in outputs]

    def _buffer(self, width: int) -> int:
        """Room for a chunk. The buffer that was freed last is still in cache."""
        free = self._free[width]
        return free.pop() if free else self.code.allocate(self.chunk * width)

    def _emit_scan(self, node: Node, out: int, addresses: list[int]) -> dict[str, int]:
        """Returns the addresses of its other results."""
        gate_count, size, steps, states_width, table = node.detail
        sequences = self.chunk // steps
        if node.op == "scan":
            results = {name: self._buffer(size) for name in ("hidden", "before", "saved", "cells")}
            given = dict(zip(("fresh", "weight", "bias", "keep", "states"), [*addresses, table], strict=False))
            given |= {"gates": out, "states_width": states_width, "states_in_table": table is not None}
        else:
            results = {"recalled": out if gate_count == LSTM_GATES else self._buffer(node.width)}
            given = dict(zip(("gates", "weight", "keep", "before", "saved", "hidden"), addresses, strict=True))
            given["fresh"] = out
        scratch = self.code.allocate(sequences * node.width)
        scan = Scan(gate_count, size, steps, step_stride=1, sequence_stride=steps, scratch=scratch, **given, **results)
        self.code.emit_call(scan_address(), scan)
        return results

    def _emit_sum(self, node: Node, out: int, addresses: list[int], shard_rows: int) -> None:
        if node.op == "sum_rows":
            self.code.emit(ops.SUM_ROWS, out, *addresses, node.width, shard_rows, padded(node.width))
        else:
            height, width = (source.width for source in node.inputs)
            self.code.emit(ops.OUTER_SUM, out, *addresses, height, width, height, shard_rows, padded(node.width))

    def _emit_product(self, node: Node, out: int, addresses: list[int], ending: int) -> None:
        inputs, is_transposed = node.inputs[0], _is_read_transposed(node, node.inputs[1])
        self.code.emit(ops.MATMUL, out, *[*addresses, 0][:3], inputs.width, node.width, is_transposed, ending)

    def _emit_uniform(self, node: Node) -> None:
        if node in self.addresses:
            return
        reads = self.operands(node)
        for operand in reads:
            self._emit_uniform(operand)
        if node.op == "memory":
            self.addresses[node] = node.detail
        elif node.op == "detach":
            self.addresses[node] = self.addresses[reads[0]]
        elif (values := _constant_values(node)) is not None:
            self.addresses[node] = self.code.allocate(node.width)
            self.code.buffers[-1][:] = values
        else:
            self.addresses[node] = self.code.allocate(node.width)
            self._emit(node, self.addresses[node], reads, [self.addresses[operand] for operand in reads])

    def _emit(self, node: Node, out: int, reads: list[Node], addresses: list[int]) -> None:
        emit, op, width = self.code.emit, node.op, node.width
        if op in CODES:
            steps = [VECTOR_BYTES if operand.per_row == node.per_row else 0 for operand in reads]
            emit(CODES[op], out, *[*addresses, 0, 0][:3], width, *steps)
        elif op == "take":
            for index, start, source_start, length, step in node.detail:
                source, target = reads[index], out + 4 * start
                if source.op != "table":
                    stride = source.width if source.per_row else 0
                    emit(ops.COPY, target, addresses[index] + 4 * source_start, width, stride, length, step)
                    continue
                table, stride = source.detail
                for j in range(1 if step == 1 else length):
                    first = table + 4 * (source_start + j * step)
                    emit(ops.LOAD, target + 4 * j, first, width, stride, length if step == 1 else 1)
        elif op == "scatter":
            emit(ops.ZERO, out, width)
            for _, start, source_start, length, step in node.detail:
                emit(
                    ops.ADD_INTO, out + 4 * source_start, addresses[0] + 4 * start, width, reads[0].width, length, step
                )
        elif op == "matmul":
            self._emit_product(node, out, addresses, PLAIN)
        elif op == "transpose":
            emit(ops.TRANSPOSE, out, *addresses, *node.detail)
        elif op in _GROUP_OPS:
            emit(_GROUP_OPS[op], out, *addresses, node.detail, reads[0].width // node.detail)
        elif op in ("pick", "unpick"):
            if op == "unpick":
                emit(ops.ZERO, out, width)
            emit(ops.PICK, out, *addresses, *node.detail, reads[1].width // node.detail[1], op == "unpick")
        else:
            code = {"standardize": ops.STANDARDIZE, "standardize_backward": ops.STANDARDIZE_BACKWARD}[op]
            emit(code, out, *addresses, node.detail, width // node.detail)


def _is_read_transposed(node: Node, source: Node) -> bool:
    """A product transposes its weight as it goes, which costs less than to write it out and read it back."""
    is_weight = node.op == "matmul" and node.per_row and source is node.inputs[1]
    return is_weight and source.op == "transpose" and source.detail == (node.width, node.inputs[0].width)


def _fuse_relus(reads: dict[Node, list[Node]], wanted: list[Node]) -> dict[Node, Node]:
    """Let each ReLU, forward or backward, take the place of a product that only it reads. Returns those products."""
    readers = Counter([*wanted, *(operand for operands in reads.values() for operand in operands)])
    products = {
        node: operands[0]
        for node, operands in reads.items()
        if node.op in ("relu", "relu_backward") and operands[0].op == "matmul" and readers[operands[0]] == 1
        if all(operand.per_row for operand in operands)
    }
    for node, product in products.items():
        reads[node] = [*reads.pop(product), *reads[node][1:]]
    return products


def _constant_values(node: Node) -> Array | None:
    """The values of a constant, or of a uniform copy of constants."""
    if node.op == "constant":
        return np.frombuffer(node.detail, np.float32)
    if node.op != "take" or any(source.op != "constant" for source in node.inputs):
        return None
    sources = [np.frombuffer(source.detail, np.float32) for source in node.inputs]
    return np.concatenate([sources[k][start + step * np.arange(length)] for k, _, start, length, step in node.detail])
