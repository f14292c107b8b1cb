"""Range rules for inputs, constants, moves and elementwise arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.graph import Phase
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.arithmetic import ADD, MAXIMUM, MINIMUM
from jax_ane.compiler.ops.leaves import CONSTANT, ZEROS, Kind, constant, is_zero
from jax_ane.compiler.ops.products import PartialSums
from jax_ane.compiler.passes.scale.functions import require_positive
from jax_ane.compiler.passes.scale.logits import distributes_over_row
from jax_ane.compiler.passes.scale.scaler import SMALL_FACTOR, Scaled, Scaler, apply, like, no_larger
from jax_ane.compiler.passes.scale.sums import enclosing_sum
from jax_ane.native import plan

_RELU_DENSITY = 0.25  # The rms of a ReLU's result over its operand's. In a trained network, most units are off.


@apply.register
def _input(_: growth.Measured, scaler: Scaler, node: Node) -> Scaled:
    if node.dtype is DType.BOOL:
        return scaler.value(node.like(), NATURAL, plan.Observed())
    if node.attribute.kind is not Kind.WEIGHT or scaler.phase != Phase.FORWARD:
        return scaler.value(node.like(), scaler.variable(NATURAL, scaler.is_cotangent), plan.Observed())
    weight = scaler.value(node.like(), scaler.given_variable(), plan.Observed())
    scaler.weights.add(weight.value)
    return weight


@apply.register
def _constant(_: growth.Known, scaler: Scaler, node: Node) -> Scaled:
    """One that is too small or too large for float16 is split into its mantissa and an exponent."""
    size = 0 if is_zero(node) else abs(node.attribute)
    rule = plan.Fixed(peak=size, rms=size, bound=size)
    if size == 0 or 2**-10 <= size <= 2**15:
        return scaler.value(node.like(), NATURAL, rule)
    mantissa, exponent = math.frexp(node.attribute)
    return scaler.value(constant(mantissa), Exponent(exponent), rule)


@apply.register
def _moved(_: growth.Moved, scaler: Scaler, node: Node, x: Scaled, *others: Scaled) -> Scaled:
    if node.size >= x.node.size:
        return _rearranged(scaler, node, x, others)
    # A slice is a value of its own, because a check on it says nothing of the whole.
    return scaler.value(like(node, x, *others), x.exponent, no_larger(), [x], slack=scaler.slack(x))


def _rearranged(scaler: Scaler, node: Node, x: Scaled, others: Sequence[Scaled]) -> Scaled:
    """The same elements, so the same description."""

    def rebuild_at(exponent: Exponent) -> Scaled | None:
        rebuilt = x.rebuild_at and x.rebuild_at(exponent)
        return rebuilt and _rearranged(scaler, node, rebuilt, others)

    may_rebuild = x.rebuild_at and len(scaler.graph.users[node]) == 1
    moved = replace(x, node=like(node, x, *others), is_as_staged=x.is_as_staged and node.op.keeps_order)
    return replace(moved, rebuild_at=rebuild_at if may_rebuild else None)


def _boolean(scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    return scaler.value(like(node, *operands), NATURAL, plan.Fixed(peak=1, rms=0.7, bound=1), operands)


@apply.register
def _product(_: growth.Product, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    if node.dtype is DType.BOOL:
        return _boolean(scaler, node, a, b)
    for x, factor in ((a, node.operands[1]), (b, node.operands[0])):
        if factor.op is CONSTANT and math.frexp(factor.attribute)[0] == 0.5:
            return _times_power_of_two(scaler, x, factor.attribute)
    for weights, factor in (node.operands, node.operands[::-1]):
        if distributes_over_row(weights, factor):
            return _distributed(scaler, node, scaler.numerators[factor.base], a, b)
    large, small = (a, b) if b.node.size < a.node.size else (b, a)
    if small.value in scaler.weights and SMALL_FACTOR * small.node.size <= large.node.size:
        return _times_small_weight(scaler, node, large, small)
    if not scaler.is_bounded(a) and not scaler.is_bounded(b):
        a, b = _detached(scaler, a), _detached(scaler, b)
        # In a batch norm's gradient, the per-channel sums and factors differ too much in size to share one scale.
        is_for_each_channel = a.is_cotangent != b.is_cotangent and _is_vector(a if a.is_cotangent else b)
        if is_for_each_channel or not scaler.is_controlled(a.exponent + b.exponent):
            # The new variable goes to the cotangent, if just one is, and otherwise to the smaller operand.
            if a.is_cotangent != b.is_cotangent and not is_for_each_channel:
                goes_to_b = b.is_cotangent
            else:
                goes_to_b = (b.node.size, b.is_cotangent) < (a.node.size, a.is_cotangent)
            a, b = (a, scaler.with_new_variable(b)) if goes_to_b else (scaler.with_new_variable(a), b)
    return _multiplied(scaler, like(node, a, b), a, b)


def _is_vector(x: Scaled) -> bool:
    return x.node.size > 1 and x.node.size == max(x.node.shape)


def _times_power_of_two(scaler: Scaler, x: Scaled, factor: float) -> Scaled:
    """Only the exponent changes, so nothing is computed."""
    exponent = x.exponent + Exponent(round(math.log2(factor)))
    return scaler.value(x.node, exponent, no_larger(factor), [x], slack=scaler.slack(x))


def _distributed(scaler: Scaler, node: Node, total: Scaled, a: Scaled, b: Scaled) -> Scaled:
    """`softmax(x) * total`, as in the gradient of a cross-entropy, where no element exceeds its row's total.

    The usual bound of a product would be looser by the length of the row. Most elements are tiny, and the next
    contraction would drop them unless they are scaled up as far as this bound allows.
    """
    rule = no_larger(density=min(a.node.size, b.node.size) / node.size)
    exponent = a.exponent + b.exponent
    result = scaler.value(like(node, a, b), exponent, rule, [total], slack=scaler.slack(total), max_slack=math.inf)
    if min(a.node, b.node, key=lambda x: x.size).shape == (*node.shape[:-1], 1):
        scaler.distributed.add(result.node)
    return result


def _times_small_weight(scaler: Scaler, node: Node, x: Scaled, weight: Scaled) -> Scaled:
    """Any rescaling goes into the weight, such as a gain or a RoPE table, where it costs no pass over `x`."""
    times = lambda weight: _multiplied(scaler, x.node * weight.node, x, weight)
    needs_variable = not scaler.is_controlled(x.exponent) or (x.is_cotangent and not x.has_own_variable)
    product = times(scaler.with_new_variable(weight) if needs_variable else weight)
    return scaler.rebuildable(node, product, x, weight, times)


def _multiplied(scaler: Scaler, product: Node, a: Scaled, b: Scaled) -> Scaled:
    exponent = a.exponent + b.exponent
    cannot_grow = min(map(scaler.fixed_bound, (a, b))) <= 1
    # The bound multiplies the two peaks. They seldom fall on one element, least of all if neither operand broadcasts.
    added_slack = 0 if CONSTANT in (a.node.op, b.node.op) else 2 if a.node.size == b.node.size else 1
    slack = scaler.slack(a) + scaler.slack(b) + added_slack
    max_slack = None if cannot_grow else scaler.max_slack(exponent)
    return scaler.value(product, exponent, plan.Product(), [a, b], slack=slack, max_slack=max_slack)


def _detached(scaler: Scaler, x: Scaled) -> Scaled:
    """Gives a new variable to a cotangent that comes from a contraction.

    If it kept the contraction's variable, a large product further on would force the contraction into underflow.
    """
    return scaler.with_shared_variable(x) if x.is_cotangent and not x.has_own_variable else x


@apply.register
def _quotient(_: growth.Quotient, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    scaler.check(b)  # The quotient's size is estimated from the divisor's, so that must be measured.
    if b.node.base not in scaler.guarded_divisors:
        scaler.guarded_divisors.add(b.node.base)
        require_positive(scaler, abs(b.node))
    # A quotient can lie far below the other products of the same cotangent, so it does not share their variable.
    if a.is_cotangent or not scaler.is_controlled(a.exponent - b.exponent):
        a = scaler.with_new_variable(a)
    scaler.numerators[node] = a
    inverse = replace(b, value=scaler.value(b.node, NATURAL, plan.Power(power=-1), [b]).value)
    exponent = a.exponent - b.exponent
    return scaler.value(like(node, a, b), exponent, plan.Product(), [a, inverse], slack=math.inf, max_slack=0)


def _aligned(scaler: Scaler, node: Node, terms: Sequence[Scaled]) -> list[Scaled]:
    """Brings the terms to one exponent, if possible that of a term which would be costly to rescale."""
    exponents = {x.exponent for x in terms if x.node.op not in (CONSTANT, ZEROS)}
    costly = {x.exponent for x in terms if SMALL_FACTOR * x.node.size > node.size and not x.rebuild_at} & exponents
    controlled = list(filter(scaler.is_controlled, costly)) or list(filter(scaler.is_controlled, exponents))
    has_offset = any(x.node.op is CONSTANT and x.node.attribute for x in terms)
    if node in scaler.logits or all(x.exponent == NATURAL for x in terms):
        exponent = NATURAL
    elif controlled:
        exponent = _common_exponent(scaler, controlled)
    elif len(exponents) == 1 and not has_offset:
        [exponent] = exponents
    else:
        exponent = scaler.variable(NATURAL, scaler.is_cotangent)
    rebuilt = [(x.exponent != exponent and x.rebuild_at and x.rebuild_at(exponent)) or x for x in terms]
    return [scaler.rescale(x, exponent, is_logit=node in scaler.logits) for x in rebuilt]


def _common_exponent(scaler: Scaler, exponents: list[Exponent]) -> Exponent:
    """Of the exponents whose controller is chosen last, the one that is scaled up least.

    A tiny exponential may have been scaled up so far that the other terms would overflow at its scale. So it is scaled
    back down to theirs, even though it may then underflow.
    """
    last = max(map(scaler.controller, exponents))
    candidates = [exponent for exponent in exponents if scaler.controller(exponent) == last]
    least = [x for x in candidates if all(scaler.scale_ups(x) <= scaler.scale_ups(y) for y in candidates)]
    return max(least) if least else scaler.variable(NATURAL, scaler.is_cotangent)


@apply.register
def _sum(_: growth.Sum, scaler: Scaler, node: Node, *terms: Scaled) -> Scaled:
    a, b = _aligned(scaler, node, terms)
    total, has_unproven_term = like(node, a, b), scaler.is_unproven(a) or scaler.is_unproven(b)
    if scaler.is_unproven(a) and scaler.is_unproven(b):  # Opposite infinities would cancel.
        if node.op is ADD and a.node.shape == b.node.shape and all(map(scaler.accumulates, (a, b))):
            sums = PartialSums(4)  # Either term may be a sum of two contractions.
            total = sums.restored(sums.term(a.node) + sums.term(b.node))
        else:
            scaler.check(b)
    # An adapter's term is small beside the base's, so the looseness of its own bound hardly counts.
    is_adapter = [bool(x.rebuild_at) and scaler.is_proven_contraction(x) for x in terms]
    loosest = max(scaler.slack(x) for x, is_minor in zip((a, b), is_adapter) if all(is_adapter) or not is_minor)
    # If a contraction's bound fits into half the range, the sum's fits into the whole.
    is_proven = any(scaler.is_proven_contraction(x) and scaler.slack(x) == loosest for x in (a, b))
    max_slack = math.inf if is_proven else scaler.max_slack(a.exponent, node in scaler.logits)
    # A sum's bound is looser than its terms' bounds, unless one of those is far looser than the other.
    is_lopsided = not any(is_adapter) and min(map(scaler.slack, (a, b))) < loosest - 2
    slack = loosest if is_lopsided else loosest + 0.5
    result = scaler.value(total, a.exponent, plan.Sum(), [a, b], slack=slack, max_slack=max_slack)
    if has_unproven_term and scaler.accumulates(result) and not enclosing_sum(scaler, node):
        scaler.check_unproven(result)  # The runtime takes its peak for that of the contractions in it.
    return result


@apply.register
def _choice(kind: growth.Choice, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    if all(x.dtype is DType.BOOL for x in (node, *node.operands)):
        return _boolean(scaler, node, *operands)
    if kind.compares:
        scaler.check_unproven(*operands)
        if (limit := _clipping_limit(node)) is not None:
            return _clipped(scaler, node, operands[1 - limit], operands[limit])
    conditions, terms = operands[: kind.conditions], _aligned(scaler, node, operands[kind.conditions :])
    slack = max(map(scaler.slack, terms)) + (2 if conditions or kind.compares else 0)  # The peak may not be chosen.
    chosen, exponent = like(node, *conditions, *terms), terms[0].exponent
    if node.op is MAXIMUM and len(nonzero := [x for x in terms if not is_zero(x.node)]) == 1:
        return scaler.value(chosen, exponent, no_larger(density=_RELU_DENSITY), nonzero, slack=slack)
    return scaler.value(chosen, exponent, plan.Choice(), terms, slack=slack)


def _clipping_limit(node: Node) -> int | None:
    """The position of the constant in `minimum(x, c)` with c > 0, or in `maximum(x, c)` with c < 0."""
    side = {MINIMUM: 1, MAXIMUM: -1}.get(node.op, 0)
    return next((i for i, x in enumerate(node.operands) if x.op is CONSTANT and side * x.attribute > 0), None)


def _clipped(scaler: Scaler, node: Node, x: Scaled, limit: Scaled) -> Scaled:
    """The result keeps the exponent of `x`. If `x` is tiny the limit overflows there, and rightly clips nothing."""
    clipped = like(node, x, scaler.rescale(limit, x.exponent, may_overflow=True))
    return scaler.value(clipped, x.exponent, no_larger(), [x], slack=scaler.slack(x) + 2)


@apply.register
def _comparison(_: growth.Comparison, scaler: Scaler, node: Node, *terms: Scaled) -> Scaled:
    scaler.check_unproven(*terms)
    return _boolean(scaler, node, *_aligned(scaler, node, terms))


@apply.register
def _extremum(_: growth.Extremum, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    if node.dtype is DType.BOOL:
        return _boolean(scaler, node, x)
    scaler.check_unproven(x)
    return scaler.value(like(node, x), x.exponent, no_larger(), [x], slack=scaler.slack(x))
