"""Axes that are too long for the chip (C3)."""

from dataclasses import replace

from jax_ane.compiler.ir.graph import Graph, Output, Part, Phase, Result, Watch
from jax_ane.compiler.ops.tiling import Tiles


def tile(graph: Graph, max_extent: int) -> Graph:
    """Cuts them into tiles. Each input and output becomes one for each of its tiles."""
    tiles = Tiles(max_extent)
    for node in graph.nodes:
        assert node.op.tile, f"{node} should have been expanded"
        tiles.of[node] = {box.origin: node.op.tile(tiles, node, box) for box in tiles.grid(node.shape)}

    outputs = []
    for node, role in graph.outputs:
        for origin, piece in tiles.of[node].items():
            part = Part(node.shape, origin, piece.shape)
            outputs.append(Output(piece, replace(role, part=part) if isinstance(role, Result) else role))
    for node, terms in tiles.partial_sums.items():
        if graph.ranges and graph.ranges.needs_watched_terms(node.range_value):
            assert node.range_value is not None
            watch = Watch(Phase.FORWARD if node in graph.forward else Phase.BACKWARD, node.range_value)
            outputs += [Output(term, watch) for term in terms]
    return replace(graph, outputs=tuple(outputs))
