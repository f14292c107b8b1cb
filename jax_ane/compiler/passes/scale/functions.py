"""The ranges of nonlinear functions."""

import math

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent, Multiplier
from jax_ane.compiler.ops.arithmetic import MAXIMUM
from jax_ane.compiler.ops.functions import EXP
from jax_ane.compiler.ops.leaves import SCALAR
from jax_ane.compiler.ops.reductions import REDUCE_MAX, REDUCE_MIN, all_axes
from jax_ane.compiler.passes.scale.logits import length_below_maximum
from jax_ane.compiler.passes.scale.scaler import NO_BOUND, Rule, Scaled, Scaler, apply, like, multiplier

# An exponential is lifted by this many binades at a time, since their natural logarithm is all but exact in float16.
_LIFT, _LOG_OF_LIFT = 11, 7.625


def guard_positive(scaler: Scaler, x: Node) -> None:
    """Sends the call to the CPU if an element is negative or has underflowed: the engine would give nonsense."""
    scaler.guard(1 / MAXIMUM(REDUCE_MIN(x, attribute=all_axes(x)), 0))


def _argument(scaler: Scaler, kind: growth.Nonlinear, x: Scaled) -> Scaled:
    unscaled = scaler.natural(x, Rule.SATURATED if kind.saturates else Rule.RESCALED)
    if kind.pole is not None:
        guard_positive(scaler, unscaled.node - kind.pole if kind.pole else unscaled.node)
    return unscaled


@apply.register
def _nonlinear(kind: growth.Nonlinear, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    unscaled = [_argument(scaler, kind, x) for x in operands]
    result = like(node, *unscaled)
    return scaler.value(result, NATURAL, Rule.FIXED, unscaled, peak=kind.peak, rms=kind.rms, bound=kind.peak, slack=1)


@apply.register
def _proportional(kind: growth.Proportional, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    unscaled, exponent = _argument(scaler, kind, x), scaler.variable(NATURAL, scaler.is_cotangent)
    if not kind.is_bounded:
        scaler.guard(EXP(REDUCE_MAX(unscaled.node, attribute=all_axes(node))))
    in_units = scaler.rescale(x, exponent, Rule.SATURATED)
    result = node.like(unscaled.node, in_units.node, multiplier(1, -exponent))
    bound, slack = (kind.peak, scaler.slack(x) / 2) if kind.is_bounded else (NO_BOUND, math.inf)
    sizes = {"peak": kind.peak, "rms": kind.rms, "bound": bound, "slack": slack}
    return scaler.value(result, exponent, Rule.CAPPED, [unscaled, in_units], budget=scaler.budget(exponent), **sizes)  # type: ignore[arg-type]


@apply.register
def _exponential(kind: growth.Exponential, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    x = scaler.natural(x, Rule.SATURATED)
    if node.op is EXP and (length := length_below_maximum(node.operands[0])):
        return scaler.value(like(node, x), NATURAL, Rule.FIXED, [x], rms=min(1, 2 / math.sqrt(length)))
    steps = scaler.lift_variable()
    [(variable, _)] = steps.terms
    exponent = Exponent(0, ((variable, _LIFT),))
    shifted = x.node - SCALAR(attribute=Multiplier(_LOG_OF_LIFT, steps, is_linear=True))
    lifted = node.like(shifted, multiplier(1, exponent)) if kind.bends else node.like(shifted)
    rms, bound = 0.5 if kind.bends else 0.25, kind.bound or NO_BOUND
    result = scaler.value(lifted, exponent, Rule.EXPONENTIAL, [x], rms=rms, bound=bound, owner=variable)
    scaler.watch(result, REDUCE_MAX(result.node, attribute=all_axes(node)))
    return result


def _logits(scaler: Scaler, x: Scaled) -> Scaled:
    scaler.check(x)
    return scaler.rescale(x, NATURAL, is_logit=True)


@apply.register
def _unscaled(_: growth.Unscaled, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    return _logits(scaler, x)


@apply.register
def _distribution(_: growth.Distribution, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    x = _logits(scaler, x)
    return scaler.value(like(node, x), NATURAL, Rule.FIXED, [x], rms=0.5 / math.sqrt(node.shape[-1]))


@apply.register
def _root(kind: growth.Root, scaler: Scaler, node: Node, x: Scaled) -> Scaled:
    half = scaler.variable(NATURAL, scaler.is_cotangent)
    x = scaler.rescale(x, half + half)
    guard_positive(scaler, x.node)
    exponent, slack = (half, scaler.slack(x) / 2) if kind.power > 0 else (-half, math.inf)
    return scaler.value(like(node, x), exponent, Rule.POWER, [x], peak=kind.power, slack=slack)


@apply.register
def _normalization(kind: growth.Normalization, scaler: Scaler, node: Node, x: Scaled, root_eps: Scaled) -> Scaled:
    scaler.check(x)
    if kind.gives_factor:  # A dead channel's factor is one over epsilon's root, which fits only near the natural scale.
        x = scaler.rescale(x, scaler.variable(NATURAL, scaler.is_cotangent))
    result = like(node, x, scaler.rescale(root_eps, x.exponent))
    if kind.gives_factor:
        return scaler.value(result, -x.exponent, Rule.POWER, [x], peak=-1, slack=math.inf, budget=0)
    root = math.sqrt(math.prod(x.node.shape[axis] for axis in node.attribute))
    slack = max(0, math.log2(root) - 3)
    return scaler.value(result, NATURAL, Rule.FIXED, [x], peak=max(2, min(root, 32)), bound=max(2, root), slack=slack)
