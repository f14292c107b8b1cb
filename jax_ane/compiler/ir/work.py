"""What a program asks of the engine, added up from its operations' costs. rates.py turns it into time."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node
from jax_ane.native import ROW_MULTIPLE

ELEMENT_BYTES = 2
# Below this many FLOP for each byte of its tensors, a product waits for them: 15.5 TFLOPS against 243 GB/s on chip.
_THIN_FLOP_PER_BYTE = 64


class Work(NamedTuple):
    """Every operation that is no product is a *pass* of its own over its tensors. The engine fuses none of them."""

    dispatches: int = 0
    surface_bytes: int = 0  # Of the inputs and outputs, padding included.
    operations: int = 0  # Products and passes.
    flop: int = 0  # Of the products, padding included.
    thin_flop: int = 0  # The part of `flop` in products that wait for their tensors.
    thin_bytes: int = 0  # Those tensors.
    passes: int = 0
    pass_bytes: int = 0  # Read and written.
    swept: int = 0  # Elements that passes go over with one full-size operand.
    joined: int = 0  # Likewise with two, which is slower.

    def times(self, count: int) -> "Work":
        return Work(*(count * x for x in self))


def total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works)))


def work_of(program: Graph, folded: Container[Node] = ()) -> Work:
    """Of one dispatch. The program's leaves and outputs are its surfaces, and `folded` nodes are constants."""
    if not program.outputs:
        return Work()
    surfaces = [node for node in program.nodes if node.shape and not node.operands] + [x.node for x in program.outputs]
    dispatch = Work(dispatches=1, surface_bytes=sum(map(_surface_bytes, surfaces)))
    return total([dispatch, *(work_of_node(x) for x in program.nodes if x not in folded)])


def work_of_node(node: Node) -> Work:
    cost = node.op.cost
    if cost.flop:
        return product(cost.flop(node), ELEMENT_BYTES * sum(x.size for x in (node, *node.operands)))
    if not cost.sweeps:
        return Work()
    read = [x.size for x in node.operands if x.shape]
    if node.op.name in ("slice", "entry"):  # These read only what they keep.
        read = [node.size]
    elements = max([node.size, *read])
    joins = max(read.count(elements) - 1, 0)  # A broadcast operand costs no time.
    return Work(
        operations=1,
        passes=1,
        pass_bytes=ELEMENT_BYTES * (node.size + sum(read)),
        swept=0 if joins else cost.sweeps * elements,
        joined=joins * cost.sweeps * elements,
    )


def product(flop: int, size_bytes: int) -> Work:
    """Of one product, whose operands and result take `size_bytes`."""
    is_thin = flop < _THIN_FLOP_PER_BYTE * size_bytes
    return Work(operations=1, flop=flop, thin_flop=flop * is_thin, thin_bytes=size_bytes * is_thin)


def _surface_bytes(node: Node) -> int:
    *rows, columns = node.shape
    return ELEMENT_BYTES * math.prod(rows) * math.ceil(columns / ROW_MULTIPLE) * ROW_MULTIPLE
