"""Cuts axes that are too long for the chip into tiles (C3), and pads contractions and rows (C5, C14)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from jax_ane.compiler.ir.graph import REDUCTIONS, Graph, Node, Shape, UnsupportedError, ancestors
from jax_ane.native import ROW_MULTIPLE

Origin = tuple[int, ...]
Tiles = dict[Origin, Node]


class Window(NamedTuple):
    """Where a tile lies in its dense host buffer; cc/runtime/plan.h has the details."""

    offset: int
    channel_stride: int
    row_stride: int
    rows: int
    columns: int


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def slot_shape(shape: Shape, chip: Any) -> Shape:
    """The channels, rows and columns of the surface that holds a tile."""
    *outer, rows, columns = (1, 1, *shape)
    while outer and rows == 1 < columns:
        rows = outer.pop()
    while math.prod(outer) > chip.max_channels and rows * outer[-1] <= chip.max_extent:
        rows *= outer.pop()
    if math.prod(outer) > chip.max_channels:
        raise UnsupportedError(f"\n  an array of shape {shape} does not fit the engine's surfaces; use a smaller batch")
    return math.prod(outer), rows, columns


def window(whole: Shape, origin: Origin, tile: Shape, chip: Any) -> Window:
    _, rows, columns = slot_shape(tile, chip)
    whole, origin, tile = (1, 1, 1, *whole), (0, 0, 0, *origin), (1, 1, 1, *tile)
    strides = [math.prod(whole[i + 1 :]) for i in range(len(whole))]
    # The axes that merge into the rows, and into the channels, must be whole but for the first of each.
    first_row = max(i for i in range(1, len(tile) - 1) if math.prod(tile[i:-1]) == rows)
    for axes in (range(first_row), range(first_row, len(tile) - 1)):
        if any(tile[i] != whole[i] for i in [i for i in axes if whole[i] > 1][1:]):
            raise UnsupportedError(f"\n  an array of shape {whole[3:]} has too long an axis among its leading ones")
    offset = sum(i * stride for i, stride in zip(origin, strides))
    return Window(offset, strides[first_row - 1], strides[-2], rows, columns)


class Legalizer:
    """Maps each node to its tiles. An input's tiles read `staged` nodes, with attribute (input index, window)."""

    def __init__(self, graph: Graph, roots: Sequence[Node], chip: Any) -> None:
        self.g, self.chip = graph, chip
        self.tiles: dict[Node, Tiles] = {}
        self.partial_sums: dict[Node, list[Node]] = {}
        self._padded: dict[Node, Node] = {}
        nodes = ancestors(roots)
        self._users: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for x in node.operands:
                self._users[x].append(node)
        for node in nodes:
            if node.op == "input":
                # The host stages an input in the shape that its only user wants, for nothing.
                users = self._users[node]
                staged = users[0] if [x.op for x in users] == ["reshape"] and node not in roots else node
                self.tiles[staged] = dict(self._stage(staged, node.attribute))
            elif node not in self.tiles:
                self.tiles[node] = {origin: self._tile(node, origin, shape) for origin, shape in self._grid(node.shape)}

    def _cuts(self, length: int) -> list[tuple[int, int]]:
        count = -(-length // self.chip.max_extent)
        step = round_up(-(-length // count), ROW_MULTIPLE)
        return [(start, min(step, length - start)) for start in range(0, length, step)]

    def _grid(self, shape: Shape) -> Iterator[tuple[Origin, Shape]]:
        for cuts in itertools.product(*map(self._cuts, shape)):
            yield tuple(start for start, _ in cuts), tuple(length for _, length in cuts)

    def _stage(self, node: Node, index: int) -> Iterator[tuple[Origin, Node]]:
        sums_rows = any(
            user.op == "matmul" and _summed_axis(user, side) == -2 and user.operands[side] is node
            for user in self._users[node]
            for side in (0, 1)
        )
        for origin, shape in self._grid(node.shape):
            channels, rows, columns = slot = slot_shape(shape, self.chip)
            is_matrix = shape[-2:] == (rows, columns)
            padded = (round_up(rows, ROW_MULTIPLE if sums_rows and is_matrix else 1), round_up(columns, ROW_MULTIPLE))
            staged = self.g.node(
                "staged", (), (channels, *padded), (index, window(node.shape, origin, shape, self.chip))
            )
            tile = self.g.reshape(self.g.slice(staged, (0, 0, 0), slot), shape)
            if is_matrix:
                self._padded[tile] = self.g.reshape(staged, (*shape[:-2], *padded))
            yield origin, tile

    def _at(self, x: Node, origin: Sequence[int]) -> Node:
        """The tile of `x` at `origin`, or its only one along an axis that broadcasts."""
        return self.tiles[x][tuple(start if n > 1 else 0 for start, n in zip(origin, x.shape))]

    def _tile(self, node: Node, origin: Origin, shape: Shape) -> Node:
        if node.op == "matmul":
            return self._sum(node, list(self._products(node, origin, shape)))
        if node.op in REDUCTIONS:
            return self._reduce(node, origin)
        if node.op == "reshape":
            return self.g.reshape(self._reshaped(node, origin), shape)
        if node.op == "transpose":
            origin = tuple(origin[node.attribute.index(axis)] for axis in range(len(origin)))
        elif node.op in ("concat", "slice"):
            for x in node.operands:
                if any(a != b and max(a, b) > self.chip.max_extent for a, b in zip(x.shape, node.shape)):
                    raise self._too_long(node)
        return self.g.node(node.op, [self._at(x, origin) for x in node.operands], shape, node.attribute)

    def _too_long(self, node: Node) -> UnsupportedError:
        change = f"{node.op} from shape {node.operands[0].shape} to {node.shape}"
        return UnsupportedError(f"\n  {change}: it changes an axis longer than the limit of {self.chip.max_extent}")

    def _reshaped(self, node: Node, origin: Origin) -> Node:
        def long_axes(shape: Shape) -> dict[tuple[int, int], int]:
            return {(math.prod(shape[:i]), n): i for i, n in enumerate(shape) if n > self.chip.max_extent}

        [x] = node.operands
        old, new = long_axes(x.shape), long_axes(node.shape)
        if old.keys() != new.keys():
            raise self._too_long(node)
        starts = {old[key]: origin[new[key]] for key in old}
        return self._at(x, [starts.get(axis, 0) for axis in range(len(x.shape))])

    def _sum(self, node: Node, terms: list[Node]) -> Node:
        if len(terms) > 1:
            self.partial_sums.setdefault(node, []).extend(terms)
        return reduce(partial(self.g.apply, "add"), terms)

    def _reduce(self, node: Node, origin: Origin) -> Node:
        [x], axes = node.operands, node.attribute
        kept = lambda at: [start for i, start in enumerate(at) if i not in axes]
        tiles = [tile for at, tile in self.tiles[x].items() if kept(at) == kept(origin)]
        parts = [self.g.reduce(node.op, tile, axes) for tile in tiles]
        if node.op == "reduce_sum":
            return self._sum(node, parts)
        if node.op == "reduce_mean" and len(parts) > 1:
            parts = [self.g.apply("mul", y, tile.size / sum(t.size for t in tiles)) for y, tile in zip(parts, tiles)]
        combine = {"reduce_max": "maximum", "reduce_min": "minimum", "reduce_mean": "add"}[node.op]
        return reduce(partial(self.g.apply, combine), parts)

    def _products(self, node: Node, origin: Origin, shape: Shape) -> Iterator[Node]:
        for start, length in self._cuts(node.operands[0].shape[_summed_axis(node, 0)]):
            factors = []
            for side, x in enumerate(node.operands):
                axis, free = _summed_axis(node, side), origin[side - 2]
                tile = self._at(x, (*origin[:-2], *((start, free) if axis == -2 else (free, start))))
                factors.append(self._pad(tile, axis, round_up(length, self.chip.contraction_multiple)))
            yield self.g.slice(self.g.matmul(factors[0], factors[1], node.attribute), (0,) * len(shape), shape)

    def _pad(self, x: Node, axis: int, length: int) -> Node:
        """Zeros that the host has staged are free. The engine has no `pad`, so others take a concatenation."""
        if x in self._padded and self._padded[x].shape[axis] == length:
            return self._padded[x]
        if x.shape[axis] == length:
            return x
        rank = len(x.shape)
        order = [rank + axis, *(i for i in range(rank) if i != rank + axis)]
        x = self.g.transpose(x, order)
        x = self.g.concat([x, self.g.zeros((length - x.shape[0], *x.shape[1:]))])
        return self.g.transpose(x, [order.index(i) for i in range(rank)])


def _summed_axis(matmul: Node, side: int) -> int:
    return -2 if matmul.attribute[side] != side else -1
