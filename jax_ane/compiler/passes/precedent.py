"""Operands in the shapes that others have run on an engine. docs/hardware.md has the evidence."""

import math

from jax_ane.compiler.ir.graph import Graph, copy
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Multiplier
from jax_ane.compiler.ir.types import Shape
from jax_ane.compiler.ops.arithmetic import DIV, MUL
from jax_ane.compiler.ops.emission import Emitter, merged
from jax_ane.compiler.ops.leaves import CONSTANT, SCALAR, is_zero, zeros
from jax_ane.compiler.ops.logic import SELECT
from jax_ane.compiler.ops.moves import BROADCAST


def keep_to_precedent(graph: Graph, max_extent: int) -> Graph:
    """No scalar branch of a `select`, no constant numerator but 1, and no `mul` that broadcasts along N.

    A factor of zero comes from the host (C21). Only small operands grow, so that no pass over a full tensor is added.
    """
    emitter = Emitter(max_extent)

    def reshaped(node: Node, *operands: Node) -> Node | None:
        if node.op is SELECT:
            which, *branches = operands
            return copy(node, which, *(x if x.shape else _row(x, node.shape) for x in branches))
        if node.op is DIV and operands[0].op is CONSTANT and operands[0].attribute != 1:
            return copy(node, _row(operands[0], node.shape), operands[1])
        if node.op is MUL and any(x.op is CONSTANT and is_zero(x) for x in operands):
            zero = SCALAR(attribute=Multiplier(0, NATURAL))
            return copy(node, *(zero if x.op is CONSTANT and is_zero(x) else x for x in operands))
        if node.op is MUL and len(node.shape) >= 4:
            return copy(node, *(_with_batch(emitter, x, y, node.shape) for x, y in (operands, operands[::-1])))
        return None

    return graph.rewrite(reshaped)


def _row(scalar: Node, shape: Shape) -> Node:
    """The scalar, repeated along the last axis of `shape`."""
    row = zeros((1,) * (len(shape) - 1) + shape[-1:])
    return row if is_zero(scalar) else BROADCAST(scalar, row)


def _with_batch(emitter: Emitter, x: Node, other: Node, whole: Shape) -> Node:
    """Repeats `x` along as few elements as spare its product with `other` a broadcast along N."""
    if not x.shape or x.shape == whole:
        return x

    def lacks_batch(shape: Shape) -> bool:
        groups = emitter.group_broadcast(whole, [shape, other.shape])
        return merged(shape, groups)[0] < merged(whole, groups)[0]

    if not lacks_batch(x.shape):
        return x
    groups = emitter.group_broadcast(whole, [x.shape, other.shape])
    grown = [tuple(whole[axis] if axis in group else n for axis, n in enumerate(x.shape)) for group in groups]
    shape = min((shape for shape in grown if not lacks_batch(shape)), key=math.prod, default=whole)
    if shape == whole:
        return x
    repeats = [new // old for new, old in zip(shape[:-1], x.shape)]
    return BROADCAST(x, zeros((*repeats, shape[-1])))
