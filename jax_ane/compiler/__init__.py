"""From a jaxpr to Neural Engine programs. docs/architecture.md walks through the stages.

function   a jaxpr with its nested calls inlined
idioms     softmax, normalization and masks, rewritten for float16 before differentiation (composites)
placement  what runs on the device, as regions, and what stays with XLA (partition)
kernel     forward and backward in one function, less the weight gradients (quotients)
lowering   one rule per primitive, into a typed graph (graph, view)
scaling    powers of two that keep every value in range (exponents, elementary)
legalize   tiles and padding for the chip's limits
plan       the cut between the two programs, and what the runtime needs to call them
emit       MIL text
"""
