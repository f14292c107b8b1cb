"""Operations along axes: sums, extremes, running sums, softmax and normalization."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.node import Cost, Node, Op
from jax_ane.compiler.ir.types import DType, Shape, Type, require
from jax_ane.compiler.lowering import Operand, rule
from jax_ane.compiler.ops.arithmetic import MAXIMUM, MINIMUM, RSQRT
from jax_ane.compiler.ops.emission import Emitter
from jax_ane.compiler.ops.layout import extend
from jax_ane.compiler.ops.leaves import constant
from jax_ane.compiler.ops.tiling import Box, Tiles, tile_by_tile
from jax_ane.compiler.ops.view import View

MAX_REDUCTION_ROWS = 8192  # C31: the longest that any axis but the last may be. passes/precedent.py splits longer ones.
SUM_LIMIT = 1 << 15  # C13: on some chips a larger sum overflows.
_LONGEST_CUMSUM = 128  # Each doubling of the length costs three passes over the array.

# Reduces the tiles that lie along the reduced axes, and joins their results.
Join = Callable[[Tiles, Node, list[Node]], Node]


def _reduced(shape: Shape, axes: Shape) -> Shape:
    require(all(0 <= axis < len(shape) for axis in axes), f"there are no axes {axes}")
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def _along(tiles: Tiles, x: Node, reduction: Node, box: Box) -> list[Node]:
    """The tiles of `x` that go into this part of the reduction."""
    kept = lambda origin: [start for axis, start in enumerate(origin) if axis not in reduction.attribute]
    return [tile for origin, tile in tiles.of[x].items() if kept(origin) == kept(box.origin)]


def _reduction(name: str, kind: growth.Growth | None, join: Join, *primitives: str) -> Op:
    """An operation that keeps the reduced axes, with size one."""

    def infer(axes: Shape, x: Type) -> Type:
        return Type(x.dtype if isinstance(kind, growth.Extremum) else DType.F16, _reduced(x.shape, axes))

    def fold(axes: Shape, x: Node) -> Node | None:
        long_axes = tuple(axis for axis in axes if x.shape[axis] > 1)
        return x if not long_axes else op(x, attribute=long_axes) if long_axes != axes else None

    def tile(tiles: Tiles, node: Node, box: Box) -> Node:
        return join(tiles, node, _along(tiles, node.operands[0], node, box))

    def emit(emitter: Emitter, node: Node) -> Any:
        [x] = node.operands
        are_alike = lambda i, j: (i in node.attribute) == (j in node.attribute)
        groups = emitter.group(x.shape, are_alike, MAX_REDUCTION_ROWS)
        axes = [i for i, group in enumerate(groups) if group and group[0] in node.attribute]
        return emitter.op(name, x=emitter.grouped(x, groups), axes=axes, keep_dims=True)

    rule(*primitives)(lambda x, axes, **_: x.reduce(name, axes).squeeze(axes))
    op = Op(name, infer, kind, tile, emit, fold=fold, cost=Cost(is_heavy=True))
    return op


def _joined_by(op: Op) -> Join:
    return lambda _, node, along: reduce(op, map(node.like, along))


def _join_sums(tiles: Tiles, node: Node, along: list[Node]) -> Node:
    return tiles.add_up(node, [node.like(x) for x in along])


def _join_means(_: Tiles, node: Node, along: list[Node]) -> Node:
    if len(along) == 1:
        return node.like(*along)
    count = sum(x.size for x in along)
    return reduce(Node.__add__, (node.like(x) * (x.size / count) for x in along))


REDUCE_SUM = _reduction("reduce_sum", growth.Total(), _join_sums, "reduce_sum")
REDUCE_MEAN = _reduction("reduce_mean", None, _join_means)
REDUCE_MAX = _reduction("reduce_max", growth.Extremum(), _joined_by(MAXIMUM), "reduce_max", "reduce_or")
REDUCE_MIN = _reduction("reduce_min", growth.Extremum(), _joined_by(MINIMUM), "reduce_min", "reduce_and")


def _tile_scaled_sum(tiles: Tiles, node: Node, box: Box) -> Node:
    x, factor = node.operands[0], tiles.at(node.operands[1], ())
    total = lambda x: REDUCE_SUM(x, attribute=node.attribute)
    fits = lambda part: 2 * part.size <= SUM_LIMIT * math.prod(box.shape)
    terms = [total(part) * factor if fits(part) else total(part * factor) for part in _along(tiles, x, node, box)]
    return tiles.add_up(node, terms)


# `reduce_sum(x * factor)`, for elements below two and a scalar factor. A tile's own sum seldom overflows, so it takes
# the factor afterwards, which saves a pass.
SCALED_SUM = Op(
    "scaled_sum",
    lambda axes, x, factor: Type(DType.F16, _reduced(x.shape, axes)),
    None,
    _tile_scaled_sum,
    cost=Cost(is_heavy=True),
)


def all_axes(x: Node) -> Shape:
    return tuple(range(len(x.shape)))


def magnitude(x: Node, axes: Iterable[int]) -> Node:
    """The largest absolute value, without `abs`, which nobody has reported from the engine."""
    axes = tuple(axes)
    return MAXIMUM(REDUCE_MAX(x, attribute=axes), -REDUCE_MIN(x, attribute=axes))


def _too_long_to_add_up(x: Operand, axis: int, **_: Any) -> str | None:
    return f"it runs over more than {_LONGEST_CUMSUM} elements" if x.shape[axis] > _LONGEST_CUMSUM else None


@rule("cumsum", objection=_too_long_to_add_up)
def _running_sum(x: View, axis: int, reverse: bool, **_: Any) -> View:
    """Each step adds the sums that lie twice as far away as the last step's."""
    distance = 1
    while distance < x.shape[axis]:
        shift = -distance if reverse else distance
        x += extend(x, axis, shift, -shift, x.full(0))
        distance *= 2
    return x


def _emit_softmax(emitter: Emitter, node: Node) -> Any:
    last = len(node.shape) - 1
    groups = emitter.group(node.shape, lambda _, axis: axis < last, MAX_REDUCTION_ROWS)
    return emitter.op("softmax", x=emitter.grouped(node.operands[0], groups), axis=-1)


# Along the last axis, which is never cut.
SOFTMAX = Op(
    "softmax",
    lambda _, x: Type(DType.F16, x.shape),
    growth.Distribution(),
    tile_by_tile,
    _emit_softmax,
    cost=Cost(is_heavy=True),
)


@rule("ane_softmax")
def _softmax(x: View, axis: int, max_extent: int, **_: Any) -> View:
    if x.shape[axis] > max_extent:
        weights = (x - x.reduce("reduce_max", [axis])).apply("exp")
        return weights / weights.reduce("reduce_sum", [axis])
    order = x.order_with_last(axis)
    return View(SOFTMAX(x.dense(order, [axis])), x.shape, order)


def _by_peak(axes: Shape, x: Node, root_eps: Node) -> tuple[Node, Node, Node]:
    """Each row's peak, the rows divided by it, and their mean squares. So nothing above one is squared."""
    peak = MAXIMUM(magnitude(x, axes), root_eps)
    unit = x / peak
    return peak, unit, REDUCE_MEAN(unit * unit, attribute=axes)


def _normalize(axes: Shape, x: Node, root_eps: Node) -> Node:
    """`x * rsqrt(mean(x * x, axes) + root_eps**2)`."""
    peak, unit, mean_square = _by_peak(axes, x, root_eps)
    floor = root_eps / peak
    return unit * RSQRT(mean_square + floor * floor)


def _inverse_rms(axes: Shape, x: Node, root_eps: Node, factor: Node, scaled_root_eps: Node) -> Node:
    """`rsqrt(mean((x * factor)**2, axes) + scaled_root_eps**2)`. Its passes over `x` are those of `_normalize`."""
    peak, _, mean_square = _by_peak(axes, x, root_eps)
    scaled_peak = MAXIMUM(peak * factor, scaled_root_eps)
    ratio, floor = peak * factor / scaled_peak, scaled_root_eps / scaled_peak
    return RSQRT(mean_square * ratio * ratio + floor * floor) / scaled_peak


NORMALIZE = Op(
    "normalize",
    lambda axes, x, root_eps: Type(DType.F16, x.shape),
    growth.Normalization(gives_factor=False),
    expand=_normalize,
)
INVERSE_RMS = Op(
    "inverse_rms",
    lambda axes, x, *_: Type(DType.F16, _reduced(x.shape, axes)),
    growth.Normalization(gives_factor=True),
    expand=_inverse_rms,
)


@rule("ane_normalize")
def _rms_norm(x: View, axes: Shape, eps: float, **_: Any) -> Sequence[View]:
    operands, stored_axes = (x.dense(x.order, axes), constant(math.sqrt(eps))), tuple(sorted(map(x.order.index, axes)))
    return [
        View(NORMALIZE(*operands, attribute=stored_axes), x.shape, x.order),
        View(INVERSE_RMS(*operands, attribute=stored_axes), _reduced(x.shape, axes), x.order),
    ]
