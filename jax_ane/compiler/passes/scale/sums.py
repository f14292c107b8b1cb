"""The ranges of long sums. The engine adds them up in fixed point, from 2**-16 to 2**15."""

import math
from dataclasses import replace
from typing import Any

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.arithmetic import ADD, MUL
from jax_ane.compiler.ops.moves import RESHAPE, unmoved
from jax_ane.compiler.ops.products import MATMUL, contraction_length
from jax_ane.compiler.ops.reductions import SOFTMAX
from jax_ane.compiler.passes.scale.scaler import NOBODY, WATCHED_SLACK, Rule, Scaled, Scaler, apply, like

_UNKNOWN_STRIDE, _ADDS_UP_TO_ONE = 0, -1  # As in `plan.RangeValue`.

_CREST = 3  # Binades from a tensor's rms to its peak.
_TERM_BUDGET = 14  # A contraction's slack, plus the binades by which its sums exceed their terms.
_COTANGENT_PREFERENCE = 3.5
_SUM_LIMIT = 1 << 15
_SMALL_WEIGHT = 1 << 14  # Elements. A larger weight goes straight into its product, where it can be baked.

# Flushed subnormals cost a row of probabilities up to 2**-14 of its mass for each element.
_LONGEST_UNLIFTED_ROW, _SOFTMAX_LIFT = 256, Exponent(4)


@apply.register
def _contraction(_: growth.Contraction, scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> Scaled:
    scaler.check(a, b)
    strides, root = _strides(node, a, b), math.sqrt(contraction_length(node))
    budget = _TERM_BUDGET - math.log2(root)
    # A large result would cost more to watch than its operands, whose peaks then prove it.
    is_large = node.size > a.node.size + b.node.size
    has_room = node not in scaler.logits and not any(map(_is_weighted_by_probabilities, (a, b)))
    if _slack(scaler, root, strides, a, b) > budget and is_large and has_room:
        for x in (a, b):
            if scaler.slack(x) > WATCHED_SLACK:
                scaler.watch(x)
        budget += 2 * WATCHED_SLACK
    slack = _slack(scaler, root, strides, a, b)
    # Activations and their cotangents are correlated, and peak in the same rows. Weights are neither.
    peak = root * (4 if scaler.is_cotangent and scaler.weights.isdisjoint((a.value, b.value)) else 1)

    def form(a: Scaled, b: Scaled) -> Scaled:
        exponent, is_logit = a.exponent + b.exponent, node in scaler.logits
        afforded = scaler.budget(exponent, is_logit) if scaler.owner(exponent) == NOBODY else budget
        sizes: dict[str, Any] = {"peak": peak, "rms": root, "strides": strides, "slack": slack, "budget": afforded}
        result = scaler.value(like(node, a, b), exponent, Rule.CONTRACTION, [a, b], **sizes)
        scaler.check(result)
        if node in scaler.masked_logits:  # What a mask hides may be too large for any bound to fit.
            scaler.watch(result)
        return result

    if _gives_logits(scaler, node, a, b):
        return (
            form(scaler.rescale(a, -b.exponent), b)
            if b.value in scaler.weights
            else form(a, scaler.rescale(b, -a.exponent))
        )
    if _gives_scores(scaler, node, a, b):
        b = scaler.rescale(b, scaler.variable(NATURAL, False, is_centered=True))
        return form(scaler.rescale(a, -b.exponent, is_logit=True), b)
    # The engine multiplies in int8 only if nothing comes between the rounding and the product.
    if not scaler.is_cotangent and DType.I8 in (a.node.dtype, b.node.dtype):
        return form(a, b)
    result = form(*_steer(scaler, node, _lifted(scaler, a), _lifted(scaler, b)))
    if b.value in scaler.weights and a.value not in scaler.weights:  # As the second product of an adapter.
        return scaler.refoldable(node, result, b, a, lambda a: form(a, b))
    return result


def _is_weighted_by_probabilities(x: Scaled) -> bool:
    """As the gradient of scores is. Most of its elements lie too far below its peak to sink for a proof."""
    source = unmoved(x.node)
    return source.op is MUL and any(unmoved(factor).op is SOFTMAX for factor in source.operands)


def _strides(node: Node, *operands: Scaled) -> list[int]:
    def stride(x: Scaled, axis: int) -> int:
        if axis == -1 and x.node.base.op is SOFTMAX and x.node.base.shape[-1] == x.node.shape[-1]:
            return _ADDS_UP_TO_ONE
        return _UNKNOWN_STRIDE if not x.is_as_staged else 1 if axis == -1 else x.node.shape[-1]

    return list(map(stride, operands, node.attribute.summed_axes)) if node.op is MATMUL else [_UNKNOWN_STRIDE] * 2


def _slack(scaler: Scaler, root: float, strides: list[int], a: Scaled, b: Scaled) -> float:
    if _ADDS_UP_TO_ONE in strides:
        return scaler.slack(b if strides[0] == _ADDS_UP_TO_ONE else a) + 2
    # The host measures the norms of rows, and bounds those of columns. Other norms follow from a peak.
    norm_slack = lambda x, stride: 0.75 if stride == 1 else 2 if stride else scaler.slack(x) + _CREST + 1
    return math.log2(root) + sum(map(norm_slack, (a, b), strides)) - _CREST


def _gives_logits(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> bool:
    """Whether it is best formed unscaled, from a weight and an input that is cheaper to scale than its result."""
    inputs = [x for x in (a, b) if x.value not in scaler.weights]
    return (
        node in scaler.pure_logits and len(inputs) == 1 and inputs[0].is_as_staged and inputs[0].node.size < node.size
    )


def _gives_scores(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> bool:
    """Whether it is best formed unscaled, from two activations that are cheaper to scale than its result."""
    are_plain = all(x.value not in scaler.weights and x.node.dtype is DType.F16 for x in (a, b))
    return (
        node in scaler.pure_logits and not scaler.is_cotangent and are_plain and a.node.size + b.node.size <= node.size
    )


def _lifted(scaler: Scaler, x: Scaled) -> Scaled:
    source = unmoved(x.node)
    if source.op is SOFTMAX and source.shape[-1] > _LONGEST_UNLIFTED_ROW and scaler.flushes_subnormals:
        return scaler.rescale(x, x.exponent - _SOFTMAX_LIFT)
    return x


def _steer(scaler: Scaler, node: Node, a: Scaled, b: Scaled) -> tuple[Scaled, Scaled]:
    """Gives the contraction a variable that serves no earlier one, by rescaling the cheaper operand.

    Contractions with weights, whose sizes are alike, share the variable of their common operand.
    """
    if (a.value in scaler.weights) == (b.value in scaler.weights):
        # A cotangent lies high, so the other operand would have to sink too far to make room for it.
        cost = lambda x: x.node.size / (_COTANGENT_PREFERENCE if x.is_cotangent else 1)
        return (a, scaler.renew(b)) if cost(b) < cost(a) else (scaler.renew(a), b)
    is_swapped = a.value in scaler.weights
    x, weight = (b, a) if is_swapped else (a, b)
    if not (x.has_own_scale and scaler.is_steered(x.exponent)):
        if node.op is MATMUL and weight.node.size <= min(_SMALL_WEIGHT, x.node.size // 16):
            weight = scaler.renew(weight)
        elif scaler.is_cotangent and (total := _sum_of(scaler, node)):
            x = _as_term_of(scaler, total, x, weight)
        else:
            x = scaler.renew_once(x)
    return (weight, x) if is_swapped else (x, weight)


def _sum_of(scaler: Scaler, node: Node) -> Node | None:
    """The last of the additions that it goes into, if it goes nowhere else."""
    total = None
    while len(users := scaler.graph.users[node]) == 1 and isinstance(users[0], Node) and users[0].op in (ADD, RESHAPE):
        node = users[0]
        total = node if node.op is ADD else total
    return total


def _as_term_of(scaler: Scaler, total: Node, x: Scaled, weight: Scaled) -> Scaled:
    """Rescales `x` so that its contraction with the weight needs no rescaling to join the sum."""
    if total in scaler.sum_exponents:
        exponent = scaler.sum_exponents[total] - weight.exponent
        if scaler.owner(exponent) > scaler.owner(x.exponent):
            return scaler.rescale(x, exponent)
    x = scaler.renew_once(x)
    scaler.sum_exponents[total] = x.exponent + weight.exponent
    return x


@apply.register
def _total(_: growth.Total, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    scaler.check(x)
    count = x.node.size / node.size
    cannot_overflow = scaler.is_bounded(x) and count * scaler.ranges.values[x.value].bound < _SUM_LIMIT
    if not cannot_overflow and not scaler.is_steered(x.exponent):
        x = scaler.renew(x)
    # Cotangents have mixed, if correlated, signs. Forward sums are mostly of squares and exponentials.
    factor = 3 * math.sqrt(count) if scaler.is_cotangent else min(count, 32 * math.sqrt(count))
    total = scaler.value(
        like(node, x),
        x.exponent,
        Rule.SCALED,
        [x],
        peak=max(1, factor / 4),
        rms=factor,
        bound=count,
        slack=scaler.slack(x) + math.log2(count) / 2 + _CREST,
        budget=None if cannot_overflow else 0,
    )
    scaler.watch(total)  # It is small, and hard to estimate.
    return replace(total, has_own_scale=False)
