"""Reshapes at a kernel's edges, which cost the host nothing."""

from dataclasses import replace

from jax_ane.compiler.ir.graph import Graph, Output, Result, Watch
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.leaves import INPUT


def reshape_on_host(graph: Graph) -> Graph:
    """Reads results in the shape in which they are computed, and stages an input in the one that its user wants."""
    graph = replace(graph, outputs=tuple(map(_as_computed, graph.outputs)))

    def as_staged(node: Node, *_: Node) -> Node | None:
        source = node.base
        if source is node or source.op is not INPUT or graph.users[source] != [node]:
            return None
        return INPUT(attribute=replace(source.attribute, type=node.type)).described_by(source.range_value)

    return graph.rewrite(as_staged)


def _as_computed(output: Output) -> Output:
    return output._replace(node=output.node.base) if isinstance(output.role, Result | Watch) else output
