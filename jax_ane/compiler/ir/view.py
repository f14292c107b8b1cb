"""Arrays whose transposes and broadcasts are put off until an operation needs them, which is often never."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_ane.compiler.ir.graph import Graph, Node, Shape


@dataclass(frozen=True)
class View:
    """An array of `shape`. Axis i of `node` is its axis `order[i]`, and has size one where it is broadcast.

    A node without axes is broadcast along all of them.
    """

    graph: Graph
    node: Node
    shape: Shape
    order: tuple[int, ...]

    @staticmethod
    def of(graph: Graph, node: Node, shape: Shape | None = None) -> View:
        shape = node.shape if shape is None else shape
        return View(graph, node, shape, tuple(range(len(shape))))

    def full(self, value: float, shape: Shape = ()) -> View:
        return View.of(self.graph, self.graph.constant(value), shape)

    @property
    def constant(self) -> float | None:
        return self.node.attribute if self.node.op == "constant" else None

    def arranged(self, order: Sequence[int]) -> Node:
        """The node with its axes in `order`, still broadcasting."""
        if not self.node.shape:
            return self.node
        return self.graph.transpose(self.node, [self.order.index(axis) for axis in order])

    def dense(self, order: Sequence[int] | None = None, axes: Iterable[int] | None = None) -> Node:
        """The node with its axes in `order`, and with the given axes, or all, at their full size."""
        order = range(len(self.shape)) if order is None else order
        axes = set(order if axes is None else axes)
        node = self.arranged(order)
        stored = node.shape or (1,) * len(order)
        missing = [self.shape[axis] if axis in axes and n == 1 else 1 for axis, n in zip(order, stored)]
        if math.prod(missing) > 1 or node.op == "constant":
            # `tile` is only known to work for a few factors (C23).
            zeros = self.graph.zeros(missing)
            return zeros if self.constant == 0 else self.graph.apply("add", node, zeros)
        return self.graph.reshape(node, stored)

    def apply(self, op: str, *others: View | float) -> View:
        """An elementwise operation, in the layout of its largest operand."""
        views = [self, *(x if isinstance(x, View) else self.full(x) for x in others)]
        rank = max(len(x.shape) for x in views)
        ranked = [x for x in views if len(x.shape) == rank]
        order = max(ranked, key=lambda x: x.node.size).order
        shape = tuple(map(max, zip(*(x.shape for x in ranked))))
        nodes = [x.arranged(order) if x.shape else x.node for x in views]
        if all(x.op == "constant" for x in nodes):
            nodes[0] = self.graph.apply("add", nodes[0], self.graph.zeros(()))
        return View(self.graph, self.graph.apply(op, *nodes), shape, order)

    def transpose(self, permutation: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in permutation)
        return View(self.graph, self.node, shape, tuple(permutation.index(axis) for axis in self.order))

    def embed(self, shape: Sequence[int], axes: dict[int, int]) -> View:
        """Makes axis i into axis `axes[i]` of `shape`. Other old axes have size one, and other new ones broadcast."""
        order = [axes[axis] for axis in self.order if axis in axes]
        sizes = {axes[axis]: n for axis, n in zip(self.order, self.node.shape) if axis in axes}
        for axis in range(len(shape)):
            if axis not in order:
                order.insert(axis, axis)
        node = self.node.shape and self.graph.reshape(self.node, [sizes.get(axis, 1) for axis in order])
        return View(self.graph, node or self.node, tuple(shape), tuple(order))

    def reshape(self, shape: Sequence[int]) -> View:
        old, new = ([i for i, n in enumerate(s) if n > 1] for s in (self.shape, shape))
        if not self.node.shape:
            return View.of(self.graph, self.node, tuple(shape))
        if [self.shape[i] for i in old] == [shape[i] for i in new]:
            return self.embed(shape, dict(zip(old, new)))
        return View.of(self.graph, self.graph.reshape(self.dense(), shape))

    def along(self, axis: int, position: int) -> tuple[int, ...]:
        """The present order, with `axis` moved to the first (0) or last (-1) position."""
        others = [i for i in self.order if i != axis]
        return (*others, axis) if position else (axis, *others)

    def reduce(self, op: str, axes: Sequence[int]) -> View:
        """Keeps the reduced axes, with size one."""
        node = self.graph.reduce(op, self.dense(self.order, axes), map(self.order.index, axes))
        return View(self.graph, node, tuple(1 if i in axes else n for i, n in enumerate(self.shape)), self.order)

    def slice(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        if not self.node.shape or self.node.shape[self.order.index(axis)] == 1:
            return View(self.graph, self.node, shape, self.order)
        # A slice that starts inside the last axis saturates on some chips (C12).
        order = self.along(axis, 0) if start else self.order
        node = self.arranged(order)
        size = [stop - start if i == axis else n for i, n in zip(order, node.shape)]
        return View(self.graph, self.graph.slice(node, [start * (i == axis) for i in order], size), shape, order)


def concatenate(parts: Sequence[View], axis: int) -> View:
    parts = [x for x in parts if x.shape[axis]]
    largest = max(parts, key=lambda x: x.node.size)
    order = largest.along(axis, 0)
    node = largest.graph.concat([x.dense(order) for x in parts])
    return View(largest.graph, node, (*largest.shape[:axis], node.shape[0], *largest.shape[axis + 1 :]), order)


def contract(a: View, b: View, dimension_numbers: tuple, max_extent: int) -> View:
    """`dot_general`, as one batched matmul that moves as few elements as it can."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    sides = [_Side(a, a_batch, a_summed), _Side(b, b_batch, b_summed)]
    # Name every axis: those of the result by their position in it, and the summed ones after them.
    shape = [a.shape[i] for i in a_batch] + [x.view.shape[i] for x in sides for i in x.free]
    sizes = shape + [a.shape[i] for i in a_summed]
    first_free = len(a_batch)
    for side in sides:
        names = dict(zip(side.batch, range(len(a_batch)))) | dict(zip(side.summed, range(len(shape), len(sizes))))
        names |= {axis: first_free + i for i, axis in enumerate(side.free)}
        first_free += len(side.free)
        side.name(names, sizes)
    left, right = sides[::-1] if sides[0].ends_free and not sides[1].ends_free else sides

    # The batch folds into the rows. Only axes that would make them too long stay outside, where they broadcast.
    batch, summed = list(left.batch), list(max(sides, key=lambda x: x.view.node.size).summed)
    groups = [list(left.free), list(right.free), summed]
    for group in groups:
        while len(group) > 1 and math.prod(sizes[i] for i in group) > max_extent:
            batch.append(group.pop(0))

    def matrix(side: _Side, rows: list[int], columns: list[int]) -> Node:
        outside = [i for i in range(len(sizes)) if i not in batch + rows + columns]
        node = side.view.dense(outside + batch + rows + columns)
        folded = [math.prod(sizes[i] for i in group) for group in (rows, columns)]
        return a.graph.reshape(node, [side.view.shape[i] for i in batch] + folded)

    x = matrix(left, summed, groups[0]) if left.ends_free else matrix(left, groups[0], summed)
    y = matrix(right, summed, groups[1]) if right.ends_free else matrix(right, groups[1], summed)
    node = a.graph.matmul(x, y, (left.ends_free, not right.ends_free))
    node = a.graph.reduce("reduce_sum", node, [i for i, axis in enumerate(batch) if axis >= len(shape)])
    order = tuple(axis for axis in batch + groups[0] + groups[1] if axis < len(shape))
    order = tuple(sorted(order, key=lambda axis: shape[axis] > 1))  # A last axis of size one would pad 32-fold.
    return View(a.graph, a.graph.reshape(node, [shape[axis] for axis in order]), tuple(shape), order)


class _Side:
    """One operand of a contraction."""

    def __init__(self, view: View, batch: Sequence[int], summed: Sequence[int]) -> None:
        self.view, self.batch, self.summed = view, list(batch), list(summed)
        self.free = [i for i in range(len(view.shape)) if i not in (*batch, *summed)]
        self.ends_free = [i for i in view.order if view.shape[i] > 1][-1:] in [[i] for i in self.free]

    def name(self, names: dict[int, int], sizes: list[int]) -> None:
        """Renames the axes, adds the other operand's with size one, and lists each kind in its stored order."""
        self.view = self.view.embed([n if i in names.values() else 1 for i, n in enumerate(sizes)], names)
        self.batch, self.summed, self.free = (
            sorted((names[i] for i in axes), key=self.view.order.index) for axes in (self.batch, self.summed, self.free)
        )
