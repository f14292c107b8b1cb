"""From a jaxpr to the graph: flattening, idioms, placement and the split of the backward pass."""
