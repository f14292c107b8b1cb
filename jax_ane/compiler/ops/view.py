"""Arrays whose transposes and broadcasts are put off until an operation needs them, which is often never."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax_ane.compiler.ir.node import OPS, Arithmetic, Node
from jax_ane.compiler.ir.types import Shape
from jax_ane.compiler.ops import moves
from jax_ane.compiler.ops.leaves import CONSTANT, constant, zeros


@dataclass(frozen=True)
class View(Arithmetic):
    """An array of `shape`. Axis i of `node` is its axis `order[i]`, and has size one where it is broadcast.

    A node without axes is broadcast along all of them.
    """

    node: Node
    shape: Shape
    order: tuple[int, ...]

    @staticmethod
    def of(node: Node, shape: Shape | None = None) -> View:
        shape = node.shape if shape is None else shape
        return View(node, shape, tuple(range(len(shape))))

    def full(self, value: float, shape: Shape = ()) -> View:
        return View.of(constant(value), shape)

    @property
    def constant(self) -> float | None:
        return self.node.attribute if self.node.op is CONSTANT else None

    def arranged(self, order: Sequence[int]) -> Node:
        """The node with its axes in `order`, still broadcasting."""
        if not self.node.shape:
            return self.node
        return moves.transpose(self.node, [self.order.index(axis) for axis in order])

    def dense(self, order: Sequence[int] | None = None, axes: Iterable[int] | None = None) -> Node:
        """The node with its axes in `order`, and with the given axes, or all, at their full size."""
        order = range(len(self.shape)) if order is None else order
        wanted = set(order if axes is None else axes)
        node = self.arranged(order)
        stored = node.shape or (1,) * len(order)
        missing = [self.shape[axis] if axis in wanted and n == 1 else 1 for axis, n in zip(order, stored)]
        if self.constant == 0:
            return zeros(missing)
        if math.prod(missing) > 1 or self.constant is not None:
            return moves.BROADCAST(node, zeros(missing))
        return moves.reshape(node, stored)

    def stored(self, order: Sequence[int]) -> View:
        """The same array, whose node has this order and broadcasts no more."""
        return View(self.dense(order), self.shape, tuple(order))

    def apply(self, op: str, *others: Any) -> View:
        """An elementwise operation of this and other views or numbers, in the layout of the largest."""
        views = [self, *(x if isinstance(x, View) else self.full(x) for x in others)]
        rank = max(len(x.shape) for x in views)
        with_axes = [x for x in views if len(x.shape) == rank]
        order = max(with_axes, key=lambda x: x.node.size).order
        shape = tuple(map(max, zip(*(x.shape for x in with_axes))))
        nodes = [x.arranged(order) if x.shape else x.node for x in views]
        if all(x.op is CONSTANT for x in nodes):  # MIL needs a tensor among the operands.
            nodes[0] = moves.BROADCAST(nodes[0], zeros(()))
        return View(OPS[op](*nodes), shape, order)

    def transpose(self, permutation: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in permutation)
        return View(self.node, shape, tuple(permutation.index(axis) for axis in self.order))

    def embed(self, shape: Sequence[int], axes: dict[int, int]) -> View:
        """Makes axis i into axis `axes[i]` of `shape`. Other old axes have size one, and other new ones broadcast."""
        order = [axes[axis] for axis in self.order if axis in axes]
        for axis in range(len(shape)):
            if axis not in order:
                order.insert(axis, axis)
        if not self.node.shape:
            return View(self.node, tuple(shape), tuple(order))
        stored = {axes[axis]: n for axis, n in zip(self.order, self.node.shape) if axis in axes}
        return View(moves.reshape(self.node, [stored.get(axis, 1) for axis in order]), tuple(shape), tuple(order))

    def reshape(self, shape: Sequence[int]) -> View:
        if not self.node.shape:
            return View.of(self.node, tuple(shape))
        old_axes, new_axes = ([axis for axis, n in enumerate(s) if n > 1] for s in (self.shape, shape))
        only_unit_axes_change = [self.shape[i] for i in old_axes] == [shape[i] for i in new_axes]
        if only_unit_axes_change:
            return self.embed(shape, dict(zip(old_axes, new_axes)))
        return View.of(moves.reshape(self.dense(), shape))

    def split(self, axis: int, length: int) -> View:
        """Makes two axes of one, of which the second has this length. No element moves."""
        shape = self.with_axes(axis, axis + 1, self.shape[axis] // length, length)
        order = [i + (i > axis) for i in self.order]
        order.insert(order.index(axis) + 1, axis + 1)
        return View(moves.reshape(self.dense(self.order), [shape[i] for i in order]), shape, tuple(order))

    def merge(self, axis: int) -> View:
        """Makes one axis of this and the next. Elements move only if the two are stored apart."""
        stays = axis if self.shape[axis] > 1 else axis + 1
        together = [j for i in self.order for j in ((axis, axis + 1) if i == stays else {i} - {axis, axis + 1})]
        shape = self.with_axes(axis, axis + 2, self.shape[axis] * self.shape[axis + 1])
        order = tuple(i - (i > axis) for i in together if i != axis + 1)
        return View(moves.reshape(self.dense(together), [shape[i] for i in order]), shape, order)

    def with_axes(self, start: int, stop: int, *sizes: int) -> Shape:
        """The shape, with `sizes` in place of the axes from `start` up to `stop`."""
        return (*self.shape[:start], *sizes, *self.shape[stop:])

    def squeeze(self, axes: Sequence[int]) -> View:
        return self.reshape([n for axis, n in enumerate(self.shape) if axis not in axes])

    def order_with_first(self, axis: int) -> tuple[int, ...]:
        return (axis, *(i for i in self.order if i != axis))

    def order_with_last(self, axis: int) -> tuple[int, ...]:
        return (*(i for i in self.order if i != axis), axis)

    def reduce(self, op: str, axes: Sequence[int]) -> View:
        """Keeps the reduced axes, with size one."""
        node = OPS[op](self.dense(self.order, axes), attribute=tuple(sorted(map(self.order.index, axes))))
        return View(node, tuple(1 if axis in axes else n for axis, n in enumerate(self.shape)), self.order)

    def slice(self, axis: int, start: int, stop: int) -> View:
        shape = self.with_axes(axis, axis + 1, stop - start)
        is_broadcast = not self.node.shape or self.node.shape[self.order.index(axis)] == 1
        if is_broadcast:
            return View(self.node, shape, self.order)
        # A slice that starts inside the last axis saturates on some chips (C12).
        order = self.order_with_first(axis) if start else self.order
        node = self.arranged(order)
        origin = [start if i == axis else 0 for i in order]
        size = [stop - start if i == axis else n for i, n in zip(order, node.shape)]
        return View(moves.cut(node, origin, size), shape, order)

    def box(self, ranges: Mapping[int, range]) -> View:
        """Slices several axes at once, in the order in which they are stored."""
        kept = [ranges.get(axis, range(n)) for axis, n in enumerate(self.shape)]
        uncut = [axis for axis in self.order if not kept[axis].start]
        order = self.order_with_last(uncut[-1]) if uncut else self.order  # C12
        node = moves.cut(self.dense(order), [kept[axis].start for axis in order], [len(kept[axis]) for axis in order])
        return View(node, tuple(map(len, kept)), order)


def concatenate(parts: Sequence[View], axis: int) -> View:
    parts = [x for x in parts if x.shape[axis]]
    largest = max(parts, key=lambda x: x.node.size)
    order = largest.order_with_first(axis)
    node = moves.concat([x.dense(order) for x in parts])
    return View(node, largest.with_axes(axis, axis + 1, node.shape[0]), order)
