"""Operations that the engine lacks."""

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node


def expand(graph: Graph) -> Graph:
    """Writes them with operations that it has."""

    def expansion(node: Node, *operands: Node) -> Node | None:
        return node.op.expand(node.attribute, *operands) if node.op.expand else None

    return graph.rewrite(expansion)
