"""Transcendental functions, from arithmetic, `exp` and `log`.

The engine's own sigmoid, tanh and GELU are tables of 33 knots, too coarse for the gradients of real models.
An infinite argument gives the function's limit.
"""

import math

from jax_ane.compiler.ir.growth import Nonlinear
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ops.elementwise import elementwise, emit_as
from jax_ane.compiler.ops.logic import LESS, SELECT
from jax_ane.compiler.ops.rules import rule

EXP = elementwise("exp", Nonlinear(peak=1.25, rms=0.1, may_overflow=True), "exp")
LOG = elementwise("log", Nonlinear(peak=12, rms=3, saturates=False, pole=0), "log", emit=emit_as("log", epsilon=0.0))


def _polynomial(x: Node, *coefficients: float) -> Node:
    """Takes the coefficients of 1, x, x**2 and so on."""
    total = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _near_zero(x: Node, radius: float, series: Node, elsewhere: Node) -> Node:
    """Near zero a closed form would cancel most digits, and a short series is exact to float16."""
    return SELECT(LESS(x * x, radius**2), series, elsewhere)


def _logistic(x: Node, height: float, slope: float) -> Node:
    return height / (EXP(x * -slope) + 1)


def _tanh(x: Node) -> Node:
    return _near_zero(x, 0.2**0.5, x * _polynomial(x * x, 1, -1 / 3, 2 / 15), _logistic(x, 2, 2) - 1)


def _erf_angle(x: Node) -> Node:
    """Its tanh is within 4e-4 of erf(x)."""
    return x * _polynomial(x * x, 167 / 148, 11 / 109)


def _expm1(x: Node) -> Node:
    return _near_zero(x, 0.4, x * _polynomial(x, 1, 1 / 2, 1 / 6, 1 / 24), EXP(x) - 1)


def _log1p(x: Node) -> Node:
    return _near_zero(x, 0.25, x * _polynomial(x, 1, -1 / 2, 1 / 3, -1 / 4, 1 / 5), LOG(x + 1))


SIGMOID = elementwise("sigmoid", Nonlinear(peak=1, rms=0.5), "logistic", expand=lambda x: _logistic(x, 1, 1))
TANH = elementwise("tanh", Nonlinear(peak=1, rms=0.5), "tanh", expand=_tanh)
ERF = elementwise("erf", Nonlinear(peak=1, rms=0.5), "erf", expand=lambda x: _tanh(_erf_angle(x)))
ERFC = elementwise("erfc", Nonlinear(peak=2, rms=0.5), "erfc", expand=lambda x: _logistic(_erf_angle(x), 2, -2))
EXPM1 = elementwise("expm1", Nonlinear(peak=1.25, rms=0.5, may_overflow=True), "expm1", expand=_expm1)
LOG1P = elementwise("log1p", Nonlinear(peak=12, rms=1, saturates=False, pole=-1), "log1p", expand=_log1p)

# Softplus, ELU and Mish are compositions of these in JAX, and need no entry.
rule("cosh")(lambda x, **_: (x.apply("exp") + (-x).apply("exp")) * 0.5)
rule("exp2")(lambda x, **_: (x * math.log(2)).apply("exp"))
rule("sinh")(lambda x, **_: (x.apply("expm1") - (-x).apply("expm1")) * 0.5)
