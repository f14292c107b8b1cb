"""How much work a call is."""

import math
from collections.abc import Iterable

from jax_ane.compiler.frontend.function import DERIVATIVE_RULES, Call, flatten


def summed_length(call: Call) -> int:
    """How many terms each element of a product or convolution sums. Zero for any other call."""
    if call.op == "dot_general":
        (summed_axes, _), _ = call.params["dimension_numbers"]
        return math.prod(call.operands[0].shape[axis] for axis in summed_axes)
    if call.op == "conv_general_dilated":
        _, *summed_axes = call.params["dimension_numbers"].rhs_spec
        return math.prod(call.operands[1].shape[axis] for axis in summed_axes)
    return 0


def product_flop(call: Call) -> int:
    """The FLOP of the call's matrix products and convolutions."""
    if call.op in DERIVATIVE_RULES:
        body, _ = flatten(call.params[DERIVATIVE_RULES[call.op]])
        return total_flop(body.calls)
    length = summed_length(call)
    return 2 * length * math.prod(call.results[0].shape) if length else 0


def total_flop(calls: Iterable[Call]) -> int:
    return sum(map(product_flop, calls))
