"""Chooses what the forward program keeps for the backward one."""

import math
from collections.abc import Iterable

from jax_ane.compiler.ir.graph import Graph, Phase
from jax_ane.compiler.ir.node import Node, ancestors
from jax_ane.compiler.ops.leaves import CONSTANT, INPUT, SCALAR, ZEROS
from jax_ane.compiler.ops.tiling import round_up
from jax_ane.native import ROW_MULTIPLE

_NO_TAPS = (CONSTANT, SCALAR, ZEROS)


def choose_taps(graph: Graph) -> list[Node]:
    """Forward values that come from the same heavy operations form a group.

    Of each group that the backward pass needs, it gets the values or those operations' results, whichever are smaller.
    A value that the host needs is kept itself, since it takes a surface in one program or the other.
    """
    outputs = [node for node, role in graph.outputs if role.phase == Phase.BACKWARD]
    of_forward = lambda nodes: {x.base for x in nodes if x.base in graph.forward and x.base.op not in _NO_TAPS}
    for_host = of_forward(outputs)
    needed = of_forward(ancestors(outputs, graph.forward)) - for_host
    anchors = {x for x in graph.forward if x.op.cost.is_heavy or x.op is INPUT}
    groups: list[tuple[set[Node], set[Node]]] = []
    for x in _in_order(needed):
        values, sources = {x}, {y for y in ancestors([x], anchors) if y.op.cost.is_heavy}
        for group in [group for group in groups if not sources.isdisjoint(group[1])]:
            groups.remove(group)
            values, sources = values | group[0], sources | group[1]
        groups.append((values, sources))
    return _in_order(for_host.union(*(min(group, key=_surface_elements) for group in groups)))


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda x: x.number)


def _surface_elements(nodes: set[Node]) -> int:
    shapes = [x.shape or (1,) for x in nodes]
    return sum(math.prod(shape[:-1]) * round_up(shape[-1], ROW_MULTIPLE) for shape in shapes)
