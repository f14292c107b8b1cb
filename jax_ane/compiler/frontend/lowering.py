"""From JAX primitives to the typed graph, one rule each."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ane.compiler.frontend.function import DERIVATIVE_RULES, Call, Expr, Function, flatten
from jax_ane.compiler.ir.graph import Graph, Node, UnsupportedError
from jax_ane.compiler.ir.view import View, concatenate, contract

HALF_MAX = 65504.0

# A rule takes the operands as views, and the primitive's parameters and the chip's `max_extent` by keyword.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(primitives, fn))
        return fn

    return register


def lower(function: Function, graph: Graph, max_extent: int) -> list[Node]:
    """Returns the function's outputs. Input i is the node `input` with attribute i."""
    require_support(function.calls)
    views = {x: View.of(graph, graph.node("input", (), x.shape, i)) for i, x in enumerate(function.inputs)}

    def view(x: Expr) -> View:
        return views[x] if x.constant is None else View.of(graph, graph.constant(x.constant), x.shape)

    for call in function.calls:
        results = RULES[call.op](*map(view, call.operands), **call.params, max_extent=max_extent)
        views.update(zip(call.results, [results] if isinstance(results, View) else results))
    return [view(x).dense() for x in function.outputs]


def obstacle(call: Call) -> str | None:
    """Why the device cannot run this call, if it cannot."""
    if call.op in DERIVATIVE_RULES:
        inner, consts = flatten(call.params[DERIVATIVE_RULES[call.op]], DERIVATIVE_RULES)
        reasons = (f"{c.op}: {reason}" for c in inner.calls if (reason := obstacle(c)))
        return "it closes over arrays" if consts else next(reasons, None)
    if call.op not in RULES:
        return "the engine has no such operation"
    constants = [float(x.constant) for x in call.operands if x.constant is not None and x.is_float]
    for x in (*call.operands, *call.results):
        if x.constant is None and not (x.is_float or x.aval.dtype == jnp.bool_):
            return f"the engine has no {x.aval.dtype} arithmetic"
        if 0 in x.shape:
            return "an empty array"
    limit = math.inf if call.op in ("div", "mul") else HALF_MAX
    if too_large := [c for c in constants if not abs(c) < limit]:
        return f"the constant {too_large[0]:g} is outside float16's range"
    if call.op == "pow" and (call.operands[1].constant is None or float(call.operands[1].constant) % 0.5):
        return "the exponent must be a constant multiple of 1/2"
    return None


def require_support(calls: Iterable[Call]) -> None:
    problems = dict.fromkeys(f"\n  {c.op} at {c.location}: {reason}" for c in calls if (reason := obstacle(c)))
    if problems:
        raise UnsupportedError("".join(problems))


def _elementwise(op: str, x: View, *others: View, **_: Any) -> View:
    return x.apply(op, *others)


_SAME_NAME = ("add", "erf", "erfc", "exp", "log", "mul", "rsqrt", "sqrt", "sub", "tanh")
_RENAMED = {"ane_to_int8": "to_int8", "add_any": "add", "logistic": "sigmoid", "max": "maximum", "min": "minimum"}
_RENAMED |= {"and": "mul", "or": "maximum", "xor": "not_equal"}
_RENAMED |= {"eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal", "lt": "less", "le": "less_equal"}
RULES |= {name: partial(_elementwise, _RENAMED.get(name, name)) for name in (*_SAME_NAME, *_RENAMED)}

RULES |= {
    "abs": lambda x, **_: x.apply("maximum", x.apply("mul", -1)),
    "clamp": lambda low, x, high, **_: x.apply("maximum", low).apply("minimum", high),
    "exp2": lambda x, **_: x.apply("mul", math.log(2)).apply("exp"),
    # The device only ever sees finite values.
    "is_finite": lambda x, **_: x.full(1, x.shape),
    "neg": lambda x, **_: x.apply("mul", -1),
    "not": lambda x, **_: x.full(1).apply("sub", x),
    "one_minus_square": lambda x, **_: x.apply("add", 1).apply("mul", x.full(1).apply("sub", x)),
    "select_n": lambda which, no, yes, **_: which.apply("select", yes, no),
    "sign": lambda x, **_: x.apply("greater", 0).apply("sub", x.apply("less", 0)),
    "square": lambda x, **_: x.apply("mul", x),  # C21
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
}


@rule("copy", "name", "reduce_precision", "stop_gradient")
def _identity(x: View, **_: Any) -> View:
    return x


@rule("convert_element_type")
def _convert(x: View, new_dtype: Any, **_: Any) -> View:
    return x.apply("not_equal", 0) if new_dtype == jnp.bool_ else x


@rule("div")
def _divide(x: View, y: View, **_: Any) -> View:
    if y.constant:
        return x.apply("mul", y.full(1 / y.constant, y.shape))
    return x.apply("real_div", y)


@rule("integer_pow")
def _integer_power(x: View, y: int, **_: Any) -> View:
    if y < 0:
        return _integer_power(x.full(1).apply("real_div", x), -y)
    if y < 2:
        return x if y else x.full(1, x.shape)
    half = _integer_power(x, y // 2)
    return half.apply("mul", half).apply("mul", x) if y % 2 else half.apply("mul", half)


@rule("pow")
def _power(x: View, y: View, **_: Any) -> View:
    exponent = y.node.attribute
    if exponent % 1:
        x, exponent = x.apply("sqrt" if exponent > 0 else "rsqrt"), abs(2 * exponent)
    return _integer_power(x, int(exponent))


@rule("dot_general")
def _dot_general(a: View, b: View, dimension_numbers: tuple, max_extent: int, **_: Any) -> View:
    return contract(a, b, dimension_numbers, max_extent)


def _reduce(op: str, x: View, axes: Sequence[int], **_: Any) -> View:
    return _squeeze(x.reduce(op, axes), axes)


RULES |= {op: partial(_reduce, op) for op in ("reduce_max", "reduce_min", "reduce_sum")}
RULES |= {"reduce_or": RULES["reduce_max"], "reduce_and": RULES["reduce_min"]}


@rule("ane_softmax")
def _softmax(x: View, axis: int, max_extent: int, **_: Any) -> View:
    if x.shape[axis] > max_extent:
        weights = x.apply("sub", x.reduce("reduce_max", [axis])).apply("exp")
        return weights.apply("real_div", weights.reduce("reduce_sum", [axis]))
    order = x.along(axis, -1)
    node = x.dense(order, [axis])
    return View(x.graph, x.graph.node("softmax", [node], node.shape), x.shape, order)


@rule("ane_normalize")
def _normalize(x: View, axis: int, eps: float, **_: Any) -> list[View]:
    node, attribute = x.dense(x.order, [axis]), (x.order.index(axis), eps)
    reduced = x.reduce("reduce_sum", [axis])
    return [
        View(x.graph, x.graph.node("normalize", [node], node.shape, attribute), x.shape, x.order),
        View(x.graph, x.graph.node("inverse_rms", [node], reduced.node.shape, attribute), reduced.shape, x.order),
    ]


@rule("broadcast_in_dim")
def _broadcast(x: View, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> View:
    return x.embed(shape, dict(enumerate(broadcast_dimensions)))


@rule("reshape")
def _reshape(x: View, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> View:
    return (x.transpose(dimensions) if dimensions else x).reshape(new_sizes)


@rule("squeeze")
def _squeeze(x: View, dimensions: Sequence[int], **_: Any) -> View:
    return x.reshape([n for i, n in enumerate(x.shape) if i not in dimensions])


def _replace_axes(x: View, start: int, stop: int, *sizes: int) -> tuple[int, ...]:
    return (*x.shape[:start], *sizes, *x.shape[stop:])


@rule("slice")
def _slice(x: View, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any, **_: Any) -> View:
    for axis, (start, stop, stride) in enumerate(zip(start_indices, limit_indices, strides or [1] * len(x.shape))):
        x = x.slice(axis, start, stop)
        if stride > 1:
            count = -(-x.shape[axis] // stride)
            x = _extend(x, axis, 0, count * stride - x.shape[axis], x.full(0))
            firsts = x.reshape(_replace_axes(x, axis, axis + 1, count, stride)).slice(axis + 1, 0, 1)
            x = _squeeze(firsts, [axis + 1])
    return x


def _extend(x: View, axis: int, before: int, after: int, fill: View) -> View:
    if before > 0 or after > 0:
        low, high = (fill.embed(_replace_axes(x, axis, axis + 1, max(n, 0)), {}) for n in (before, after))
        x = concatenate([low, x, high], axis)
    return x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))


@rule("pad")
def _pad(x: View, fill: View, padding_config: Sequence[tuple[int, int, int]], **_: Any) -> View:
    for axis, (before, after, between) in enumerate(padding_config):
        if between:
            count = x.shape[axis]
            spaced = _extend(x.reshape(_replace_axes(x, axis, axis + 1, count, 1)), axis + 1, 0, between, fill)
            x = spaced.reshape(_replace_axes(x, axis, axis + 1, count * (between + 1)))
        x = _extend(x, axis, before, after - between, fill)
    return x


@rule("concatenate")
def _concatenate(*parts: View, dimension: int, **_: Any) -> View:
    return concatenate(parts, dimension)


@rule("stack")
def _stack(*parts: View, axis: int, **_: Any) -> View:
    return concatenate([x.reshape(_replace_axes(x, axis, axis, 1)) for x in parts], axis)


@rule("split")
def _split(x: View, sizes: Sequence[int], axis: int, **_: Any) -> list[View]:
    stops = list(accumulate(map(int, sizes)))
    return [x.slice(axis, start, stop) for start, stop in zip([0, *stops], stops)]


@rule("unstack")
def _unstack(x: View, axis: int, **_: Any) -> list[View]:
    return [_squeeze(x.slice(axis, i, i + 1), [axis]) for i in range(x.shape[axis])]


@rule("tile")
def _tile(x: View, reps: Sequence[int], **_: Any) -> View:
    spread = x.embed([n for pair in zip(reps, x.shape) for n in pair], {i: 2 * i + 1 for i in range(len(reps))})
    return spread.reshape(np.multiply(reps, x.shape).tolist())
