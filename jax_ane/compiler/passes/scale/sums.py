"""Range rules for contractions and reductions. The engine adds these up in fixed point, from 2**-16 to 2**15."""

import math
from dataclasses import replace

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.arithmetic import ADD, MUL
from jax_ane.compiler.ops.moves import RESHAPE, unmoved
from jax_ane.compiler.ops.products import MATMUL, contraction_length
from jax_ane.compiler.ops.reductions import SCALED_SUM, SOFTMAX, SUM_LIMIT
from jax_ane.compiler.passes.scale.scaler import (
    CHECKED_SLACK,
    NO_VARIABLE,
    SMALL_FACTOR,
    THIN_FACTOR,
    Scaled,
    Scaler,
    apply,
    like,
)
from jax_ane.compiler.passes.scale.thin_gradients import is_thin_gradient, thin_gradient
from jax_ane.native import plan

_LOG2_PEAK_OVER_RMS = 3  # Of a typical tensor.
# The most powers of two from a contraction's typical term to its bound, if both are to fit in the accumulator.
_ACCUMULATOR_SPAN = 14
# In a contraction of two activations, the cotangent is the one to be rescaled unless it is this many times larger.
_COTANGENT_PREFERENCE = 3.5
_SMALL_WEIGHT = 1 << 14  # Elements. Other than an adapter's, no larger weight is rescaled, so that it can be baked.

# A chip that flushes subnormals drops every probability below 2**-14. Longer rows than this are scaled up first.
_LONGEST_UNSCALED_ROW, _PROBABILITY_SCALE_UP = 256, Exponent(4)


def max_contraction_slack(length: int) -> float:
    return _ACCUMULATOR_SPAN - math.log2(length) / 2


def probability_scale_up(scaler: Scaler, row_length: int) -> Exponent:
    """How far a softmax's result is scaled up before a contraction reads it."""
    return _PROBABILITY_SCALE_UP if row_length > _LONGEST_UNSCALED_ROW and scaler.flushes_subnormals else NATURAL


@apply.register
def _contraction(_: growth.Contraction, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    scaler.check_unproven(a, b)
    if is_thin_gradient(scaler, node, a, b):
        return thin_gradient(scaler, node, a, b)
    length, is_logit = contraction_length(node), node in scaler.logits
    left, right = _summed(scaler, node, a, b)
    # Activations and their cotangents peak in the same rows. Weights are independent of both.
    correlation = 4 if scaler.is_cotangent and scaler.weights.isdisjoint((a.value, b.value)) else 1
    # An adapter's second product. Checking its thin operand costs nothing, and makes its bound as good as the base's.
    is_thin = b.value in scaler.weights and a.value not in scaler.weights and THIN_FACTOR * a.node.size <= node.size
    if is_thin and enclosing_sum(scaler, node) and not a.is_as_staged:
        scaler.check(a)
    rule = plan.Contraction(length=length, correlation=correlation, left=left, right=right)
    max_slack = max_contraction_slack(length)

    # If the result is larger than the operands, it is cheaper to check those, and to prove the result from their peaks.
    may_check_operands = node.size > a.node.size + b.node.size and not is_logit
    if _slack(scaler, rule, a, b) > max_slack and may_check_operands and not any(map(_is_softmax_gradient, (a, b))):
        for x in (a, b):
            if scaler.slack(x) > CHECKED_SLACK:
                scaler.check(x)
        max_slack += 2 * CHECKED_SLACK
    slack = _slack(scaler, rule, a, b)

    def multiply(a: Scaled, b: Scaled) -> Scaled:
        exponent = a.exponent + b.exponent
        allowed = scaler.max_slack(exponent, is_logit) if scaler.controller(exponent) == NO_VARIABLE else max_slack
        result = scaler.value(like(node, a, b), exponent, rule, [a, b], slack=slack, max_slack=allowed)
        if is_logit or not enclosing_sum(scaler, node):  # A check on the whole sum serves for its terms.
            scaler.check_unproven(result)
        if node in scaler.masked_logits:  # The scores that a mask hides may be too large for any bound to fit.
            scaler.check(result)
        return result

    if _is_best_unscaled(scaler, node, a, b):
        if b.value in scaler.weights:
            return multiply(scaler.rescale(a, -b.exponent), b)
        return multiply(a, scaler.rescale(b, -a.exponent))
    if _gives_scores(scaler, node, a, b):
        b = scaler.rescale(b, scaler.variable(NATURAL, False, is_centered=True))
        return multiply(scaler.rescale(a, -b.exponent, is_logit=True), b)
    # The engine multiplies in int8 only if nothing comes between the rounding and the product.
    if not scaler.is_cotangent and DType.I8 in (a.node.dtype, b.node.dtype):
        return multiply(a, b)
    result = multiply(*_with_a_variable(scaler, node, _above_subnormals(scaler, a), _above_subnormals(scaler, b)))
    if b.value in scaler.weights and a.value not in scaler.weights:
        # If `a` is small, as in an adapter's second product, a later sum may rescale it in place of the result.
        return scaler.rebuildable(node, result, b, a, lambda a: multiply(a, b))
    return result


def _is_beside_its_base(scaler: Scaler, node: Node) -> bool:
    """Whether it is an adapter's product with an input, or a cotangent, that a far wider product reads too."""
    if node.op is not MATMUL or THIN_FACTOR * node.size > node.operands[0].size:
        return False
    products = (y for y in scaler.graph.users[node.operands[0]] if isinstance(y, Node) and y.op is MATMUL)
    return any(not y.attribute.left and y.size >= THIN_FACTOR * node.size for y in products)


def _is_softmax_gradient(x: Scaled) -> bool:
    """Most elements of one lie so far below its peak that they would underflow if it were scaled down for a proof."""
    source = unmoved(x.node)
    return source.op is MUL and any(unmoved(factor).op is SOFTMAX for factor in source.operands)


def _summed(scaler: Scaler, node: Node, *operands: Scaled) -> list[plan.Summed]:
    """What is known of the elements of each operand that the contraction sums over."""

    def along(x: Scaled, axis: int) -> plan.Summed:
        is_softmax = x.node.base.op is SOFTMAX or x.node.base in scaler.distributed
        is_softmax_row = is_softmax and axis == -1 and x.node.base.shape[-1] == x.node.shape[-1]
        stride = None if not x.is_as_staged else 1 if axis == -1 else x.node.shape[-1]
        return plan.Summed(stride=stride, sum_is_bounded=is_softmax_row)

    if node.op is not MATMUL:
        return [plan.Summed(stride=None, sum_is_bounded=False)] * 2
    return list(map(along, operands, node.attribute.summed_axes))


def _slack(scaler: Scaler, rule: plan.Contraction, a: Scaled, b: Scaled) -> float:
    """Of the Cauchy-Schwarz bound, which is the product of two norms."""
    if rule.left.sum_is_bounded or rule.right.sum_is_bounded:
        return scaler.slack(a) + scaler.slack(b) + 2

    def of_norm(x: Scaled, summed: plan.Summed) -> float:
        """The host measures the norms of an input's rows and bounds those of its columns. Others follow from a peak."""
        if summed.stride is None:
            return scaler.slack(x) + _LOG2_PEAK_OVER_RMS + 1
        return 0.75 if summed.stride == 1 else 2

    return math.log2(rule.length) / 2 + of_norm(a, rule.left) + of_norm(b, rule.right) - _LOG2_PEAK_OVER_RMS


def _is_best_unscaled(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> bool:
    """Whether it gives logits, which must be unscaled, from a weight and an input that is cheaper to rescale."""
    inputs = [x for x in (a, b) if x.value not in scaler.weights]
    is_cheaper = len(inputs) == 1 and inputs[0].is_as_staged and inputs[0].node.size < node.size
    return node in scaler.pure_logits and is_cheaper


def _gives_scores(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> bool:
    """Whether it gives logits from two activations that together are cheaper to rescale than the result."""
    are_plain = all(x.value not in scaler.weights and x.node.dtype is DType.F16 for x in (a, b))
    is_cheaper = a.node.size + b.node.size <= node.size
    return node in scaler.pure_logits and not scaler.is_cotangent and are_plain and is_cheaper


def _above_subnormals(scaler: Scaler, x: Scaled) -> Scaled:
    source = unmoved(x.node)
    return scaler.rescale(x, x.exponent - probability_scale_up(scaler, source.shape[-1])) if source.op is SOFTMAX else x


def _with_a_variable(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> tuple[Scaled, Scaled]:
    """The operands, with the cheaper one rescaled if need be, so that a variable serves this contraction alone.

    Contractions of one activation with several weights are alike in size, and do share that activation's variable.
    """
    if (a.value in scaler.weights) == (b.value in scaler.weights):
        for x, cotangent in ((a, b), (b, a)):  # The dW products that read one input share its rescaled copy.
            if x.is_as_staged and not x.is_cotangent and cotangent.is_cotangent and x.node.size <= cotangent.node.size:
                shared = scaler.with_shared_variable(x)
                return (shared, b) if x is a else (a, shared)
        # A cotangent is stored near the top of the range. To make room for it, the other operand would underflow.
        cost = lambda x: x.node.size / (_COTANGENT_PREFERENCE if x.is_cotangent else 1)
        return (a, scaler.with_new_variable(b)) if cost(b) < cost(a) else (scaler.with_new_variable(a), b)
    is_swapped = a.value in scaler.weights
    x, weight = (b, a) if is_swapped else (a, b)
    if not (x.has_own_variable and scaler.is_controlled(x.exponent)):
        if node.op is MATMUL and weight.node.size <= min(_SMALL_WEIGHT, x.node.size // 16):
            weight = scaler.with_new_variable(weight)
            return (weight, x) if is_swapped else (x, weight)
        is_term = scaler.is_cotangent and SMALL_FACTOR * node.size > x.node.size
        total = enclosing_sum(scaler, node) if is_term else None
        x = _as_term_of(scaler, total, x, weight) if total else scaler.with_shared_variable(x)
    # An adapter's matrix is far smaller than its base. If their input were scaled up for its sake, the base's product
    # would overflow in the layers with huge activations, and each such call run twice.
    if not is_swapped and weight.node.size <= x.node.size and _is_beside_its_base(scaler, node):
        weight = scaler.with_new_variable(weight)
    return (weight, x) if is_swapped else (x, weight)


def enclosing_sum(scaler: Scaler, node: Node) -> Node | None:
    """The last of the additions that the node goes into, if it goes nowhere else."""
    total = None
    while len(users := scaler.graph.users[node]) == 1 and isinstance(users[0], Node) and users[0].op in (ADD, RESHAPE):
        node = users[0]
        total = node if node.op is ADD else total
    return total


def _as_term_of(scaler: Scaler, total: Node, x: Scaled, weight: Scaled) -> Scaled:
    """Rescales `x` so that its contraction with the weight has the exponent of the sum's earlier terms."""
    if total in scaler.sum_exponents and scaler.shared_copy(x) is x:
        exponent = scaler.sum_exponents[total] - weight.exponent
        if scaler.controller(exponent) > scaler.controller(x.exponent):
            return scaler.rescale(x, exponent)
    x = scaler.with_shared_variable(x)
    scaler.sum_exponents[total] = x.exponent + weight.exponent
    return x


@apply.register
def _total(_: growth.Total, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    scaler.check_unproven(x)
    length = x.node.size // node.size
    cannot_overflow = scaler.is_bounded(x) and length * scaler.fixed_bound(x) < SUM_LIMIT
    summed = like(node, x)
    if not cannot_overflow and not scaler.is_controlled(x.exponent):
        is_bounded, x = scaler.is_bounded(x), scaler.with_new_variable(x)
        summed = SCALED_SUM(*x.node.operands, attribute=node.attribute) if is_bounded else like(node, x)
    # Cotangents have mixed signs, which partly cancel. Forward sums are mostly of squares and exponentials.
    gain = 3 * math.sqrt(length) if scaler.is_cotangent else min(length, 32 * math.sqrt(length))
    rule = plan.Total(length=length, peak_gain=max(1, gain / 4), rms_gain=gain)
    slack = scaler.slack(x) + math.log2(length) / 2 + _LOG2_PEAK_OVER_RMS
    total = scaler.value(summed, x.exponent, rule, [x], slack=slack, max_slack=None if cannot_overflow else 0)
    scaler.check(total)  # It has few elements, so that is cheap, and its size is hard to estimate.
    return replace(total, has_own_variable=False)
