"""Range control: keeps every value inside float16's range by storing it as `real / 2**exponent`.

    %2 = matmul(%0, %1)            %2 = matmul(%0, %1)    in units of 2^(e0+e1)
    %3 = tanh(%2)            ->    %3 = mul(%2, scalar(2^(e0+e1)))
                                   %4 = tanh(%3)

Exponents are symbolic here: sums of variables that the runtime chooses in each call (cc/runtime/ranges). They add up
through products. A multiplication by a run-time scalar changes an exponent where that is needed: before a product that
could leave the range, to match the terms of a sum, and back to zero before a nonlinear function. Multiplying by a power
of two changes no digits.

The engine turns inf - inf and 0 * inf into zero, so an overflow can vanish. Every value therefore gets one of two
safeguards. A *proof* is an upper bound, which the runtime derives from the norms that it measures of the inputs. It is
free, but grows looser with each operation. An *overflow check* has the program report the value's true peak. That takes
two passes over the value, and later bounds start afresh from it.
"""

from dataclasses import replace

from jax_ane.compiler.ir.graph import Graph, Output, OverflowCheck, Phase, Result
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.leaves import from_cotangents
from jax_ane.compiler.ops.moves import reshape
from jax_ane.compiler.ops.reductions import all_axes, magnitude
from jax_ane.compiler.passes.scale import arithmetic, attention, functions, sums
from jax_ane.compiler.passes.scale.scaler import Scaled, Scaler, apply, multiplier

__all__ = ["arithmetic", "attention", "functions", "scale", "sums"]

_FEWEST_ELEMENTS = 1 << 18  # A smaller tensor stays on chip however many operations read it.


def scale(graph: Graph, flushes_subnormals: bool = True) -> Graph:
    scaler, cotangents = Scaler(graph, flushes_subnormals), from_cotangents(graph.nodes)
    scaled: dict[Node, Scaled] = {}
    # Cotangents come last, so that their variables are chosen knowing all the others.
    nodes = sorted(graph.nodes, key=cotangents.__contains__)
    kept = {node for node, _ in graph.outputs}
    for scaler.phase in Phase:
        for node in nodes:
            if (node in graph.forward) == (scaler.phase == Phase.FORWARD):
                scaler.is_cotangent = node in cotangents
                scaled[node] = apply(node.op.growth, scaler, node, *(scaled[x] for x in node.operands))
        # The backward phase reads the rescaled copies, so that the originals need never be written to memory.
        scaled = {node: scaler.shared_copy(x) if node not in kept else x for node, x in scaled.items()}
        scaler.ranges.ends.append(len(scaler.ranges.values))
    results = [
        Output(scaled[node].node, replace(role, range_value=scaled[node].value))
        for node, role in graph.outputs
        if isinstance(role, Result)
    ]
    return _check_after_rescaling(Graph((*results, *scaler.checks), scaler.ranges), scaler)


def _check_after_rescaling(graph: Graph, scaler: Scaler) -> Graph:
    """Where a checked tensor is only rescaled, takes its peak from the copy, so that it can stay on chip."""

    def moved(check: Output) -> list[Output]:
        others = [x for x in graph.readers(check.node.base) if x is not check]
        if not isinstance(check.role, OverflowCheck) or len(others) != 1 or others[0] not in scaler.rescalings:
            return [check]
        before, after = scaler.rescalings[others[0]]
        is_same_phase = (after.node in graph.forward) == (check.role.phase == Phase.FORWARD)
        if before.value != check.role.range_value or not is_same_phase or before.node.size < _FEWEST_ELEMENTS:
            return [check]
        peak = reshape(magnitude(after.node, all_axes(after.node)), (1,))
        return [
            Output(peak * multiplier(1, after.exponent - before.exponent), check.role),
            Output(peak, replace(check.role, range_value=after.value)),
        ]

    return replace(graph, outputs=tuple(x for output in graph.outputs for x in moved(output)))
