"""Rewrites the ways in which people spell softmax, normalization, masks and patch embeddings.

This happens before differentiation, because the derivatives of the usual spellings leave float16's range even
where their values do not: that of `rsqrt(mean(x * x))` holds a cube.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane.compiler.frontend.composites import normalize, silu, softmax, softplus
from jax_ane.compiler.frontend.experts import tiled_product
from jax_ane.compiler.frontend.function import Expr, Function, Rewrite, Values, library_function, retrace
from jax_ane.compiler.frontend.keys import find_biased_keys
from jax_ane.compiler.frontend.lineage import is_cast
from jax_ane.compiler.frontend.masks import find_floors, find_masked_softmaxes
from jax_ane.compiler.frontend.statistics import find_deviations, find_moments

# No spelling of a statistic nests deeper, and a long chain of other arithmetic must not be followed to its end.
_MAX_NESTING = 8


def rewrite_idioms(function: Function) -> Function:
    """Returns a function with the same inputs and values."""
    rewrites: dict[Expr, Rewrite] = {}
    idioms = _softmax, _normalization, _sigmoid, _silu, _softplus, _patches, tiled_product
    for call in function.calls:
        for result in call.results[:1]:
            matches = (match(result) for match in idioms)
            if result.is_float and (found := next(filter(None, matches), None)):
                rewrites[result] = found
    function = _retrace(function, rewrites)
    # Each looks at what the others have left.
    for find in (find_deviations, find_moments, find_masked_softmaxes, find_floors, find_biased_keys):
        function = _retrace(function, find(function))
    return function


def _retrace(function: Function, rewrites: dict[Expr, Rewrite]) -> Function:
    def rewritten(*args: Any) -> list[Any]:
        values = Values(zip(function.inputs, args))
        values.update({x: rewrite(values).astype(x.aval.dtype) for x, rewrite in rewrites.items() if not x.call})
        for call in function.calls:
            values.run(call)
            for result in filter(rewrites.__contains__, call.results):
                with call.context():
                    values[result] = rewrites[result](values).astype(result.aval.dtype)
        return [values[x] for x in function.outputs]

    return retrace(rewritten, function.avals) if rewrites else function


def _uncast(x: Expr) -> Expr:
    while is_cast(x):
        x = x.operands[0]
    return x


def _source(x: Expr) -> tuple[Expr, list[int | None]]:
    """Looks through casts, broadcasts and unit axes. Also returns, for each axis of `x`, the source's axis."""
    axes: list[int | None] = [i if n > 1 else None for i, n in enumerate(x.shape)]
    while (x := _uncast(x)).op in ("broadcast_in_dim", "reshape", "squeeze"):
        inner = x.operands[0]
        long = [i for i, n in enumerate(inner.shape) if n > 1]
        if x.op == "broadcast_in_dim":
            moved = {x.params["broadcast_dimensions"][i]: i for i in long}
        elif [n for n in x.shape if n > 1] == [inner.shape[i] for i in long] and not x.params.get("dimensions"):
            moved = dict(zip((i for i, n in enumerate(x.shape) if n > 1), long))
        else:
            break
        x, axes = inner, [None if axis is None else moved.get(axis) for axis in axes]
    return x, axes


def _either_order(x: Expr, op: str) -> Iterator[tuple[Expr, Expr]]:
    if x.op == op:
        a, b = x.operands
        yield from ((a, b), (b, a))


def _silu(y: Expr) -> Rewrite | None:
    """That of a product, whose rounding is larger than the tail that the short form drops."""
    for x, gate in _either_order(y, "mul"):
        if gate.op == "logistic" and gate.operands[0] is x and _is_products(x):
            return lambda values: silu(values[x])
    return None


def _softplus(y: Expr) -> Rewrite | None:
    if library_function(y) == "logaddexp" and len(y.operands) == 2:
        for x, zero in (y.operands, y.operands[::-1]):
            if zero.constant == 0 and x.shape == y.shape and x.constant is None:
                return lambda values: softplus(values[x])
    odds = y.operands[0] if y.op == "log1p" else _above_one(y.operands[0]) if y.op == "log" else None
    return (lambda values: softplus(values[odds.operands[0]])) if odds and odds.op == "exp" else None


def _sigmoid(y: Expr) -> Rewrite | None:
    """`a / (1 + exp(x))`, whose exponential overflows where the quotient only vanishes."""
    is_inverse = y.op == "integer_pow" and y.params["y"] == -1
    odds = _above_one(y.operands[-1]) if y.op == "div" or is_inverse else None
    if not odds or odds.op != "exp":
        return None
    a, [x] = y.operands[0], odds.operands
    if a.op == "exp" and a.operands[0] is x:
        return lambda values: jax.lax.logistic(values[x])
    return lambda values: jax.lax.logistic(-values[x]) * (1 if is_inverse else values[a])


def _above_one(total: Expr) -> Expr | None:
    """The `x` in `1 + x`."""
    return next((x for x, one in _either_order(total, "add") if one.constant == 1 and x.shape == total.shape), None)


def _is_products(x: Expr) -> bool:
    return x.op == "dot_general" or (x.op == "add" and all(y.op == "dot_general" for y in x.operands))


class _Statistic(NamedTuple):
    """`factor * sum(of, axis)`, with each axis of the spelled value mapped to the axis of `of` that it follows."""

    of: Expr
    axis: int
    factor: float
    axes: list[int | None]

    def through(self, axes: list[int | None]) -> "_Statistic":
        return self._replace(axes=[None if axis is None else self.axes[axis] for axis in axes])

    @property
    def is_aligned(self) -> bool:
        """Whether it broadcasts against `of` as a reduction with keepdims does."""
        return self.axes == [i if i != self.axis and n > 1 else None for i, n in enumerate(self.of.shape)]

    @property
    def is_mean(self) -> bool:
        return bool(np.isclose(self.factor * self.of.shape[self.axis], 1, rtol=1e-6))


def _row_sum(x: Expr, nesting: int = 0) -> _Statistic | None:
    if nesting > _MAX_NESTING:
        return None
    x, axes = _source(x)
    if x.op == "reduce_sum" and len(x.params["axes"]) == 1:
        [of], [axis] = x.operands, x.params["axes"]
        return _Statistic(_uncast(of), axis, 1.0, [i for i in range(len(of.shape)) if i != axis]).through(axes)
    scalings = [(a, float(b.constant)) for a, b in _either_order(x, "mul") if b.constant is not None]
    if x.op == "div" and x.operands[1].constant:
        scalings = [(x.operands[0], 1 / float(x.operands[1].constant))]
    for inner, factor in scalings:
        if inner.shape == x.shape and (found := _row_sum(inner, nesting + 1)):
            return found._replace(factor=found.factor * factor).through(axes)
    return None


def _square_root(x: Expr) -> Expr | None:
    """What `x` is the square of."""
    x = _uncast(x)
    if x.op == "square" or (x.op == "integer_pow" and x.params["y"] == 2) or (x.op == "pow" and _exponent(x) == 2):
        return _uncast(x.operands[0])
    if x.op == "mul" and _uncast(x.operands[0]) is _uncast(x.operands[1]):
        return _uncast(x.operands[0])
    return None


def _exponent(x: Expr) -> float | None:
    if x.op == "pow" and x.operands[1].constant is not None:
        return float(x.operands[1].constant)
    return {"rsqrt": -0.5, "sqrt": 0.5}.get(x.op or "")


def _uncentered(x: Expr, axis: int) -> Expr | None:
    """The `y` in `x = y - mean(y, axis)`."""
    if x.op == "sub" and (mean := _row_sum(x.operands[1])) and mean.of is _uncast(x.operands[0]):
        return mean.of if mean.axis == axis and mean.is_mean and mean.is_aligned else None
    return None


def _second_moment(x: Expr, nesting: int = 0) -> tuple[_Statistic, bool] | None:
    """Matches a sum of squares of `of`, and says whether `of` is centered first."""
    if nesting > _MAX_NESTING:
        return None
    if (squares := _row_sum(x)) and (root := _square_root(squares.of)) and squares.factor > 0:
        original = _uncentered(root, squares.axis)
        return squares._replace(of=original or root), original is not None
    x, axes = _source(x)
    for inner, zero in _either_order(x, "max"):
        if zero.constant == 0 and (found := _second_moment(inner, nesting + 1)):
            return found[0].through(axes), found[1]
    if (
        x.op == "sub"
        and (found := _second_moment(x.operands[0], nesting + 1))
        and (root := _square_root(x.operands[1]))
    ):
        squares, mean = found[0], _row_sum(root)  # mean(x * x) - mean(x) ** 2
        if mean and mean.is_mean and squares.is_mean and mean._replace(factor=squares.factor) == squares:
            return squares.through(axes), True
    return None


def _normalized(x: Expr, divisor: Expr, exponent: float) -> Rewrite | None:
    """Matches `x * divisor`, or `x / divisor`, where the divisor is `(second moment + eps) ** exponent`."""
    root, axes = _source(divisor)
    if (root.op == "div" and root.operands[0].constant == 1) or (root.op == "integer_pow" and root.params["y"] == -1):
        root, exponent = _uncast(root.operands[-1]), -exponent
    if _exponent(root) != exponent:
        return None
    total, inner_axes = _source(root.operands[0])
    terms = [(a, float(b.constant)) for a, b in _either_order(total, "add") if b.constant is not None]
    moment, eps = terms[0] if terms else (total, 0.0)
    if eps < 0 or not (found := _second_moment(moment)):
        return None
    squares, is_centered = found
    x, axis = _uncast(x), squares.axis
    measured = _uncentered(x, axis) if is_centered else x
    if squares.of is not measured or not squares.through(inner_axes).through(axes).is_aligned:
        return None
    gain = squares.factor * squares.of.shape[axis]
    if squares.is_mean:
        return lambda values: normalize(values[x], axis, eps)
    return lambda values: normalize(values[x], axis, eps / gain) * gain**-0.5


def _normalization(y: Expr) -> Rewrite | None:
    exponent = 0.5 if y.op == "div" else -0.5
    for x, factor in [y.operands] if y.op == "div" else _either_order(y, "mul"):
        if x.shape == y.shape and (found := _normalized(x, factor, exponent)):
            return found
        # The gain may be applied first, to either factor.
        regrouped = [(inner, factor, gain) for inner, gain in _either_order(_uncast(x), "mul")]
        regrouped += [(x, r, gain) for r, gain in _either_order(_uncast(factor), "mul") if y.op == "mul"]
        for inner, r, gain in regrouped:
            if inner.shape == y.shape and (plain := _normalized(inner, r, exponent)):
                return _times(plain, gain)
    return None


def _times(rewrite: Rewrite, gain: Expr) -> Rewrite:
    return lambda values: rewrite(values) * values[gain]


def _softmax(y: Expr) -> Rewrite | None:
    if y.op != "div" or (weights := _uncast(y.operands[0])).op != "exp":
        return None
    total = _row_sum(y.operands[1])
    if not total or total.factor != 1 or not total.is_aligned:
        return None
    logits = weights.operands[0]
    if logits.op == "sub" and logits.operands[0].shape == logits.shape:
        shift = logits.operands[1]
        if not shift.shape or _source(shift)[1][total.axis] is None:
            logits = logits.operands[0]
    if total.of is not weights and not _skips_only_masked(total.of, weights, logits):
        return None
    return lambda values: softmax(values[logits], total.axis)


def _skips_only_masked(terms: Expr, weights: Expr, logits: Expr) -> bool:
    """Matches `softmax(x, where=m)`, which adds up `where(m, weights, 0)` for the logits `where(m, x, -inf)`."""
    if terms.op != "select_n" or logits.op != "select_n" or len(terms.operands) != 3:
        return False
    (counted, zero, kept), (visible, fill, *_) = terms.operands, logits.operands
    is_same_mask = _source(counted) == _source(visible)
    return is_same_mask and zero.constant == 0 and _uncast(kept) is weights and fill.constant == -np.inf


def _patches(y: Expr) -> Rewrite | None:
    """A convolution whose windows tile the image is one product."""
    if y.op != "conv_general_dilated":
        return None
    p, (image, filters) = y.params, y.operands
    image_axes, filter_axes, out_axes = p["dimension_numbers"]
    window = [filters.shape[i] for i in filter_axes[2:]]
    grid = [y.shape[i] for i in out_axes[2:]]
    ones = (*p["lhs_dilation"], *p["rhs_dilation"], p["feature_group_count"], p["batch_group_count"])
    if set(ones) != {1} or np.any(p["padding"]) or list(p["window_strides"]) != window:
        return None

    def product(values: Values) -> Any:
        x, w = values[image].transpose(image_axes), values[filters]
        x = jax.lax.slice(x, [0] * x.ndim, [*x.shape[:2], *(n * size for n, size in zip(grid, window))])
        x = x.reshape(*x.shape[:2], *(n for pair in zip(grid, window) for n in pair))
        # Each patch is flattened in the order of the filters' own axes, which then need no rearranging.
        inside = dict(zip(filter_axes[1:], range(1, x.ndim, 2)))
        x = x.transpose(0, *range(2, x.ndim, 2), *(inside[i] for i in sorted(inside)))
        w = jnp.moveaxis(w, filter_axes[0], -1).reshape(-1, w.shape[filter_axes[0]])
        out = jnp.moveaxis(jnp.matmul(x.reshape(x.shape[0], *grid, -1), w, precision=p["precision"]), -1, 1)
        return out.transpose(np.argsort(out_axes).tolist())

    return product
