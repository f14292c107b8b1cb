"""Keeps every value inside float16's range by storing it as `real / 2**exponent`.

Exponents are symbolic here: sums of variables that the runtime chooses in each call (cc/runtime/ranges.h). They add
up through products, and a multiplication by a run-time scalar changes them: before a product that could leave the
range, to match the terms of a sum, and back to zero before a nonlinear function. Powers of two change no digits.

The engine turns inf - inf and 0 * inf into zero, so an overflow can vanish. The runtime therefore bounds each value,
starting from the norms that it measures while staging. Where a bound would be too loose to use, the value is watched:
the program reports its peak, which takes two passes, and bounds start afresh from there.
"""

from dataclasses import replace

from jax_ane.compiler.ir.graph import Early, Graph, Output, Phase, Result
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.leaves import from_cotangents
from jax_ane.compiler.passes.scale import arithmetic, functions, sums
from jax_ane.compiler.passes.scale.scaler import Scaled, Scaler, apply

__all__ = ["arithmetic", "functions", "scale", "sums"]


def scale(graph: Graph, flushes_subnormals: bool = True) -> Graph:
    scaler, cotangents = Scaler(graph, flushes_subnormals), from_cotangents(graph.nodes)
    scaled: dict[Node, Scaled] = {}
    # Cotangents come last, so that their variables are chosen knowing all the others.
    nodes = sorted(graph.nodes, key=cotangents.__contains__)
    for scaler.phase in Phase:
        for node in nodes:
            if (node in graph.forward) == (scaler.phase == Phase.FORWARD):
                scaler.is_cotangent = node in cotangents
                scaled[node] = apply(node.op.growth, scaler, node, *(scaled[x] for x in node.operands))
        scaler.ranges.ends.append(len(scaler.ranges.values))
    results = [
        Output(scaled[node].node, replace(role, range_value=scaled[node].value))
        for node, role in graph.outputs
        if isinstance(role, Result)
    ]
    early = [Output(scaled[node].node, role) for node, role in graph.outputs if isinstance(role, Early)]
    return Graph((*results, *early, *scaler.watches), scaler.ranges)
