"""The factor of batch, group and instance normalization: one over the root of a variance along several axes.

`mean(x * x) - mean(x) ** 2` cancels in float16, a dead channel's variance underflows, and the root's derivative holds a
cube. So the factor is taken from the centered values, with nothing above one squared. The mean and the variance
themselves stay, for whoever keeps running statistics, and a variance or covariance is taken from centered values too.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_ane.compiler.frontend.composites import inverse_rms
from jax_ane.compiler.frontend.function import Expr, Function, Rewrite, Values
from jax_ane.compiler.frontend.markers import stationary

_SPREADS = ("broadcast_in_dim", "copy", "reshape", "squeeze")


class _Mean(NamedTuple):
    """Of `of` along `axes`. `spread` leads from the sum to the value that was matched, the last step first."""

    of: Expr
    axes: tuple[int, ...]
    spread: list[Expr]


def find_deviations(function: Function) -> dict[Expr, Rewrite]:
    """The values that multiply by such a factor or are one, each with its stable form."""
    results = (y for call in function.calls for y in call.results[:1] if y.is_float)
    return {y: rewrite for y in results if (rewrite := _factor(y) or _quotient(y))}


def find_moments(function: Function) -> dict[Expr, Rewrite]:
    """Each `mean(a * b) - mean(a) * mean(b)`, with its centered form."""
    differences = (call.results[0] for call in function.calls if call.op == "sub" and call.results[0].is_float)
    return {y: rewrite for y in differences if (rewrite := _covariance(y))}


def _covariance(y: Expr) -> Rewrite | None:
    factors = lambda x: [root, root] if (root := _squared(x)) else x.operands if x.op == "mul" else []
    if not (moment := _mean(y.operands[0])) or y.operands[0].shape != y.shape:
        return None
    pair, means = factors(moment.of), factors(y.operands[1])
    if not pair or not means or any(x.shape != moment.of.shape for x in pair):
        return None
    if not any(all(_is_mean_of(mean, x, moment) for mean, x in zip(order, pair)) for order in (means, means[::-1])):
        return None

    def centered(values: Values) -> Any:
        deviations = {x: _centered(values[x], moment.axes) for x in pair}
        return _spread((deviations[pair[0]] * deviations[pair[1]]).mean(moment.axes), moment.spread)

    return centered


def _centered(x: Any, axes: tuple[int, ...]) -> Any:
    """For a variance or a covariance, whose slope in the mean is zero."""
    return x - stationary(x.mean(axes, keepdims=True))


def _uncentered(x: Expr, axes: tuple[int, ...]) -> Expr | None:
    """The `y` in `x = y - mean(y, axes, keepdims=True)`."""
    if x.op != "sub" or not (mean := _mean(x.operands[1])) or (mean.of, mean.axes) != (x.operands[0], axes):
        return None
    is_aligned = x.operands[1].shape == tuple(1 if axis in axes else n for axis, n in enumerate(mean.of.shape))
    is_permuted = any(step.op == "reshape" and step.params["dimensions"] for step in mean.spread)
    return mean.of if is_aligned and not is_permuted else None


def _unspread(x: Expr) -> tuple[Expr, list[Expr]]:
    """Looks through what only reshapes, repeats or widens, and lists the steps that it passed."""
    steps = []
    while x.op in _SPREADS or (x.op == "convert_element_type" and _is_widened(x)):
        steps += [x] * (x.op in _SPREADS)
        x = x.operands[0]
    return x, steps


def _is_widened(x: Expr) -> bool:
    return x.operands[0].is_float and x.is_float and x.operands[0].aval.dtype.itemsize <= x.aval.dtype.itemsize


def _spread(array: Any, steps: list[Expr]) -> Any:
    for step in reversed(steps):
        assert step.call
        [array] = step.call.bind(array)
    return array


def _with_constant(x: Expr, op: str) -> tuple[Expr, float] | None:
    """The other operand and the constant of an operation that has one."""
    pairs = [x.operands, x.operands[::-1]] if x.op == op else []
    return next(((a, float(b.constant)) for a, b in pairs if b.constant is not None and a.shape == x.shape), None)


def _mean(x: Expr) -> _Mean | None:
    x, outer = _unspread(x)
    if x.op == "div" and x.operands[1].constant:
        total, factor = x.operands[0], 1 / float(x.operands[1].constant)
    else:
        total, factor = _with_constant(x, "mul") or (x, 1.0)
    total, inner = _unspread(total)
    if total.op != "reduce_sum":
        return None
    [of], axes = total.operands, tuple(map(int, total.params["axes"]))
    is_mean = np.isclose(factor * math.prod(of.shape[axis] for axis in axes), 1, rtol=1e-6)
    return _Mean(of, axes, outer + inner) if is_mean else None


def _squared(x: Expr) -> Expr | None:
    is_square = x.op == "square" or (x.op == "integer_pow" and x.params["y"] == 2)
    return x.operands[0] if is_square or (x.op == "mul" and x.operands[0] is x.operands[1]) else None


def _factor_of(total: Expr) -> Rewrite | None:
    """`rsqrt(total)`, if the total is a mean square or a variance, plus an epsilon."""
    total, spread = _unspread(total)
    moment, eps = _with_constant(total, "add") or (total, 0.0)
    moment, steps = _unspread(moment)
    if (floored := _with_constant(moment, "max")) and floored[1] == 0:
        moment, more = _unspread(floored[0])
        steps += more
    mean = None
    if moment.op == "sub" and (mean := _squared(moment.operands[1])):
        moment = moment.operands[0]
    if eps <= 0 or not (squares := _mean(moment)) or not (x := _squared(squares.of)):
        return None
    if mean and not _is_mean_of(mean, x, squares):
        return None
    axes, original = squares.axes, x if mean else _uncentered(x, squares.axes)

    def factor(values: Values) -> Any:
        centered = _centered(values[original], axes) if original else values[x]
        return _spread(inverse_rms(centered, axes, eps).squeeze(axes), spread + steps + squares.spread)

    return factor


def _is_mean_of(mean: Expr, x: Expr, squares: _Mean) -> bool:
    """Whether it is the mean of `x`, taken and laid out like that of the squares."""
    found = _mean(mean)
    describe = lambda m: (m.axes, [(step.op, step.params) for step in m.spread])
    return found is not None and found.of is x and describe(found) == describe(squares)


def _factor(y: Expr) -> Rewrite | None:
    is_inverse_root = y.op == "rsqrt" or (y.op == "pow" and y.operands[1].constant == -0.5)
    return _factor_of(y.operands[0]) if is_inverse_root and y.operands[0].shape == y.shape else None


def _quotient(y: Expr) -> Rewrite | None:
    if y.op != "div":
        return None
    root, steps = _unspread(y.operands[1])
    if root.op != "sqrt" or not (factor := _factor_of(root.operands[0])):
        return None
    return lambda values: values[y.operands[0]] * _spread(factor(values), steps)
