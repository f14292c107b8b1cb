"""Transcendental functions, from arithmetic, `exp` and `log`.

The engine's own sigmoid, tanh and GELU are tables of 33 knots, too coarse for the gradients of real models.
An infinite argument gives the function's limit. Each approximation here is within 2e-5 of its function.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_ane.compiler.ir.growth import Exponential, NearIdentity, Nonlinear
from jax_ane.compiler.ir.node import Node, Op
from jax_ane.compiler.lowering import rule
from jax_ane.compiler.ops.arithmetic import MAXIMUM, MINIMUM, MUL, SQRT
from jax_ane.compiler.ops.elementwise import elementwise, emit_as
from jax_ane.compiler.ops.leaves import SCALAR
from jax_ane.compiler.ops.logic import LESS, SELECT
from jax_ane.compiler.ops.view import View
from jax_ane.native import settings

EXP = elementwise("exp", Exponential(), "exp")
LOG = elementwise("log", Nonlinear(peak=12, rms=3, saturates=False, pole=0), "log", emit=emit_as("log", epsilon=0.0))


def _polynomial(x: Node, *coefficients: float) -> Node:
    """Takes the coefficients of 1, x, x**2 and so on."""
    total = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _sigmoid(x: Node, unit: Node | float = 1) -> Node:
    """`sigmoid(x + log(unit)) / unit`, in the form that keeps the small results."""
    odds = EXP(MINIMUM(x, 80 if settings.in_float32() else 11))  # Near the end of the arithmetic's range.
    return odds / (odds * unit + 1)


SIGMOID = elementwise("sigmoid", Exponential(levels_off=True, bound=1), "logistic", expand=_sigmoid)


def _softplus(x: Node, unit: Node | None = None) -> Node:
    """`softplus(x + log(unit)) / unit`. The unit is one, or else so small that softplus has no linear part here."""
    linear = MAXIMUM(x, 0) if unit is None else MAXIMUM(x, 0) * MAXIMUM(unit * 2 - 1, 0)
    odds = EXP(x - linear - linear)
    t = odds if unit is None else odds * unit
    return linear + odds * _polynomial(t, 1, 0.59869572, 0.01942642) / _polynomial(t, 1, 1.09866952, 0.23578592)


SOFTPLUS = elementwise("softplus", Exponential(levels_off=True), "ane_softplus", expand=_softplus)


def _near_identity(
    name: str, kind: NearIdentity, radius: float, ratio: Callable[[Node], Node], closed: Callable[[Node], Node]
) -> Op:
    """Within `radius` of zero the `closed` form would cancel most digits, and the function is `x * ratio(x)`."""

    def expand(x: Node, in_units: Node | None = None, per_unit: Node | float = 1) -> Node:
        return SELECT(LESS(x * x, radius**2), (in_units or x) * ratio(x), closed(x) * per_unit)

    return elementwise(name, kind, name, expand=expand)


def _centred_sigmoid(negated: Node) -> Node:
    return 2 / (EXP(negated) + 1) - 1


def _normal_logit(x: Node) -> Node:
    """Its sigmoid is (1 + erf(x)) / 2. A rational minimax fit, which is within 0.1% of erfc as far as x = 4.5."""
    x = MINIMUM(MAXIMUM(x, -7), 7)
    u = x * x * (1 / 16)  # The coefficients of x**2 itself would be subnormal.
    return (
        x
        * _polynomial(u, 2.256810655, 10.56965467, 20.52130908, 9.082119086)
        / _polynomial(u, 1, 3.228369349, 4.384022185, 0.4731852390)
    )


NORMAL_LOGIT = elementwise("normal_logit", Nonlinear(peak=60, rms=2), expand=_normal_logit)

TANH = _near_identity(
    "tanh",
    NearIdentity(peak=1, rms=0.5),
    0.45,
    lambda x: _polynomial(x * x, 1, 0.06613643) / _polynomial(x * x, 1, 0.3994589),
    lambda x: _centred_sigmoid(x * -2),
)
ERF = _near_identity(
    "erf",
    NearIdentity(peak=1, rms=0.5),
    0.4,
    lambda x: _polynomial(x * x, *(2 / math.sqrt(math.pi) * c for c in (1, -1 / 3, 1 / 10, -1 / 42))),
    lambda x: _centred_sigmoid(-_normal_logit(x)),
)
EXPM1 = _near_identity(
    "expm1",
    NearIdentity(peak=2, rms=0.5, is_bounded=False),
    0.35,
    lambda x: _polynomial(x, 1, 1 / 2, 1 / 6, 1 / 24, 1 / 120),
    lambda x: EXP(x) - 1,
)
LOG1P = _near_identity(
    "log1p",
    NearIdentity(peak=12, rms=1, saturates=False, pole=-1),
    0.25,
    lambda x: _polynomial(x, 1, 7 / 10, 1 / 30) / _polynomial(x, 1, 6 / 5, 3 / 10),
    lambda x: LOG(x + 1),
)


def _asinh(x: Node) -> Node:
    """`log(|x| + sqrt(x**2 + 1))` with the sign of `x`. A large `x` is factored out, or its square would overflow."""
    size = abs(x)
    large = MAXIMUM(size, 1)
    fraction, inverse = size / large, 1 / large
    result = LOG(large) + LOG(fraction + SQRT(fraction * fraction + inverse * inverse))
    return SELECT(LESS(x, 0), -result, result)


ASINH = _near_identity(
    "ane_asinh",
    NearIdentity(peak=12, rms=1, saturates=False),
    0.35,
    lambda x: _polynomial(x * x, 1, -1 / 6, 3 / 40, -15 / 336),
    _asinh,
)


def _atan_over_x(x: Node) -> Node:
    """A rational minimax fit, for `|x| <= 1`."""
    square = x * x
    return _polynomial(square, 1, 0.43781078) / _polynomial(square, 1, 0.77079709, 0.05991039)


def _atan_beyond_one(x: Node) -> Node:
    """`pi / 2 - atan(1 / |x|)`, with the sign of `x`."""
    inverse = 1 / MAXIMUM(abs(x), 1)
    result = math.pi / 2 - inverse * _atan_over_x(inverse)
    return SELECT(LESS(x, 0), -result, result)


ATAN = _near_identity("atan", NearIdentity(peak=1.571, rms=0.7), 1, _atan_over_x, _atan_beyond_one)


class Gated(NamedTuple):
    """An activation `x * gate(x)`, whose gate is a sigmoid.

    Attributes:
      inverse: `1 / gate(x)`. Dividing by it takes fewer passes than multiplying by SIGMOID, but gives zero where the
        sigmoid's argument is below -11.
      slope_over_gate: `(x, factor)` gives the activation's derivative, divided by the gate and times the factor.
    """

    inverse: Callable[[Node], Node]
    slope_over_gate: Callable[[Node, float], Node]


def _silu_slope_over_gate(x: Node, factor: float) -> Node:
    """`1 + x * sigmoid(-x)`. If `x` is a scaled copy, only the exponential reads it, so that it can stay on chip."""
    divisor = EXP(x) + 1
    if x.op is MUL and x.operands[1].op is SCALAR:
        x, scalar = x.operands
        return x / divisor * (scalar * factor) + factor
    return x / divisor * factor + factor


_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)  # Its gate is a cubic's sigmoid.


def _inverse_gelu_gate(x: Node) -> Node:
    x = MINIMUM(MAXIMUM(x, -7), 7)
    return EXP(x * _polynomial(x * x, -_GELU_LINEAR, -_GELU_CUBIC)) + 1


def _gelu_slope_over_gate(x: Node, factor: float) -> Node:
    """It clips `x` at other limits than the gate does. Sharing those steps would make two more residuals of them."""
    x = MINIMUM(MAXIMUM(x, -6), 6)
    square = x * x
    divisor = EXP(x * _polynomial(square, _GELU_LINEAR, _GELU_CUBIC)) + 1
    return x * _polynomial(square, factor * _GELU_LINEAR, factor * 3 * _GELU_CUBIC) / divisor + factor


GATED = {
    "silu": Gated(lambda x: EXP(-x) + 1, _silu_slope_over_gate),
    "gelu": Gated(_inverse_gelu_gate, _gelu_slope_over_gate),
}


def _define_gated(name: str, gated: Gated) -> None:
    slope = lambda x: gated.slope_over_gate(x, 1) / gated.inverse(x)
    elementwise(f"{name}_gate", Nonlinear(peak=1, rms=0.5), expand=lambda x: 1 / gated.inverse(x))
    elementwise(f"{name}_slope", Nonlinear(peak=1.13, rms=0.5), f"ane_{name}_slope", expand=slope)
    rule(f"ane_{name}")(lambda x, **_: x * x.apply(f"{name}_gate"))


for _name, _gated in GATED.items():
    _define_gated(_name, _gated)


@rule("erfc")
def _erfc(x: View, **_: object) -> View:
    return (-x).apply("normal_logit").apply("sigmoid") * 2


# ELU is a composition of these in JAX, and needs no entry.
rule("cosh")(lambda x, **_: (x.apply("exp") + (-x).apply("exp")) * 0.5)
rule("exp2")(lambda x, **_: (x * math.log(2)).apply("exp"))
rule("sinh")(lambda x, **_: (x.apply("expm1") - (-x).apply("expm1")) * 0.5)
