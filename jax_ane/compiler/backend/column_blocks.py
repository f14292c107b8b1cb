"""Makes the operand of a deep product in the pieces into which that product is cut.

    p = exp(x - m)                                  p1 = exp(x[:, :2048] - m);  y1 = p1 @ w[:2048]
    y = p[:, :2048] @ w[:2048] + ...        ->      p2 = exp(x[:, 2048:4096] - m);  ...

That saves nothing yet. But 256 rows of a piece fit on chip, where 256 whole rows do not, so row_blocks.py can go on
from here. A classifier's gradient then never writes its probabilities to memory.
"""

from jax_ane.compiler.backend.row_groups import is_elementwise
from jax_ane.compiler.ir.graph import Graph, Output, copy
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.work import fits_in_row_blocks
from jax_ane.compiler.ops.moves import RESHAPE, SLICE, narrow, reshape

Columns = tuple[int, int]  # The start and the length of a piece of the last axis.


def in_column_blocks(program: Graph) -> Graph:
    wide = {x: program.readers(x) for x in program.nodes if is_elementwise(x) and not fits_in_row_blocks(x.shape)}
    only_sliced = {x for x, readers in wide.items() if all(map(_columns, readers))}
    new: dict[Node, Node] = {}

    def piece(x: Node, columns: Columns) -> Node:
        """Those columns of `x`: computed by themselves if nothing else reads `x`, and otherwise sliced from it."""
        if x.op is RESHAPE and x.base.shape[-1:] == x.shape[-1:]:
            return reshape(piece(x.base, columns), (*x.shape[:-1], columns[1]))
        if x in only_sliced or len(wide.get(x, ())) == 1:
            return x.like(*(new[y] if fits_in_row_blocks(y.shape) else piece(y, columns) for y in x.operands))
        return narrow(new[x], -1, *columns)

    def rewritten(node: Node, *operands: Node) -> Node:
        if (columns := _columns(node)) and (source := node.operands[0].base) in only_sliced:
            new[node] = reshape(piece(source, columns), node.shape)
        else:
            new[node] = copy(node, *operands)
        return new[node]

    return program.rewrite(rewritten) if only_sliced else program


def _columns(reader: Node | Output) -> Columns | None:
    """What it takes, if it is a slice along the last axis. `narrow` may write one as a slice of runs of columns."""
    if isinstance(reader, Output) or reader.op is not SLICE:
        return None
    runs, width = reader.operands[0], reader.operands[0].base.shape[-1]
    axis, run = (-1, 1) if runs.shape[-1] == width else (-2, runs.shape[-1])
    is_cut_only_there = len(runs.shape) >= -axis and reader.size * runs.shape[axis] == runs.size * reader.shape[axis]
    if not is_cut_only_there or runs.shape[axis] * run != width:
        return None
    return reader.attribute.origin[axis] * run, reader.shape[axis] * run
