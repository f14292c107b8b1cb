"""Spares products their transposes. A transpose flag costs as much as the operation: a write and one more read."""

from collections import Counter
from dataclasses import replace

from jax_ane.compiler.ir.graph import Graph, Output, OverflowCheck
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.types import Shape
from jax_ane.compiler.ir.work import fits_in_row_blocks
from jax_ane.compiler.ops.leaves import INPUT, Kind
from jax_ane.compiler.ops.moves import reshape, transpose
from jax_ane.compiler.ops.products import MATMUL, Transposed
from jax_ane.native import ROW_MULTIPLE

_THIN_FACTOR = 4  # Transposing a result this many times smaller than `dy` costs less than writing `dy`.
_FEWEST_TOKENS = 4 * ROW_MULTIPLE  # They become the last axis, which should not be short (C25).
_SMALLEST_WEIGHT = 1 << 20  # Elements. The transpose of a smaller one stays on chip.


def turn_products(graph: Graph) -> Graph:
    """Turns a product around where that spares the transpose of a large weight, as in dx and in a tied classifier.

        matmul(dy, w.T)    ->    transpose(matmul(w, transpose(dy)))

    If it can, everything else then reads `transpose(dy)` too, so that `dy` itself is never written to memory.
    """
    turned = {x for x in graph.nodes if x.op is MATMUL and _spares_a_large_transpose(x, len(graph.readers(x)))}
    matrices = {x.base: x.shape for x in (node.operands[0] for node in turned) if x.base.op is not INPUT}
    only_transposed = {x for x in matrices if all(_can_read_transposed(y, x, matrices[x]) for y in graph.readers(x))}
    turned.update(y for x in only_transposed for y in graph.readers(x) if isinstance(y, Node))
    flipped = lambda x: transpose(x, (1, 0))

    def rewritten(node: Node, *operands: Node) -> Node | None:
        if node not in turned:
            return None
        x, y = operands
        product = MATMUL(*((flipped(y), x) if node.attribute.left else (y, flipped(x))), attribute=Transposed())
        return flipped(product.described_by(node.range_value))

    def moved(old: Output, new: Output) -> Output:
        x = old.node.base
        return new._replace(node=flipped(reshape(new.node, matrices[x]))) if x in only_transposed else new

    return replace(graph, outputs=tuple(map(moved, graph.outputs, graph.rewrite(rewritten).outputs)))


def _spares_a_large_transpose(node: Node, readers: int) -> bool:
    if node.attribute != Transposed(right=True) or len(node.shape) != 2:
        return False
    x, w = node.operands
    is_large_weight = w.base.op is INPUT and w.base.attribute.kind is Kind.WEIGHT and w.size >= _SMALLEST_WEIGHT
    # Turned, the weight makes one trip through memory less. The result takes a pass on chip, which is about twice as
    # fast, or free if the result is on its way to memory for several readers.
    extra = 0 if readers > 1 else 0.6 * node.size
    # A narrow `x` makes one trip more, since it could have stayed on chip in blocks. A wide one is written either way.
    extra += x.size if fits_in_row_blocks(x.shape) else 0
    return is_large_weight and x.shape[0] >= _FEWEST_TOKENS and extra < w.size


def _can_read_transposed(reader: Node | Output, x: Node, shape: Shape) -> bool:
    """Whether it is an overflow check, another product `x @ w.T`, or the dW of an adapter, `thin.T @ x`."""
    if isinstance(reader, Output):
        return isinstance(reader.role, OverflowCheck)
    if reader.op is not MATMUL or reader.attribute.left == reader.attribute.right:
        return False
    own, other = reader.operands[:: -1 if reader.attribute.left else 1]
    # A dW sums over the tokens, and padding those would take three passes once they are the last axis.
    is_cheap = reader.attribute.right or (_THIN_FACTOR * reader.size <= x.size and shape[0] % ROW_MULTIPLE == 0)
    return own.base is x and own.shape == shape and other.base is not x and is_cheap


def share_transposes(graph: Graph) -> Graph:
    """Transposes an input once for all the dW products that read it.

    matmul(x.T, dq), matmul(x.T, dk)    ->    t = transpose(x); matmul(t, dq), matmul(t, dk)
    """
    is_candidate = lambda node: node.op is MATMUL and node.attribute.left and len(node.shape) == 2
    readers = Counter(node.operands[0] for node in graph.nodes if is_candidate(node))

    def shared(node: Node, *operands: Node) -> Node | None:
        if not is_candidate(node) or readers[node.operands[0]] < 2:
            return None
        product = MATMUL(transpose(operands[0], (1, 0)), operands[1], attribute=node.attribute._replace(left=False))
        return product.described_by(node.range_value)

    return graph.rewrite(shared)
