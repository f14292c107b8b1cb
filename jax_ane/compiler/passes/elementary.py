"""Nonlinear functions of unscaled values, from arithmetic and `exp`.

The engine's own sigmoid, tanh and GELU are tables of 33 knots, too coarse for the gradients of real models.
An infinite argument gives the function's limit.
"""

from jax_ane.compiler.ir.graph import Graph, Node


def _logistic(g: Graph, x: Node, height: float, slope: float) -> Node:
    return g.apply("real_div", height, g.apply("add", g.apply("exp", g.apply("mul", x, -slope)), 1))


def _odd_polynomial(g: Graph, x: Node, *coefficients: float) -> Node:
    """Takes the coefficients of x, x**3 and so on."""
    square = g.apply("mul", x, x)
    total = g.constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = g.apply("add", g.apply("mul", square, total), coefficient)
    return g.apply("mul", x, total)


def sigmoid(g: Graph, x: Node) -> Node:
    return _logistic(g, x, 1, 1)


def tanh(g: Graph, x: Node) -> Node:
    # Near zero the subtraction would cancel most digits, and the series is exact to float16.
    near_zero = g.apply("less", g.apply("mul", x, x), 0.2)
    series = _odd_polynomial(g, x, 1, -1 / 3, 2 / 15)
    return g.apply("select", near_zero, series, g.apply("sub", _logistic(g, x, 2, 2), 1))


def _erf_angle(g: Graph, x: Node) -> Node:
    """Its tanh is within 4e-4 of erf(x)."""
    return _odd_polynomial(g, x, 167 / 148, 11 / 109)


def erf(g: Graph, x: Node) -> Node:
    return tanh(g, _erf_angle(g, x))


def erfc(g: Graph, x: Node) -> Node:
    return _logistic(g, _erf_angle(g, x), 2, -2)


def normalize(g: Graph, x: Node, axis: int, root_eps: Node) -> tuple[Node, Node]:
    """Returns `x * r` and `r = rsqrt(mean(x * x, axis) + root_eps**2)`, squaring nothing above one."""
    peak = g.apply("maximum", magnitude(g, x, [axis]), root_eps)
    unit, floor = g.apply("real_div", x, peak), g.apply("real_div", root_eps, peak)
    mean_square = g.reduce("reduce_mean", g.apply("mul", unit, unit), [axis])
    r = g.apply("pow", g.apply("add", mean_square, g.apply("mul", floor, floor)), -0.5)  # C18
    return g.apply("mul", unit, r), g.apply("real_div", r, peak)


def magnitude(g: Graph, x: Node, axes: list[int]) -> Node:
    """The largest absolute value, without `abs`, which nobody has reported from the engine."""
    return g.apply("maximum", g.reduce("reduce_max", x, axes), g.apply("mul", g.reduce("reduce_min", x, axes), -1))


SATURATING = {"erf": erf, "erfc": erfc, "sigmoid": sigmoid, "tanh": tanh}
