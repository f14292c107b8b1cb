"""Factors of a cotangent that the forward phase can multiply beforehand."""

from dataclasses import replace

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.graph import Early, Graph, Output
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.arithmetic import MUL
from jax_ane.compiler.ops.leaves import from_cotangents


def anticipate(graph: Graph) -> Graph:
    """Writes `(dy * a) * slope` as `dy * (a * slope)`, and offers the second product to the forward phase.

    That phase has a gate's exponential at hand, and the product takes no more room on the tape than `a` did. Only a
    bounded slope is moved, since it cannot take `a` out of range.
    """
    late, early = from_cotangents(graph.nodes), []
    new: dict[Node, Node] = {}

    def is_factor(x: Node, whole: Node) -> bool:
        return x not in late and x.shape == whole.shape

    def regrouped(node: Node, *operands: Node) -> Node | None:
        new.update(zip(node.operands, operands))
        if node.op is not MUL:
            return None
        inner, slope = sorted(node.operands, key=lambda x: x not in late)
        is_slope = is_factor(slope, node) and isinstance(slope.op.growth, growth.Nonlinear)
        if not is_slope or inner.op is not MUL or inner not in late or len(graph.users[inner]) > 1:
            return None
        dy, a = sorted(inner.operands, key=lambda x: x not in late)
        if not is_factor(a, node):
            return None
        early.append(Output(new[a] * new[slope], Early()))
        return new[dy] * early[-1].node

    rewritten = graph.rewrite(regrouped)
    return replace(rewritten, outputs=(*rewritten.outputs, *early))
