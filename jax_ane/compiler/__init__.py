"""From a jaxpr to Neural Engine programs. docs/architecture.md follows a function through the stages.

frontend  jaxpr in: flattening, idioms, placement, the split of the derivative, lowering
backend   graph out: the cut between the two programs, MIL text and the plan
passes    graph to graph, one job a file
ops       one entry for each operation, by family
ir        types, the graph, its printer and its verifier
"""
