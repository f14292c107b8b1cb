"""Common subexpressions."""

from typing import Any

from jax_ane.compiler.ir.graph import Graph, copy
from jax_ane.compiler.ir.node import Node


def share(graph: Graph) -> Graph:
    """Computes each value once."""
    seen: dict[Any, Node] = {}

    def first_of_its_kind(node: Node, *operands: Node) -> Node:
        new = copy(node, *operands)
        return seen.setdefault((new.op, new.operands, new.attribute), new)

    return graph.rewrite(first_of_its_kind)
