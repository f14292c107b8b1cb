"""Regroups the gradient of a gated SiLU, `silu(x) * y`, so that both of its products start from one quotient.

    dy = dh * (x * sigmoid(x))             gated = dh / (1 + exp(-x))
    dx = (dh * y) * slope(x)         ->    dy = gated * x
                                           dx = gated * (1 + x * sigmoid(-x)) * y

A gated GELU gets the same. The backward program then reads only `x` and `y`, which are in memory anyway, and every
other step has one reader and stays on chip. This follows range control: no new value is larger than the one whose place
it takes.
"""

from jax_ane.compiler.ir.graph import Graph, copy
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.functions import GATED
from jax_ane.compiler.ops.leaves import from_cotangents
from jax_ane.compiler.passes.simplify import EXACT
from jax_ane.compiler.rewrite import Rules, op, variable

_RULES = Rules(EXACT)
a, b, x = map(variable, "abx")


def regroup_gates(graph: Graph) -> Graph:
    cotangents = from_cotangents(graph.nodes)

    def regrouped(node: Node, *operands: Node) -> Node | None:
        if node not in cotangents:
            return None
        new = copy(node, *operands)
        cotangents.add(new := _RULES.apply(new, cotangents=cotangents) or new)
        return new

    return graph.rewrite(regrouped)


@_RULES.add(a * (b * op.silu_gate(x).named("gate")), a * (b * op.gelu_gate(x).named("gate")))
def _gradient_of_the_other_factor(a: Node, b: Node, x: Node, gate: Node, cotangents: set[Node]) -> Node | None:
    gated = GATED[gate.op.name.removesuffix("_gate")]
    return a / gated.inverse(x) * b if a in cotangents and a.shape == x.shape else None


@_RULES.add((a * b) * op.silu_slope(x).named("slope"), (a * b) * op.gelu_slope(x).named("slope"))
def _gradient_of_the_gate(a: Node, b: Node, x: Node, slope: Node, cotangents: set[Node]) -> Node | None:
    gated, (dh, y) = GATED[slope.op.name.removesuffix("_slope")], (a, b) if a in cotangents else (b, a)
    if not dh.shape == y.shape == x.shape:
        return None
    # The derivative reaches 1.13, so `dh` times it could overflow. It is halved until `y` has been multiplied in.
    return dh / gated.inverse(x) * gated.slope_over_gate(x, 0.5) * y * 2
