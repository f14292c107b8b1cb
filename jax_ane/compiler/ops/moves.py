"""Operations that rearrange elements. The functions at the end make them, and cancel those that undo each other."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.graph import Phase, UnsupportedError
from jax_ane.compiler.ir.node import Node, Op
from jax_ane.compiler.ir.types import (
    MAX_RANK,
    DType,
    Shape,
    Type,
    broadcast_shape,
    common_dtype,
    require,
    reshape_groups,
)
from jax_ane.compiler.ops.emission import Emitter, merged
from jax_ane.compiler.ops.leaves import ZEROS, zeros
from jax_ane.compiler.ops.tiling import Box, Tiles, tile_by_tile
from jax_ane.native import ROW_MULTIPLE

_MAX_BRANCHES = 8  # C22
_MAX_REGROUPED = 256  # The most tiles whose elements one reshape may regroup. Each takes a few operations.


def _infer_reshape(shape: Shape, x: Type) -> Type:
    require(math.prod(shape) == x.size, f"{shape} holds another number of elements")
    return Type(x.dtype, shape)


def _fold_reshape(shape: Shape, x: Node) -> Node | None:
    if x.shape == shape:
        return x
    if x.op is RESHAPE:
        return reshape(x.base, shape)
    if x.op is ZEROS:
        return zeros(shape)
    if x.op.name == "to_int8":  # The rounding must stay next to the product that reads it.
        return x.like(reshape(x.operands[0], shape))
    return None


def _tile_reshape(tiles: Tiles, node: Node, box: Box) -> Node:
    [x] = node.operands
    source, changed = Box((0,) * len(x.shape), x.shape), []
    for old, new in reshape_groups(x.shape, node.shape):
        if len(old) == len(new) == 1:
            source = source.along(old[0], box.origin[new[0]], box.shape[new[0]])
        elif max(*(x.shape[axis] for axis in old), *(node.shape[axis] for axis in new)) > tiles.max_extent:
            changed.append((old, new))
    if not changed:
        return reshape(_window(tiles, x, source), box.shape)
    (old, new), *others = changed
    if others or math.prod(x.shape[axis] for axis in old) > _MAX_REGROUPED * tiles.max_extent:
        problem = f"it regroups too much along axes longer than the limit of {tiles.max_extent}"
        raise UnsupportedError(f"\n  reshape from shape {x.shape} to {node.shape}: {problem}")

    def piece(box: Box) -> Node:
        """Halves the box until the group's axes hold one run of elements, which fits on one axis."""
        first = next((axis for axis in new if box.shape[axis] > 1), new[-1])
        length, start = math.prod(box.shape[axis] for axis in new), box.origin[first]
        if length > tiles.max_extent or any(box.shape[axis] < node.shape[axis] for axis in new if axis > first):
            half = box.shape[first] // 2
            halves = box.along(first, start, half), box.along(first, start + half, box.shape[first] - half)
            return join([piece(part) for part in halves], first)
        low = sum(box.origin[axis] * math.prod(node.shape[axis + 1 : new[-1] + 1]) for axis in new)
        flat = lambda run: (*run.shape[: old[0]], math.prod(run.shape[axis] for axis in old), *run.shape[old[-1] + 1 :])
        runs = [reshape(_window(tiles, x, run), flat(run)) for run in _runs(source, old, low, low + length)]
        return reshape(join(runs, old[0]), box.shape)

    return piece(box)


def _runs(whole: Box, axes: Sequence[int], low: int, high: int) -> Iterator[Box]:
    """The boxes that hold the elements from `low` up to `high`, counted over these neighbouring axes."""
    axis, *later = axes
    stride = math.prod(whole.shape[i] for i in later)
    while low < high:
        index, inside = divmod(low, stride)
        if rows := 0 if inside else (high - low) // stride:
            yield whole.along(axis, index, rows)
        else:
            yield from _runs(whole.along(axis, index, 1), later, inside, min(high - index * stride, stride))
        low = (index + max(rows, 1)) * stride


def _window(tiles: Tiles, x: Node, box: Box, corner: Shape = ()) -> Node:
    """Any part of `x` that is no larger than a tile, from the tiles that it meets."""
    if (axis := len(corner)) < len(x.shape):
        parts = ((start, box.within(axis, start, length)) for start, length in tiles.cuts(x.shape[axis]))
        return join([_window(tiles, x, part, (*corner, start)) for start, part in parts if part], axis)
    tile, last = tiles.of[x][corner], axis - 1
    if axis < 2 or not box.origin[last]:
        return cut(tile, *box)
    return narrow(cut(tile, *box.along(last, 0, tile.shape[last])), last, box.origin[last], box.shape[last])


RESHAPE = Op("reshape", _infer_reshape, growth.Moved(), _tile_reshape, fold=_fold_reshape, keeps_order=True)


def _infer_transpose(order: Shape, x: Type) -> Type:
    require(sorted(order) == list(range(len(x.shape))), f"{order} is no permutation of the axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order))


def _tile_transpose(tiles: Tiles, node: Node, box: Box) -> Node:
    origin = [box.origin[node.attribute.index(axis)] for axis in range(len(box.origin))]
    return node.like(tiles.at(node.operands[0], origin))


def _emit_transpose(emitter: Emitter, node: Node) -> Any:
    [x] = node.operands
    order = [axis for axis in node.attribute if x.shape[axis] > 1 or axis == len(x.shape) - 1]
    groups = emitter.group(x.shape, lambda i, j: order.index(j) == order.index(i) + 1)
    perm = sorted(range(len(groups)), key=lambda i: order.index(groups[i][0]) if groups[i] else -1)
    return emitter.op("transpose", x=emitter.grouped(x, groups), perm=perm)


TRANSPOSE = Op("transpose", _infer_transpose, growth.Moved(), _tile_transpose, _emit_transpose)


def _infer_slice(box: Box, x: Type) -> Type:
    is_inside = all(0 <= start <= n - length for start, length, n in zip(*box, x.shape))
    require(is_inside and len(box.origin) == len(box.shape) == len(x.shape), f"{box} does not lie inside")
    return Type(x.dtype, box.shape)


def _tile_slice(tiles: Tiles, node: Node, box: Box) -> Node:
    origin = tuple(map(operator.add, node.attribute.origin, box.origin))
    return _window(tiles, node.operands[0], Box(origin, box.shape))


def _emit_slice(emitter: Emitter, node: Node) -> Any:
    [x] = node.operands
    is_whole = [old == new for old, new in zip(x.shape, node.shape)]
    # An axis that is cut may take in whole ones after it, but never the last (C12).
    groups = emitter.group(x.shape, lambda i, j: is_whole[j] and (j < len(x.shape) - 1 or all(is_whole[: i + 1])))
    begin = [node.attribute.origin[g[0]] * math.prod(x.shape[axis] for axis in g[1:]) if g else 0 for g in groups]
    if begin[-1]:  # Only a vector is cut there, and it goes on the channel axis (C12).
        value = emitter.shaped(x, (1, x.size, 1, 1))
        return emitter.op("slice_by_size", x=value, begin=[0, begin[-1], 0, 0], size=(1, node.size, 1, 1))
    return emitter.op("slice_by_size", x=emitter.grouped(x, groups), begin=begin, size=merged(node.shape, groups))


SLICE = Op("slice", _infer_slice, growth.Moved(), _tile_slice, _emit_slice)


def _infer_concat(_: None, *parts: Type) -> Type:
    require(len({x.shape[1:] for x in parts}) == 1 and bool(parts[0].shape), "the parts differ beyond the first axis")
    return Type(common_dtype(*parts), (sum(x.shape[0] for x in parts), *parts[0].shape[1:]))


def _tile_concat(tiles: Tiles, node: Node, box: Box) -> Node:
    starts = accumulate((x.shape[0] for x in node.operands), initial=0)
    parts = ((x, box.within(0, start, x.shape[0])) for x, start in zip(node.operands, starts))
    return concat([_window(tiles, x, part) for x, part in parts if part])


def _emit_concat(emitter: Emitter, node: Node) -> Any:
    groups = emitter.group_with_channels_first(node.shape)
    return emitter.op("concat", values=[emitter.grouped(x, groups) for x in node.operands], axis=1, interleave=False)


# Along the first axis, which becomes the engine's channel axis (C9).
CONCAT = Op("concat", _infer_concat, growth.Choice(), _tile_concat, _emit_concat)


def _emit_broadcast(emitter: Emitter, node: Node) -> Any:
    x, y = emitter.elementwise_operands(node)
    return emitter.op("add", x=x, y=y)


def _infer_broadcast(_: None, x: Type, zeros: Type) -> Type:
    return Type(DType.BOOL if x.dtype is DType.BOOL else DType.F16, broadcast_shape(x, zeros))


# Adds zeros that have the missing axes, since `tile` is only known to work for a few factors (C23).
BROADCAST = Op("broadcast", _infer_broadcast, growth.Moved(), tile_by_tile, _emit_broadcast)


# The identity, on a tensor that many blocks read a part of. The program keeps that tensor in DRAM, which leaves
# the room on chip to the blocks. Its attribute is the phase, so the two phases never share what they compute from it.
IN_MEMORY = Op(
    "in_memory", lambda _, x: x, None, tile_by_tile, lambda emitter, node: emitter.values[node.operands[0].base]
)


def in_memory(x: Node, phase: Phase) -> Node:
    return IN_MEMORY(x, attribute=phase)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return RESHAPE(x, attribute=tuple(shape))


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.op is TRANSPOSE:
        x, order = x.operands[0], [x.attribute[axis] for axis in order]
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    if long_axes == sorted(long_axes) or x.op is ZEROS:
        return reshape(x, [x.shape[axis] for axis in order])
    rank = sorted(long_axes).index
    runs = 1 + sum(rank(b) != rank(a) + 1 for a, b in pairwise(long_axes))  # Of axes that stay neighbours.
    return TRANSPOSE(x, attribute=tuple(order)) if runs <= MAX_RANK else _transpose_axis_by_axis(x, order)


def _transpose_axis_by_axis(x: Node, order: Sequence[int]) -> Node:
    present = list(range(len(order)))
    for position, axis in enumerate(order):
        step = [i for i in range(len(order)) if present[i] != axis]
        step.insert(position, present.index(axis))
        if step != sorted(step):
            x, present = TRANSPOSE(x, attribute=tuple(step)), [present[i] for i in step]
    return x


def cut(x: Node, origin: Sequence[int], shape: Sequence[int]) -> Node:
    if x.shape == tuple(shape):
        return x
    return zeros(shape) if x.op is ZEROS else SLICE(x, attribute=Box(tuple(origin), tuple(shape)))


def narrow(x: Node, axis: int, start: int, length: int) -> Node:
    """A slice along any one axis.

    No slice may start inside the last axis (C12). So that axis is split into runs of whole rows, and the runs are
    sliced. If there are no such runs, it is moved to the front and back again.
    """
    last, axis = len(x.shape) - 1, axis % len(x.shape)
    if axis < last or not start:
        return cut(x, *Box((0,) * len(x.shape), x.shape).along(axis, start, length))
    if (run := math.gcd(start, length, x.shape[last])) % ROW_MULTIPLE == 0:
        runs = reshape(x, (*x.shape[:last], x.shape[last] // run, run))
        return reshape(narrow(runs, last, start // run, length // run), (*x.shape[:last], length))
    return transpose(narrow(transpose(x, (last, *range(last))), 0, start, length), (*range(1, last + 1), 0))


def concat(parts: Sequence[Node]) -> Node:
    if len(parts) > _MAX_BRANCHES:
        return concat([concat(parts[i : i + _MAX_BRANCHES]) for i in range(0, len(parts), _MAX_BRANCHES)])
    return CONCAT(*parts) if len(parts) > 1 else parts[0]


def join(parts: Sequence[Node], axis: int) -> Node:
    """A concatenation along any axis."""
    if len(parts) == 1:
        return parts[0]
    order = [axis, *(i for i in range(len(parts[0].shape)) if i != axis)]
    return transpose(concat([transpose(x, order) for x in parts]), [order.index(i) for i in range(len(order))])


def unmoved(x: Node) -> Node:
    """The node whose elements `x` rearranges."""
    while isinstance(x.op.growth, growth.Moved):
        x = x.operands[0]
    return x
