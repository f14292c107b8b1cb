"""What a program asks of the engine, added up from its operations' costs."""

from typing import NamedTuple

from jax_ane.compiler.ir.graph import Graph


class Work(NamedTuple):
    """Every operation that is no product is a *pass* of its own over its tensors. The engine fuses none of them."""

    flop: int  # Of the products, padding included.
    pass_bytes: int  # Read and written.


def work_of(program: Graph) -> Work:
    flop = sum(node.op.cost.flop(node) for node in program.nodes if node.op.cost.flop)
    passes = [node for node in program.nodes if node.op.cost.sweeps]
    return Work(flop, sum(2 * x.size for node in passes for x in (node, *node.operands)))
