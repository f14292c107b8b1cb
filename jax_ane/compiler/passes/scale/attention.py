"""Range rules for attention and its gradient. They rescale only queries, keys and values, and never the scores."""

import math
from dataclasses import replace

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ops.moves import reshape
from jax_ane.compiler.ops.reductions import REDUCE_MAX, REDUCE_SUM, all_axes, magnitude
from jax_ane.compiler.passes.scale.scaler import Scaled, Scaler, apply
from jax_ane.compiler.passes.scale.sums import max_contraction_slack, probability_scale_up
from jax_ane.native import plan

# Beyond this, float16 rounds a score by more than one. A row whose maximum lies there sends the call to the CPU.
_LARGEST_SCORE = 2048
_ELEMENTS_OVER_SUMS = 2.125  # An element may be twice as large as a sum. The rest allows for rounding.
_UNKNOWN = plan.Summed(stride=None, sum_is_bounded=False)


def _contraction(length: int, correlation: float = 1, left: plan.Summed = _UNKNOWN) -> plan.Contraction:
    return plan.Contraction(length=length, correlation=correlation, left=left, right=_UNKNOWN)


def _for_scores(scaler: Scaler, node: Node, q: Scaled, k: Scaled) -> tuple[Scaled, Scaled]:
    """The two at opposite exponents, so that their product is unscaled. Both phases get the same pair."""
    if (key := node.operands[:2]) not in scaler.score_operands:
        scaler.check_unproven(q, k)
        q = scaler.rescale(q, scaler.variable(NATURAL, False, is_centered=True))
        scaler.score_operands[key] = q, scaler.rescale(k, -q.exponent, is_logit=True)
    return scaler.score_operands[key]


def _probabilities(scaler: Scaler, stand_in: Node, keys: int, exponent: Exponent = NATURAL) -> Scaled:
    """Describes a value that exists only inside the blocks."""
    return scaler.value(stand_in, exponent, plan.Fixed(peak=1, rms=0.5 / math.sqrt(keys), bound=1))


@apply.register
def _attention(_: growth.Attention, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    part, attention = node.attribute
    if (key := (attention, *node.operands)) in scaler.attention_parts:
        return scaler.attention_parts[key][part]
    q, k, v, *visible = operands
    q, k = _for_scores(scaler, node, q, k)
    if scaler.slack(v) + 2 > max_contraction_slack(keys := k.node.shape[1]):
        scaler.check(v)  # That proves the output, which is as large or larger.
    v = scaler.with_shared_variable(v)
    scale_up = probability_scale_up(scaler, keys)
    scaled = attention._replace(gain=2.0**scale_up.constant)
    build = lambda part: node.op(*(x.node for x in (q, k, v, *visible)), attribute=(part, scaled))

    probabilities = _probabilities(scaler, build("total"), keys, -scale_up)
    average = _contraction(keys, left=plan.Summed(stride=None, sum_is_bounded=True))
    slack = {"slack": scaler.slack(v) + 2, "max_slack": max_contraction_slack(keys)}
    output = scaler.value(build("output"), v.exponent - scale_up, average, [probabilities, v], **slack)  # type: ignore[arg-type]
    scaler.check_unproven(output)
    scaler.require_finite(build("checked") * (2**16 / _LARGEST_SCORE))
    total = scaler.value(build("total"), NATURAL, plan.Fixed(peak=keys, rms=4, bound=keys))
    scaler.check(total)  # Nothing else in the forward phase reads it, and this has that phase compute it.
    scaler.attention_parts[key] = {
        # An average is as large as its terms, so the values' variable can serve the next contraction too.
        "output": replace(output, has_own_variable=True),
        "maximum": scaler.value(build("maximum"), NATURAL, plan.Fixed(peak=16, rms=4, bound=None)),
        "total": total,
    }
    return scaler.attention_parts[key][part]


def _check_row_products(scaler: Scaler, a: Scaled, b: Scaled) -> None:
    """Makes sure that no row of `a` times a row of `b` overflows, without a pass over all those products.

    None exceeds the peak of `a` times the largest L1 norm of a row of `b`, so that number gets the overflow check.
    A bound on `a` would spare the pass for its peak, but is so loose that the scores' gradient would underflow.
    """
    length, axes = b.node.shape[-1], all_axes(b.node)
    rule = plan.Total(length=length, peak_gain=length / 4, rms_gain=length)
    norm = REDUCE_MAX(REDUCE_SUM(abs(b.node), attribute=axes[-1:]), attribute=axes)
    norms = scaler.value(norm, b.exponent, rule, [b])
    scaler.check(norms)
    bound = reshape(magnitude(a.node, all_axes(a.node)), norm.shape) * norm * _ELEMENTS_OVER_SUMS
    scaler.check(scaler.value(bound, a.exponent + b.exponent - Exponent(1), plan.Product(), [a, norms]))


@apply.register
def _attention_gradient(_: growth.AttentionGradient, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    """One variable serves dv, a second the scores' gradient and dk, and a third dq."""
    part, attention = node.attribute
    if (key := (attention, *node.operands)) in scaler.attention_parts:
        return scaler.attention_parts[key][part]
    q, k, v, _k_again, maximum, total, output, dy, *visible = operands
    q, k_for_scores = _for_scores(scaler, node, q, k)
    # If `dy` comes from a product, the room that is left for that product's bound is about what dv needs.
    dy = dy if scaler.is_controlled(dy.exponent) and not scaler.is_unproven(dy) else scaler.with_new_variable(dy)
    v, k = map(scaler.with_new_variable, (v, k))
    output = scaler.rescale(output, v.exponent)
    inputs = [x.node for x in (q, k_for_scores, v, k, maximum, total, output, dy, *visible)]
    build = lambda part: node.op(*inputs, attribute=(part, attention))

    def checked_product(part: str, a: Scaled, b: Scaled, rule: plan.Contraction) -> Scaled:
        product = scaler.value(build(part), a.exponent + b.exponent, rule, [a, b], slack=math.inf, max_slack=0)
        scaler.check(product)
        return product

    keys, rows = k.node.shape[1], q.node.shape[1] * q.node.shape[3]
    _check_row_products(scaler, dy, v)
    stand_in, exponent = build("dq"), dy.exponent + v.exponent
    probabilities = _probabilities(scaler, stand_in, keys)
    d_probabilities = scaler.value(stand_in, exponent, _contraction(v.node.shape[-1], correlation=2), [dy, v])
    d_scores = scaler.value(stand_in, exponent, plan.Product(), [probabilities, d_probabilities])
    scaler.attention_parts[key] = {
        # A token that most others attend to collects all their cotangents.
        "dv": checked_product("dv", probabilities, dy, _contraction(rows, correlation=8)),
        "dk": checked_product("dk", d_scores, q, _contraction(rows, correlation=8)),
        "dq": checked_product("dq", d_scores, k, _contraction(keys, correlation=4)),
    }
    return scaler.attention_parts[key][part]
