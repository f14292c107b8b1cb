"""The ranges of inputs, constants, moves and elementwise arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.graph import Phase
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.arithmetic import MAXIMUM, MINIMUM
from jax_ane.compiler.ops.leaves import CONSTANT, ZEROS, Kind, constant, is_zero
from jax_ane.compiler.ops.moves import unmoved
from jax_ane.compiler.passes.scale.functions import guard_positive
from jax_ane.compiler.passes.scale.logits import is_share
from jax_ane.compiler.passes.scale.scaler import SMALL_FACTOR, Rule, Scaled, Scaler, apply, like


@apply.register
def _input(_: growth.Measured, scaler: Scaler, node: Node) -> Scaled:
    if node.dtype is DType.BOOL:
        return scaler.value(node.like(), NATURAL, Rule.OBSERVED)
    if node.attribute.kind is not Kind.WEIGHT or scaler.phase != Phase.FORWARD:
        return scaler.value(node.like(), scaler.variable(NATURAL, scaler.is_cotangent), Rule.OBSERVED)
    weight = scaler.value(node.like(), scaler.given_variable(), Rule.OBSERVED)
    scaler.weights.add(weight.value)
    return weight


@apply.register
def _constant(_: growth.Known, scaler: Scaler, node: Node) -> Scaled:
    size = 0 if is_zero(node) else abs(node.attribute)
    if size == 0 or 2**-10 <= size <= 2**15:
        return scaler.value(node.like(), NATURAL, Rule.FIXED, peak=size, rms=size, bound=size)
    mantissa, exponent = math.frexp(node.attribute)
    return scaler.value(constant(mantissa), Exponent(exponent), Rule.FIXED, peak=size, rms=size, bound=size)


@apply.register
def _moved(_: growth.Moved, scaler: Scaler, node: Node, x: Scaled, *others: Scaled) -> Scaled:
    if node.size >= x.node.size:
        return _rearranged(scaler, node, x, others)
    # A part's peak is not the whole's.
    part = scaler.value(like(node, x, *others), x.exponent, Rule.SCALED, [x], slack=scaler.slack(x))
    if x.value in scaler.weights:
        scaler.weights.add(part.value)
    return part


def _rearranged(scaler: Scaler, node: Node, x: Scaled, others: Sequence[Scaled]) -> Scaled:
    def refold(exponent: Exponent) -> Scaled | None:
        anew = x.refold and x.refold(exponent)
        return anew and _rearranged(scaler, node, anew, others)

    keeps_order, may_refold = node.op.keeps_order, x.refold and len(scaler.graph.users[node]) == 1
    moved = replace(x, node=like(node, x, *others), is_as_staged=x.is_as_staged and keeps_order)
    return replace(moved, refold=refold if may_refold else None)


def _logic(scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    return scaler.value(like(node, *operands), NATURAL, Rule.FIXED, operands, rms=0.7)


@apply.register
def _product(_: growth.Product, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    if node.dtype is DType.BOOL:
        return _logic(scaler, node, a, b)
    for x, factor in ((a, node.operands[1]), (b, node.operands[0])):
        if factor.op is CONSTANT and math.frexp(factor.attribute)[0] == 0.5:
            return _times_power_of_two(scaler, x, factor.attribute)
    for weights, factor in (node.operands, node.operands[::-1]):
        if is_share(weights, factor):
            return _share(scaler, node, scaler.numerators[factor.base], a, b)
    large, small = (a, b) if b.node.size < a.node.size else (b, a)
    if small.value in scaler.weights and SMALL_FACTOR * small.node.size <= large.node.size:
        if not scaler.is_steered(large.exponent) or (large.is_cotangent and not large.has_own_scale):
            return _times_table(scaler, node, large, scaler.renew(small), small)
        return _times_table(scaler, node, large, small, small)
    if not scaler.is_bounded(a) and not scaler.is_bounded(b):
        a, b = _detach(scaler, a), _detach(scaler, b)
        if not scaler.is_steered(a.exponent + b.exponent):
            renews_b = b.is_cotangent if a.is_cotangent != b.is_cotangent else b.node.size < a.node.size
            a, b = (a, scaler.renew(b)) if renews_b else (scaler.renew(a), b)
    return _multiplied(scaler, like(node, a, b), a, b)


def _share(scaler: Scaler, node: Node, whole: Scaled, a: Scaled, b: Scaled) -> Scaled:
    """No share exceeds the whole. Most are tiny, and a product drops them unless they lie as high as they can."""
    rms = min(a.node.size, b.node.size) / node.size
    exponent, slack = a.exponent + b.exponent, scaler.slack(whole)
    return scaler.value(like(node, a, b), exponent, Rule.SCALED, [whole], rms=rms, slack=slack, budget=math.inf)


def _times_table(scaler: Scaler, node: Node, x: Scaled, table: Scaled, as_staged: Scaled) -> Scaled:
    """Any scaling goes into a small weight, such as a gain, where it costs no pass over `x`."""
    times = lambda table: _multiplied(scaler, x.node * table.node, x, table)
    return scaler.refoldable(node, times(table), x, as_staged, times)


def _multiplied(scaler: Scaler, product: Node, a: Scaled, b: Scaled) -> Scaled:
    exponent = a.exponent + b.exponent
    cannot_grow = any(scaler.is_bounded(x) and scaler.ranges.values[x.value].bound <= 1 for x in (a, b))
    # The factors' peaks seldom meet, least of all if each is a whole tensor.
    apart = 0 if CONSTANT in (a.node.op, b.node.op) else 2 if a.node.size == b.node.size else 1
    slack, budget = scaler.slack(a) + scaler.slack(b) + apart, None if cannot_grow else scaler.budget(exponent)
    return scaler.value(product, exponent, Rule.PRODUCT, [a, b], slack=slack, budget=budget)


def _times_power_of_two(scaler: Scaler, x: Scaled, factor: float) -> Scaled:
    """Only the exponent changes."""
    exponent = x.exponent + Exponent(round(math.log2(factor)))
    sizes = {"peak": factor, "rms": factor, "bound": factor, "slack": scaler.slack(x)}
    return scaler.value(x.node, exponent, Rule.SCALED, [x], **sizes)  # type: ignore[arg-type]


def _detach(scaler: Scaler, x: Scaled) -> Scaled:
    """Rescales a cotangent that has left a contraction, so that its later growth does not hold that one down."""
    return scaler.renew_once(x) if x.is_cotangent and not x.has_own_scale else x


@apply.register
def _quotient(_: growth.Quotient, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    scaler.watch(b)  # No bound says how small its inverse is.
    if b.node.base not in scaler.guarded:
        scaler.guarded.add(b.node.base)
        guard_positive(scaler, abs(b.node))
    # A quotient can lie far below the other products of its cotangent, so it does not share their variable.
    if a.is_cotangent or not scaler.is_steered(a.exponent - b.exponent):
        a = scaler.renew(a)
    scaler.numerators[node] = a
    inverse = replace(b, value=scaler.value(b.node, NATURAL, Rule.POWER, [b], peak=-1).value)
    return scaler.value(like(node, a, b), a.exponent - b.exponent, Rule.PRODUCT, [a, inverse], slack=math.inf, budget=0)


def _align(scaler: Scaler, node: Node, terms: Sequence[Scaled]) -> list[Scaled]:
    """Brings the terms to one exponent."""
    exponents = {x.exponent for x in terms if x.node.op not in (CONSTANT, ZEROS)}
    costly = {x.exponent for x in terms if SMALL_FACTOR * x.node.size > node.size and not x.refold} & exponents
    steered = list(filter(scaler.is_steered, costly)) or list(filter(scaler.is_steered, exponents))
    has_offset = any(x.node.op is CONSTANT and x.node.attribute for x in terms)
    if node in scaler.logits or (exponents <= {NATURAL} and all(x.exponent == NATURAL for x in terms)):
        exponent = NATURAL
    elif steered:
        exponent = _common_exponent(scaler, steered)
    elif len(exponents) == 1 and not has_offset:
        [exponent] = exponents
    else:
        exponent = scaler.variable(NATURAL, scaler.is_cotangent)
    refolded = [(x.exponent != exponent and x.refold and x.refold(exponent)) or x for x in terms]
    return [scaler.rescale(x, exponent, is_logit=node in scaler.logits) for x in refolded]


def _common_exponent(scaler: Scaler, steered: list[Exponent]) -> Exponent:
    """A lifted term may sink beside the others, but no multiplier could raise them as far as it has been."""
    last = max(map(scaler.owner, steered))
    rivals = [exponent for exponent in steered if scaler.owner(exponent) == last]
    least_lifted = [x for x in rivals if all(scaler.lifts(x) <= scaler.lifts(y) for y in rivals)]
    return max(least_lifted) if least_lifted else scaler.variable(NATURAL, scaler.is_cotangent)


@apply.register
def _sum(_: growth.Sum, scaler: Scaler, node: Node, *terms: Scaled) -> Scaled:
    a, b = _align(scaler, node, terms)
    if scaler.is_unchecked(a):  # Opposite infinities would cancel.
        scaler.check(b)
    slack, budget = max(map(scaler.slack, (a, b))) + 0.5, scaler.budget(a.exponent, node in scaler.logits)
    if any(scaler.is_proven_sum(x) and scaler.slack(x) + 0.5 == slack for x in (a, b)):
        budget = math.inf
    return scaler.value(like(node, a, b), a.exponent, Rule.SUM, [a, b], slack=slack, budget=budget)


@apply.register
def _choice(kind: growth.Choice, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    if all(x.dtype is DType.BOOL for x in (node, *node.operands)):
        return _logic(scaler, node, *operands)
    if kind.compares:
        scaler.check(*operands)
        if (limit := _far_limit(node)) is not None:
            return _limited(scaler, node, operands[1 - limit], operands[limit])
    conditions, terms = operands[: kind.conditions], _align(scaler, node, operands[kind.conditions :])
    chosen = like(node, *conditions, *terms)
    slack = max(map(scaler.slack, terms)) + (2 if conditions or kind.compares else 0)  # The peak may not be chosen.
    is_sparse = conditions and unmoved(conditions[0].node).op.growth == growth.Comparison(seldom_holds=True)
    if is_sparse and is_zero(terms[-1].node):
        # Taking a one-hot for dense would set the products behind it far too low.
        return scaler.value(chosen, terms[0].exponent, Rule.SCALED, terms[:1], rms=1 / 16, slack=slack)
    return scaler.value(chosen, terms[0].exponent, Rule.CHOICE, terms, slack=slack)


def _far_limit(node: Node) -> int | None:
    """Which operand is a constant that can only bring the other nearer to zero."""
    side = {MINIMUM: 1, MAXIMUM: -1}.get(node.op, 0)
    return next((i for i, x in enumerate(node.operands) if x.op is CONSTANT and side * x.attribute > 0), None)


def _limited(scaler: Scaler, node: Node, x: Scaled, limit: Scaled) -> Scaled:
    """The limit may lie beyond the range of a tiny `x`, and then does nothing."""
    limited = like(node, x, scaler.rescale(limit, x.exponent, Rule.SATURATED))
    return scaler.value(limited, x.exponent, Rule.SCALED, [x], slack=scaler.slack(x) + 2)


@apply.register
def _comparison(_: growth.Comparison, scaler: Scaler, node: Node, *terms: Scaled) -> Scaled:
    scaler.check(*terms)
    return _logic(scaler, node, *_align(scaler, node, terms))


@apply.register
def _extremum(_: growth.Extremum, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    if node.dtype is DType.BOOL:
        return _logic(scaler, node, x)
    scaler.check(x)
    return scaler.value(like(node, x), x.exponent, Rule.SCALED, [x], slack=scaler.slack(x))
