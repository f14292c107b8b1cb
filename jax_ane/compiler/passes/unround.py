"""Constants for a program that runs in float32."""

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Multiplier
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.leaves import CONSTANT, SCALAR


def unround(graph: Graph) -> Graph:
    """Has the host supply every fraction, since MIL would hold it in float16."""

    def supplied(node: Node, *_: Node) -> Node | None:
        is_rounded = node.op is CONSTANT and node.dtype is DType.F16 and node.attribute not in range(-2048, 2049)
        return SCALAR(attribute=Multiplier(node.attribute, NATURAL)) if is_rounded else None

    return graph.rewrite(supplied)
