"""Loop tiling: runs a group of operations on one block of rows after another, so that its tensors stay on chip.

    h = f(x)                          h1 = f(x[:256]);  y1 = h1 @ w;  m1 = reduce_max(h1)
    y = h @ w                   ->    h2 = f(x[256:]);  y2 = h2 @ w;  m2 = reduce_max(h2)
    m = reduce_max(h)                 y = concat(y1, y2);  m = maximum(m1, m2)

A whole `h` would be written to DRAM once and read twice. The products lose nothing, since the engine streams `w` anew
for every 256 rows in any case. Rows are the outermost axis, so a block is the same share of every tensor's elements,
whatever its shape.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, reduce

from jax_ane.compiler.backend.row_groups import JOINS, LARGE, Blocks, Grouping, is_partial, is_view, stored
from jax_ane.compiler.ir.graph import Graph, Output, copy
from jax_ane.compiler.ir.node import Node, ancestors
from jax_ane.compiler.ir.work import ROWS_IN_A_LOAD
from jax_ane.compiler.ops.arithmetic import MUL
from jax_ane.compiler.ops.leaves import SURFACE
from jax_ane.compiler.ops.moves import IN_MEMORY, RESHAPE, concat, cut, reshape, transpose
from jax_ane.compiler.ops.products import MATMUL
from jax_ane.native import ROW_MULTIPLE

_MOST_BLOCKS = 16  # Each adds a copy of the group to the program.


def in_row_blocks(program: Graph) -> Graph | None:
    """The program in blocks, or None if that would keep nothing on chip. The caller judges whether it is faster."""
    heights = Counter(x.shape[0] for x in program.nodes if x.op is MATMUL and len(x.shape) == 2)
    suitable = [n for n in heights if ROWS_IN_A_LOAD < n <= _MOST_BLOCKS * ROWS_IN_A_LOAD and n % ROW_MULTIPLE == 0]
    if not suitable:
        return None
    blocks = Blocks(program, rows=max(suitable, key=heights.__getitem__))
    groups = Grouping(program, blocks).groups()
    return _rebuild(program, blocks, groups) if groups else None


def _rebuild(program: Graph, blocks: Blocks, groups: list[list[Node]]) -> Graph:
    group_of, new = {x: group for group in groups for x in group}, dict[Node, Node]()

    def build(nodes: Iterable[Node]) -> None:
        for x in ancestors(nodes, leaves=new):
            if x in new:
                continue
            if group := group_of.get(x):
                build(y for member in group for y in member.operands if group_of.get(y) is not group)
                new.update(_run(blocks, _depth_first(program, group), new))
            else:
                new[x] = copy(x, *(new[y] for y in x.operands))

    for x in (*(x for x in program.nodes if x not in group_of), *(x for x, _ in program.outputs)):
        build([x])
    return replace(program, outputs=tuple(Output(new[x], role) for x, role in program.outputs))


def _depth_first(program: Graph, group: list[Node]) -> list[Node]:
    """An order that needs little room: each value is made when it is needed, and at once reduced where it is to be."""
    members, order = set(group), dict[Node, None]()
    readers = lambda x: [y for y in program.users[x] if y in members]
    pending = [x for x in reversed(group) if not readers(x)]
    while pending:
        x = pending.pop()
        if missing := [y for y in x.operands if y in members and y not in order]:
            pending += [x, max(missing, key=lambda y: y.number)]
        elif x not in order:
            order[x] = None
            is_ready = lambda y: order.keys() >= members.intersection(y.operands)
            pending += sorted(filter(is_ready, readers(x)), key=lambda y: (-y.size, -y.number))
    return list(order)


def _run(blocks: Blocks, group: list[Node], whole: Mapping[Node, Node]) -> dict[Node, Node]:
    """Builds the group block by block, from the `whole` tensors that it reads. Returns its own whole tensors."""
    # A large weight is transposed once for all blocks.
    with_flag = (x for x in group if x.op is MATMUL and x.attribute.right and x.operands[1].size >= LARGE)
    transposed = {x: IN_MEMORY(transpose(whole[x.operands[1]], (1, 0))) for x in with_flag}
    reads, parts = {x: blocks.reads(x) for x in group}, {x: list[Node]() for x in group}
    cut_out = cache(lambda x, box: cut(whole[x], *box))

    @cache
    def for_block(x: Node, i: int) -> Node:
        """Rescales an adapter's matrix anew. One copy for all blocks would keep its room on chip to the end."""
        if (source := stored(x)).op is not MUL or stored(source.operands[0]).op is not SURFACE or x.size == 1:
            return x
        return x.like(for_block(x.operands[0], i)) if is_view(x) else x.like(*x.operands)

    def part(x: Node, i: int) -> Node:
        operands = [
            parts[y][i] if y in parts else cut_out(y, boxes[i]) if boxes else for_block(whole[y], i)
            for y, boxes in zip(x.operands, reads[x])
        ]
        if x in transposed:
            return MATMUL(operands[0], transposed[x], attribute=x.attribute._replace(right=False))
        if not is_view(x):
            return x.like(*operands)
        shape = blocks.of(x.shape)[i].shape
        return reshape(operands[0], shape) if x.op is RESHAPE else cut(operands[0], x.attribute.origin, shape)

    def joined(x: Node) -> Node:
        if is_partial(x):
            return reduce(JOINS[x.op], parts[x])
        rows = (reshape(y, (y.size // x.shape[-1], x.shape[-1])) for y in parts[x])
        return reshape(concat(list(rows)), x.shape)

    for i in range(len(blocks.cuts)):
        for x in group:
            parts[x].append(part(x, i))
    return {x: joined(x) for x in group}
