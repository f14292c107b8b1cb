"""The range rule for an adapter's dW: a thin matrix times a wide one, summed over all tokens.

    thin.T @ wide    ->    ((thin / n).T @ wide) * n,    where n is the L1 norm of each of thin's columns

One exponent cannot serve this product. Adapters that share it differ in size by hundreds of times, and the sums are
hard to estimate, since some channels keep their sign over all tokens. After the division each sum is a weighted
average, which the wide matrix's peak bounds. The added operations are all on small tensors.
"""

import math

from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ops.arithmetic import MAXIMUM
from jax_ane.compiler.ops.moves import reshape
from jax_ane.compiler.ops.products import MATMUL, contraction_length
from jax_ane.compiler.ops.reductions import REDUCE_SUM, magnitude
from jax_ane.compiler.passes.scale.scaler import CHECKED_SLACK, Scaled, Scaler
from jax_ane.native import plan

_MOST_TOKENS = 1 << 14  # A sum of this many numbers up to one fits in the accumulator.


def is_thin_gradient(scaler: Scaler, node: Node, thin: Scaled, wide: Scaled) -> bool:
    is_gradient = scaler.is_cotangent and node.op is MATMUL and scaler.weights.isdisjoint((thin.value, wide.value))
    is_thin = 4 * max(thin.node.size, node.size) <= wide.node.size
    return is_gradient and is_thin and len(node.shape) == 2 and contraction_length(node) <= _MOST_TOKENS


def thin_gradient(scaler: Scaler, node: Node, thin: Scaled, wide: Scaled) -> Scaled:
    tokens, axes = contraction_length(node), (2 + node.attribute.summed_axes[0],)
    peaks = MAXIMUM(magnitude(thin.node, axes), 2**-14)
    unit = thin.node / peaks
    unit_norms = REDUCE_SUM(abs(unit), attribute=axes)  # Exactly zero for a new adapter, as range control expects.

    weights = scaler.value(unit / MAXIMUM(unit_norms, 2**-10), NATURAL, plan.Fixed(peak=0.25, rms=2 / tokens, bound=1))
    weights = scaler.with_new_variable(weights)
    left, right = (plan.Summed(stride=None, sum_is_bounded=flag) for flag in (True, False))
    # This `correlation` puts the expected peak at an eighth of the upper bound, so `thin / n` is scaled up until that
    # bound just fits. Otherwise, over thousands of tokens, many of its elements are subnormal, which some chips flush.
    rule = plan.Contraction(length=tokens, correlation=math.sqrt(tokens) / 16, left=left, right=right)
    exponent, slack = weights.exponent + wide.exponent, scaler.slack(wide)
    average = node.like(weights.node, wide.node)
    averages = scaler.value(average, exponent, rule, [weights, wide], slack=slack, max_slack=CHECKED_SLACK)

    shrink = math.ceil(math.log2(tokens))  # So that a norm is stored no larger than its column's peak.
    norm = reshape(peaks * (unit_norms * 2.0**-shrink), (node.shape[0], 1))
    norms = scaler.value(norm, thin.exponent + Exponent(shrink), plan.Scaled(factor=tokens, density=1), [thin])
    scaler.check(norms)
    norms = scaler.with_new_variable(norms)
    exponent = averages.exponent + norms.exponent
    result = scaler.value(
        averages.node * norms.node, exponent, plan.Product(), [averages, norms], slack=math.inf, max_slack=0
    )
    scaler.check(result)
    return result
