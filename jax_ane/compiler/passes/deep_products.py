"""Cuts each deep contraction into pieces, and adds up their products.

    matmul(x[1024,8192], w[8192,2048])    ->    matmul(x[:, :2048], w[:2048]) + ... + matmul(x[:, 6144:], w[6144:])

The engine loads rows of the left operand into its cores, and streams the whole right operand past each load. Up to a
depth of 2,048 a load has 256 rows. Each doubling beyond that halves the load, and so the speed (docs/projection.md).
"""

from functools import reduce

from jax_ane.compiler.ir.graph import Graph
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ir.work import FULL_SPEED_DEPTH, ROWS_IN_A_LOAD
from jax_ane.compiler.ops.moves import narrow
from jax_ane.compiler.ops.products import MATMUL, PartialSums, contraction_length
from jax_ane.compiler.ops.tiling import even_cuts

_ELEMENTS_IN_A_LOAD = ROWS_IN_A_LOAD * FULL_SPEED_DEPTH


def cut_deep_products(graph: Graph, depth: int) -> Graph:
    """No piece is deeper than `depth`. `pad` must have made the deep contractions multiples of 32."""

    def in_pieces(node: Node, *operands: Node) -> Node | None:
        if node.op is not MATMUL or (length := contraction_length(node)) <= depth:
            return None
        fits_in_one_load = 2 * node.shape[-2] * length <= _ELEMENTS_IN_A_LOAD  # As when decoding a single token.
        # The engine multiplies in int8 only if nothing comes between the rounding and the product.
        if fits_in_one_load or any(x.dtype is DType.I8 for x in operands):
            return None
        factors = list(zip(operands, node.attribute.summed_axes))
        terms = [node.like(*(narrow(x, axis, *piece) for x, axis in factors)) for piece in even_cuts(length, depth)]
        if node.range_value is not None and graph.ranges and graph.ranges.values[node.range_value].needs_proof:
            return reduce(Node.__add__, terms)  # The bound covers every partial sum.
        sums = PartialSums(len(terms))
        return sums.restored(reduce(Node.__add__, map(sums.term, terms)))

    return graph.rewrite(in_pieces)
