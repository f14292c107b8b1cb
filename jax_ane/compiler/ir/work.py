"""What a program asks of the engine: a list of tasks, each with its arithmetic and its traffic to DRAM.

rates.py turns that into time. docs/projection.md gives the evidence for each rule.
"""

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.types import Shape

ELEMENT_BYTES = 2
ON_CHIP_BYTES = 2 << 20  # For the tensors that one task leaves to another.

# Each core holds a few rows of a product's kernel, and the other operand streams past them.
_CORES, _MOST_ROWS_IN_CORE, _CORE_BYTES = 16, 16, 64 << 10
FULL_SPEED_DEPTH = _CORE_BYTES // (_MOST_ROWS_IN_CORE * ELEMENT_BYTES)
ROWS_IN_A_LOAD = _CORES * _MOST_ROWS_IN_CORE  # The rows that all cores hold at once.
_ROW_GRANULE = 8  # A pass takes this many elements of a row at a time.

# With a single operand that is no constant, these can be absorbed by the task that computes that operand.
_ABSORBABLE = frozenset({"add", "sub", "mul", "exp", "to_int8"})
_VIEWS = frozenset({"slice", "entry", "in_memory"})  # Like reshapes, they copy nothing.


class Task(NamedTuple):
    """A product, or a *pass* over its tensors: an elementwise operation, a reduction or a move."""

    flop: int = 0  # Of a product.
    swept: int = 0  # The elements that a pass goes over with one full-size operand.
    joined: int = 0  # Likewise with two, which is slower.
    tensor_bytes: int = 0  # Read and written. For a product, without its kernel.
    dram_bytes: int = 0


@dataclass(frozen=True)
class Work:
    dispatches: int = 0
    tasks: Counter[Task] = field(default_factory=Counter)  # How often each runs.

    def times(self, count: int) -> "Work":
        return Work(count * self.dispatches, Counter({task: count * n for task, n in self.tasks.items()}))

    @property
    def flop(self) -> int:
        """Of the products, padding included."""
        return sum(n * task.flop for task, n in self.tasks.items())

    @property
    def passes(self) -> int:
        return sum(n for task, n in self.tasks.items() if task.swept or task.joined)

    @property
    def pass_bytes(self) -> int:
        return sum(n * task.tensor_bytes for task, n in self.tasks.items() if not task.flop)

    @property
    def dram_bytes(self) -> int:
        return sum(n * task.dram_bytes for task, n in self.tasks.items())


def fits_in_row_blocks(shape: Shape) -> bool:
    """Whether as many of a tensor's rows as a product takes at a time can stay on chip."""
    return ELEMENT_BYTES * ROWS_IN_A_LOAD * math.prod(shape[-1:]) < ON_CHIP_BYTES


def total(works: Iterable[Work]) -> Work:
    dispatches, tasks = 0, Counter[Task]()
    for work in works:
        dispatches += work.dispatches
        tasks.update(work.tasks)
    return Work(dispatches, tasks)


def work_of(program: Graph, baked: Container[Node] = ()) -> Work:
    """Of one dispatch. The program's leaves and outputs are surfaces, apart from the `baked` nodes, its constants."""
    if not program.outputs:
        return Work()
    tensors: dict[Node, _Tensor] = {}
    outputs, steps = {x.node.base for x in program.outputs}, list[_Step]()
    for node in program.nodes:
        operands = [tensors[x] for x in node.operands]
        if node.op.keeps_order or (node.op.name in _VIEWS and node not in outputs):
            tensors[node] = operands[0]._replace(shape=node.shape)
            continue
        tensors[node] = result = _Tensor(node, node.shape, node in baked or node.op.name == "constant")
        if operands and not result.is_baked:
            steps += _steps(node, operands, result)
    return Work(1, Counter(_tasks(steps, surfaces=outputs)))


def product(rows: int, depth: int, columns: int, max_depth: int = FULL_SPEED_DEPTH) -> Work:
    """Of `[rows, depth] @ [depth, columns]` from and into surfaces, in pieces of `max_depth`. It has no dispatch.

    This is an estimate for a product that has not been compiled yet.
    """
    if not rows * depth * columns:
        return Work()
    pieces = math.ceil(depth / max_depth)
    depth = math.ceil(depth / pieces)
    left, right = _Tensor("left", (rows, depth)), _Tensor("right", (depth, columns))
    term = _Tensor("term", (rows, columns))
    multiply = _product(left, right, term, rows, flop=2 * rows * depth * columns)
    add = _pass([term, _Tensor("earlier terms", term.shape)], _Tensor("sum", term.shape))
    first, later = (Work(0, Counter(_tasks(steps, surfaces=()))) for steps in ([multiply], [multiply, add]))
    return total([first, later.times(pieces - 1)] if pieces > 1 else [first])


class _Tensor(NamedTuple):
    """Views of one tensor share its `storage`."""

    storage: Hashable
    shape: Shape
    is_baked: bool = False

    @property
    def size_bytes(self) -> int:
        return ELEMENT_BYTES * math.prod(self.shape)


class _Step(NamedTuple):
    """A task whose traffic is not known yet. A product reads its kernel, and then the operand that streams."""

    task: Task
    reads: list[_Tensor]
    result: _Tensor | None
    reread_bytes: int = 0  # Of the streaming operand, beyond the first time.
    is_absorbable: bool = False

    @property
    def takes_tiles(self) -> bool:
        """Whether it can work on a part of its operand as soon as that exists. A product must hold all its kernel."""
        return not self.task.flop or (self.reads[0].is_baked and self.reads[0].size_bytes <= _CORES * _CORE_BYTES)


def _steps(node: Node, operands: list[_Tensor], result: _Tensor) -> list[_Step]:
    if node.op.name == "softmax":  # The maximum, the exponentials, their sum and the quotients.
        powers = _Tensor((node, "powers"), node.shape)
        return [_pass(operands), _pass(operands, powers), _pass([powers]), _pass([powers], result)]
    if node.op.name in _VIEWS:  # An output is a copy of the part.
        return [_pass([operands[0]._replace(shape=node.shape)], result)]
    if not node.op.cost.flop:
        is_absorbable = node.op.name in _ABSORBABLE and sum(not x.is_baked for x in operands) == 1
        return [_pass(operands, result)._replace(is_absorbable=is_absorbable)]

    flop, transposes = node.op.cost.flop(node), []
    if node.op.name != "matmul":  # A convolution, whose filters are its kernel.
        return [_product(operands[1], operands[0], result, node.shape[1], flop)]
    for side, (x, is_transposed) in enumerate(zip(operands, node.attribute)):
        if is_transposed and not x.is_baked:  # The flag costs what the operation would.
            operands[side] = _Tensor((node, side), x.shape)
            transposes.append(_pass([x], operands[side]))
    left, right = operands
    if right.is_baked:
        return [*transposes, _product(right, left, result, node.shape[-1], flop)]
    return [*transposes, _product(left, right, result, node.shape[-2], flop)]


def _pass(reads: list[_Tensor], result: _Tensor | None = None) -> _Step:
    def elements(x: _Tensor) -> int:
        *rows, columns = x.shape or (1,)
        return math.prod(rows) * math.ceil(columns / _ROW_GRANULE) * _ROW_GRANULE

    tensors = [*reads, result] if result else reads
    most = max(map(elements, tensors))
    joins = max(sum(2 * elements(x) > most for x in reads) - 1, 0)  # A broadcast operand costs no time.
    task = Task(swept=0 if joins else most, joined=joins * most, tensor_bytes=sum(x.size_bytes for x in tensors))
    return _Step(task, reads, result)


def _product(kernel: _Tensor, streamed: _Tensor, result: _Tensor, kernel_rows: int, flop: int) -> _Step:
    """The deeper the contraction, the fewer rows of the kernel a core holds, and the more often the rest is read."""
    depth = flop // (2 * math.prod(result.shape))
    rows_in_core = min(_MOST_ROWS_IN_CORE, 2 ** math.floor(math.log2(_CORE_BYTES / (ELEMENT_BYTES * depth))))
    loads = math.ceil(kernel_rows / (_CORES * rows_in_core))
    if kernel.is_baked:  # Only with such kernels has a small operand been seen to stay on chip between the loads.
        read_bytes = streamed.size_bytes * (loads if streamed.size_bytes >= ON_CHIP_BYTES else 1)
    else:
        read_bytes = loads * ELEMENT_BYTES * flop // (2 * kernel_rows)
    task = Task(flop=flop, tensor_bytes=streamed.size_bytes + result.size_bytes)
    return _Step(task, [kernel, streamed], result, reread_bytes=max(read_bytes - streamed.size_bytes, 0))


def _tasks(steps: list[_Step], surfaces: Container[Hashable]) -> Iterator[Task]:
    """Goes through the steps in order, and decides for each result whether it stays on chip.

    With a single reader that takes tiles, it does, and needs no room. Otherwise it does if there is room, which it
    keeps until its last reader is done. Inputs, constants and the outputs in `surfaces` are always in DRAM.
    """
    readers: dict[Hashable, list[_Step]] = {}
    for step in steps:
        for storage in {x.storage for x in step.reads if x.storage not in surfaces}:
            readers.setdefault(storage, []).append(step)

    room_taken: dict[Hashable, int] = {}  # By each tensor that is on chip.
    can_absorb = Counter[Hashable]()  # How many more operations the task that computes a tensor can take in.
    free_bytes = ON_CHIP_BYTES
    for step in steps:
        dram_bytes = sum(x.size_bytes for x in step.reads if x.storage not in room_taken)
        if not (step.takes_tiles and step.reads[-1].storage in room_taken):
            dram_bytes += step.reread_bytes
        absorbing = max(can_absorb[x.storage] for x in step.reads) if step.is_absorbable else 0
        if result := step.result:
            users = readers.get(result.storage, [])
            if len(users) == 1 and users[0].takes_tiles:
                room_taken[result.storage] = 0
                can_absorb[result.storage] = absorbing - 1 if absorbing else 2 if step.task.flop else 1
            elif users and result.size_bytes < free_bytes:
                room_taken[result.storage] = result.size_bytes
                free_bytes -= result.size_bytes
            else:
                dram_bytes += result.size_bytes
        for x in step.reads:
            if x.storage in room_taken and readers[x.storage][-1] is step:
                free_bytes += room_taken.pop(x.storage)
        yield Task(dram_bytes=dram_bytes) if absorbing else step.task._replace(dram_bytes=dram_bytes)
