"""Watches, which the programs report as numbers."""

from dataclasses import replace

from jax_ane.compiler.ir.graph import Graph, Output, Peaks, Phase, Result, Watch
from jax_ane.compiler.ops import moves
from jax_ane.compiler.ops.reductions import all_axes, magnitude


def report_peaks(graph: Graph) -> Graph:
    """Gives each phase one output with the peaks of all that it watches. The host watches the results itself."""
    outputs = [x for x in graph.outputs if not isinstance(x.role, Watch)]
    results = {(role.range_value, role.phase, node.base) for node, role in outputs if isinstance(role, Result)}
    for phase in Phase:
        watches = [
            (node, role.range_value)
            for node, role in graph.outputs
            if isinstance(role, Watch) and role.phase == phase and (role.range_value, phase, node.base) not in results
        ]
        if watches:
            peaks = [moves.reshape(magnitude(node, all_axes(node)), (1, 1, 1)) for node, _ in watches]
            outputs.append(Output(moves.concat(peaks), Peaks(phase, tuple(value for _, value in watches))))
    return replace(graph, outputs=tuple(outputs))
