"""Chooses the operations that row_blocks.py runs block by block, in groups that pass blocks to each other."""

from functools import cache

from jax_ane.compiler.ir.graph import Graph, Output
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.types import Shape
from jax_ane.compiler.ir.work import ELEMENT_BYTES, ON_CHIP_BYTES, ROWS_IN_A_LOAD
from jax_ane.compiler.ops.arithmetic import ADD, MAXIMUM, MINIMUM
from jax_ane.compiler.ops.moves import IN_MEMORY, RESHAPE, SLICE
from jax_ane.compiler.ops.products import MATMUL
from jax_ane.compiler.ops.reductions import REDUCE_MAX, REDUCE_MEAN, REDUCE_MIN, REDUCE_SUM, SOFTMAX
from jax_ane.compiler.ops.tiling import Box, even_cuts, tile_by_tile

LARGE = 1 << 17  # Elements. Smaller tensors are cut only where they lie between large ones.
JOINS = {MATMUL: ADD, REDUCE_MAX: MAXIMUM, REDUCE_MIN: MINIMUM}  # Of partial results.


class Blocks:
    """The blocks of so many rows, and what an operation reads for each."""

    def __init__(self, program: Graph, rows: int) -> None:
        self.ranges, self.rows, self.cuts = program.ranges, rows, even_cuts(rows, ROWS_IN_A_LOAD)
        self.of = cache(self._boxes)

    def _boxes(self, shape: Shape) -> tuple[Box, ...]:
        """Where each block lies in a tensor. Empty if a block is no box, or ends inside the last axis."""
        boxes = []
        for start, length in self.cuts:
            box = Box((0,) * len(shape), shape)
            for axis, n in enumerate(shape[:-1]):
                (index, start), length = divmod(start * n, self.rows), length * n
                if start == 0 and length % self.rows == 0:
                    boxes.append(box.along(axis, index, length // self.rows))
                    break
                if start + length > self.rows:
                    return ()
                box = box.along(axis, index, 1)
        return tuple(boxes) if len(boxes) == len(self.cuts) else ()

    def reads(self, node: Node) -> list[tuple[Box, ...]]:
        """For each operand, the part that each block reads, or nothing for all of it. Empty if `node` stays whole."""
        if not node.operands:
            return []
        own, first = self.of(node.shape), self.of(node.operands[0].shape)
        if node.op is MATMUL and len(node.shape) == 2 and first:
            second = self.of(node.operands[1].shape)
            return [first, ()] if not node.attribute.left else [first, second] if self._adds_up(node) else []
        if first and ((own and node.op is RESHAPE) or (node.op is not MATMUL and is_partial(node))):
            return [first]
        if own and is_elementwise(node):
            return [tuple(box.broadcast_from(x.shape) for box in own if x.shape) for x in node.operands]
        if own and node.op in (SLICE, SOFTMAX, REDUCE_MAX, REDUCE_MIN, REDUCE_SUM, REDUCE_MEAN):
            cut_axes = 1 + max(axis for axis, n in enumerate(node.shape) if own[0].shape[axis] < n)
            return [first] if node.operands[0].shape[:cut_axes] == node.shape[:cut_axes] else []
        return []

    def _adds_up(self, product: Node) -> bool:
        """Whether a product over the rows, such as an adapter's dW, is cheap and safe to add up from its blocks."""
        left, right = product.operands
        is_thin = len(self.cuts) * product.size < right.size and not product.attribute.right
        is_safe = self.ranges is not None and self.ranges.bounds_partial_sums(product.range_value)
        return is_thin and is_safe and left.shape[0] == self.rows

    def sources(self, node: Node) -> list[Node]:
        """The operands of which a block of `node` needs only the same block."""
        reads = zip(node.operands, self.reads(node))
        return [x for x, boxes in reads if boxes and boxes == self.of(x.shape) and not is_partial(x)]


def is_partial(node: Node) -> bool:
    """Whether each block gives a partial result, rather than a part of the result."""
    return node.attribute.left if node.op is MATMUL else node.op in JOINS and node.size == 1


def is_elementwise(x: Node) -> bool:
    return x.op.tile is tile_by_tile and not x.op.cost.is_heavy and x.op is not IN_MEMORY


def is_view(x: Node) -> bool:
    return x.op in (RESHAPE, SLICE)


def stored(x: Node) -> Node:
    return stored(x.operands[0]) if is_view(x) else x


class Grouping:
    """Starts from all the operations that can be cut, the *members*, and drops those that are better off whole."""

    def __init__(self, program: Graph, blocks: Blocks) -> None:
        self.program = program
        self.members = {x: blocks.sources(x) for x in program.nodes if blocks.reads(x)}  # In the program's order.
        self.readers: dict[Node, set[Node | Output]] = {x: set() for x in program.nodes}  # Views are looked through.
        for x, users in program.users.items():
            self.readers[stored(x)].update(y for y in users if isinstance(y, Output) or not is_view(y))

    def groups(self) -> list[list[Node]]:
        """The connected sets of members that keep a tensor out of DRAM, each in the program's order."""
        while unwanted := self._idle() or self._in_chains() or self._needed_whole() or self._too_late():
            self.members = {x: sources for x, sources in self.members.items() if x not in unwanted}
        group_of = self._connected()
        gains = lambda x: self._takes_room(x) and 2 * ELEMENT_BYTES * x.size >= ON_CHIP_BYTES
        chosen = {id(group_of[x]): group_of[x] for x in self.members if gains(x) and self._member_readers(x)}
        return [sorted(group, key=lambda x: x.number) for group in chosen.values()]

    def _sources(self, x: Node) -> list[Node]:
        return [y for y in self.members.get(x, ()) if y in self.members]

    def _member_readers(self, x: Node) -> set[Node | Output]:
        return self.readers[x] & self.members.keys()

    def _takes_room(self, x: Node) -> bool:
        """On chip or in DRAM. The engine hands any other result to its only reader, a tile at a time."""
        readers = self.readers[x]
        return not x.operands or len(readers) > 1 or any(isinstance(y, Output) or y.op is MATMUL for y in readers)

    def _idle(self) -> set[Node]:
        """Members that neither make nor read a large member, nor lie between two that do."""
        after_large, before_large = set[Node](), set[Node]()
        for x in self.members:
            if (x.size >= LARGE and not is_view(x)) or not after_large.isdisjoint(self._sources(x)):
                after_large.add(x)
        for x in reversed(self.members):
            if x in before_large or (not is_view(x) and any(y.size >= LARGE for y in (x, *self._sources(x)))):
                before_large.update([x, *self._sources(x)])
        return self.members.keys() - (after_large & before_large)

    def _in_chains(self) -> set[Node]:
        """Members whose operand would have to be stored only because they read it in parts."""
        found = set[Node]()
        for x, sources in self.members.items():
            whole = (y for y in map(stored, sources) if y not in self.members or y in found)
            if any(y.size >= LARGE and not self._takes_room(y) for y in whole):
                found.add(x)
        return found

    def _needed_whole(self) -> set[Node]:
        """Large members that some readers need whole. They are then in DRAM for the others too."""
        return {x for x in self.members if x.size >= LARGE and set() < self._member_readers(x) < self.readers[x]}

    def _too_late(self) -> set[Node]:
        """Members that need a whole result of their own group, or of a group that in turn waits for theirs."""
        group_of = {x: group[0] for x, group in self._connected().items()}  # A group goes by its first member.
        upstream: dict[Node, frozenset[Node]] = {}  # The groups of which a node needs the last block.
        waits_for = {group: {group} for group in group_of.values()}
        for x in self.program.nodes:
            whole = (group_of[y] for y in x.operands if y in group_of and y not in self.members.get(x, ()))
            upstream[x] = frozenset(whole).union(*(upstream[y] for y in x.operands))
            if x in group_of:
                waits_for[group_of[x]] |= upstream[x]
        for between, further in waits_for.items():  # Warshall's transitive closure.
            for groups in waits_for.values():
                if between in groups:
                    groups |= further
        return {x for x, own in group_of.items() if any(own in waits_for[group] for group in upstream[x])}

    def _connected(self) -> dict[Node, list[Node]]:
        group_of: dict[Node, list[Node]] = {}
        for x in self.members:
            group_of[x] = [x]
            for y in self._sources(x):
                if group_of[y] is not group_of[x]:
                    smaller, larger = sorted((group_of[x], group_of[y]), key=len)
                    larger += smaller
                    group_of.update(dict.fromkeys(smaller, larger))
        return group_of
