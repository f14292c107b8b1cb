"""Common subexpressions."""

from typing import Any

from jax_ane.compiler.ir.graph import Graph, copy
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.moves import TRANSPOSE, reshape


def share(graph: Graph) -> Graph:
    """Computes each value once."""
    seen: dict[Any, Node] = {}

    def first_of_its_kind(node: Node, *operands: Node) -> Node:
        new = copy(node, *operands)
        if new.op is TRANSPOSE:
            new = reshape(seen.setdefault(_movement(new), new), new.shape)
        return seen.setdefault((new.op, new.operands, new.attribute), new)

    return graph.rewrite(first_of_its_kind)


def _movement(transpose: Node) -> Any:
    """What it does to which elements. Axes of size one make no difference."""
    [x] = transpose.operands
    long_axes = [axis for axis, n in enumerate(x.shape) if n > 1]
    order = tuple(long_axes.index(axis) for axis in transpose.attribute if axis in long_axes)
    return x.base, tuple(x.shape[axis] for axis in long_axes), order
