"""The typed graph: float16 tensors of any rank, and the few operations that the engine has.

Booleans are zeros and ones. Elementwise operands have the result's rank, with unit axes that broadcast, or no axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Shape = tuple[int, ...]

COMPARISONS = frozenset({"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"})
REDUCTIONS = frozenset({"reduce_max", "reduce_mean", "reduce_min", "reduce_sum"})
MOVES = frozenset({"reshape", "slice", "transpose"})
MAX_RANK = 5  # C2
_MAX_BRANCHES = 8  # C22


class UnsupportedError(NotImplementedError):
    """A function that the Neural Engine cannot run."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`attribute` is an input's index, a constant's value, or the axes, permutation, origin or flags of `op`."""

    op: str
    operands: tuple[Node, ...]
    shape: Shape
    attribute: Any
    number: int  # Operands have lower numbers than their users.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> Node:
        """The node whose elements this one has, in the same order."""
        return self.operands[0] if self.op == "reshape" else self


def ancestors(roots: Iterable[Node], leaves: Iterable[Node] = ()) -> list[Node]:
    """The roots and all that they are computed from, operands first, not looking behind `leaves`."""
    leaves, found, pending = set(leaves), set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in leaves else node.operands
    return sorted(found, key=lambda node: node.number)


class Graph:
    """Makes nodes, each only once, and cancels movements that undo each other."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def node(self, op: str, operands: Sequence[Node], shape: Sequence[int], attribute: Any = None) -> Node:
        if op in MOVES and operands[0].op == "zeros":
            return self.zeros(shape)
        key = (op, tuple(operands), tuple(shape), attribute)
        return self._nodes.setdefault(key, Node(*key, len(self._nodes)))

    def constant(self, value: float) -> Node:
        return self.node("constant", (), (), float(value))

    def zeros(self, shape: Sequence[int]) -> Node:
        return self.node("zeros", (), shape)

    def apply(self, op: str, *operands: Node | float) -> Node:
        """An elementwise operation."""
        nodes = [x if isinstance(x, Node) else self.constant(x) for x in operands]
        return self.node(op, nodes, np.broadcast_shapes(*(x.shape for x in nodes)))

    def reduce(self, op: str, x: Node, axes: Iterable[int]) -> Node:
        """Keeps the reduced axes, with size one."""
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] > 1))
        return self.node(op, [x], [1 if i in axes else n for i, n in enumerate(x.shape)], axes) if axes else x

    def matmul(self, a: Node, b: Node, transposed: tuple[bool, bool]) -> Node:
        rows, columns = a.shape[-1 if transposed[0] else -2], b.shape[-2 if transposed[1] else -1]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return self.node("matmul", [a, b], (*batch, rows, columns), transposed)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        x = x.base
        if x.op == "to_int8":  # It stays beside the product that it feeds.
            return self.apply(x.op, self.reshape(x.operands[0], shape))
        return x if x.shape == tuple(shape) else self.node("reshape", [x], shape)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        if x.op == "transpose":
            x, order = x.operands[0], [x.attribute[axis] for axis in order]
        shape = [x.shape[axis] for axis in order]
        long = [axis for axis in order if x.shape[axis] > 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        rank = sorted(long).index
        if sum(rank(b) != rank(a) + 1 for a, b in pairwise(long)) + 1 <= MAX_RANK:
            return self.node("transpose", [x], shape, tuple(order))
        # Too many axes part company for one step, so they go to their places one at a time.
        present = list(range(len(order)))
        for position, axis in enumerate(order):
            step = [i for i in range(len(order)) if present[i] != axis]
            step.insert(position, present.index(axis))
            if step != sorted(step):
                x, present = (
                    self.node("transpose", [x], [x.shape[i] for i in step], tuple(step)),
                    [present[i] for i in step],
                )
        return x

    def slice(self, x: Node, origin: Sequence[int], shape: Sequence[int]) -> Node:
        return x if x.shape == tuple(shape) else self.node("slice", [x], shape, tuple(origin))

    def concat(self, parts: Sequence[Node]) -> Node:
        """Along the first axis, which becomes the engine's channel axis (C9)."""
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _MAX_BRANCHES:
            return self.concat([self.concat(parts[i : i + _MAX_BRANCHES]) for i in range(0, len(parts), _MAX_BRANCHES)])
        return self.node("concat", parts, (sum(x.shape[0] for x in parts), *parts[0].shape[1:]))

    def like(self, node: Node, operands: Sequence[Node]) -> Node:
        """The same operation on other operands of the same shapes."""
        if node.op == "reshape":
            return self.reshape(operands[0], node.shape)
        return self.node(node.op, operands, node.shape, node.attribute)
