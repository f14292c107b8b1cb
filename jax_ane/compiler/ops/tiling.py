"""What an operation's `tile` function works with: axes that are too long for the chip are cut alike everywhere (C3)."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.types import Shape
from jax_ane.native import ROW_MULTIPLE


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def even_cuts(length: int, longest: int) -> list[tuple[int, int]]:
    """The start and the length of each piece of an axis. They are as few and as even as whole rows allow."""
    count = round_up(length, longest) // longest
    step = round_up(round_up(length, count) // count, ROW_MULTIPLE)
    return [(start, min(step, length - start)) for start in range(0, length, step)]


class Box(NamedTuple):
    origin: Shape
    shape: Shape

    def along(self, axis: int, start: int, length: int) -> "Box":
        """The box with another range on one axis."""
        return Box(*((*old[:axis], new, *old[axis + 1 :]) for old, new in zip(self, (start, length))))

    def broadcast_from(self, shape: Shape) -> "Box":
        """What it reads of an operand of this shape."""
        origin = tuple(start if n > 1 else 0 for start, n in zip(self.origin, shape))
        return Box(origin, tuple(map(min, self.shape, shape)))

    def within(self, axis: int, start: int, length: int) -> "Box | None":
        """Its part inside that range, measured from the range's start."""
        low = max(self.origin[axis] - start, 0)
        high = min(self.origin[axis] + self.shape[axis] - start, length)
        return self.along(axis, low, high - low) if low < high else None


class Tiles:
    """The tiles of the nodes that have been cut so far, by their origins."""

    def __init__(self, max_extent: int) -> None:
        self.max_extent = max_extent
        self.of: dict[Node, dict[Shape, Node]] = {}
        self.partial_sums: dict[Node, list[Node]] = {}

    def cuts(self, length: int) -> list[tuple[int, int]]:
        return even_cuts(length, self.max_extent)

    def grid(self, shape: Shape) -> Iterator[Box]:
        for cuts in itertools.product(*map(self.cuts, shape)):
            yield Box(tuple(start for start, _ in cuts), tuple(length for _, length in cuts))

    def at(self, x: Node, origin: Sequence[int]) -> Node:
        """The tile of `x` at `origin`, or its only one along an axis that broadcasts."""
        return self.of[x][tuple(start if n > 1 else 0 for start, n in zip(origin, x.shape))]

    def add_up(self, node: Node, terms: list[Node]) -> Node:
        """Adds the sums over the pieces of a long axis. They are noted for overflow checks, since inf - inf is zero."""
        if len(terms) > 1:
            self.partial_sums.setdefault(node, []).extend(terms)
        return reduce(Node.__add__, terms)


def tile_by_tile(tiles: Tiles, node: Node, box: Box) -> Node:
    """For an operation whose every tile follows from its operands' tiles at the same place."""
    return node.like(*(tiles.at(x, box.origin) for x in node.operands))
