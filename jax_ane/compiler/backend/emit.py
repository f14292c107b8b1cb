"""From the typed graph to MIL text. Axes are merged or added to give the engine rank 4, with N = 1 if possible (C2)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_ane.compiler.ir.graph import COMPARISONS, MAX_RANK, REDUCTIONS, Node, Shape, UnsupportedError, ancestors
from jax_ane.native import mil

Groups = list[list[int]]  # For each axis of a MIL tensor, the node's axes that it merges.


def emit(
    inputs: dict[Node, Shape], scalars: Sequence[Node], outputs: Sequence[tuple[Node, Shape]], max_extent: int
) -> str:
    """Inputs and outputs come with their slots' shapes, in binding order. Any scalars share one last input."""
    emitter = _Emitter(max_extent)
    builder = emitter.builder
    for i, (node, shape) in enumerate(inputs.items()):
        emitter.values[node] = builder.input(f"in{i:04}", (1, *shape))
    if scalars:
        table = builder.input(f"in{len(inputs):04}", (1, len(scalars), 1, 32))
        for i, node in enumerate(scalars):
            emitter.values[node] = builder.op("slice_by_size", x=table, begin=[0, i, 0, 0], size=[1, 1, 1, 1])
    for node in ancestors((node for node, _ in outputs), inputs):
        if node not in emitter.values and node.op not in ("constant", "reshape"):
            emitter.values[node] = emitter.compute(node)
    for i, (node, shape) in enumerate(outputs):
        value = emitter.shaped(node, (1, *shape))
        # An output must be computed (C17).
        builder.output(f"out{i:04}", builder.op("mul", x=value, y=1.0) if node in inputs else value)
    return builder.text()


def _merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


class _Emitter:
    def __init__(self, max_extent: int) -> None:
        self.builder, self.max_extent = mil.Builder(), max_extent
        self.values: dict[Node, Any] = {}
        self._reshaped: dict[tuple[Any, Shape], Any] = {}
        self._conditions: dict[Node, Any] = {}

    def shaped(self, node: Node, shape: Shape) -> Any:
        if node.op == "constant":
            return node.attribute
        value = self.values[node.base]
        if value.shape != shape and (value, shape) not in self._reshaped:
            self._reshaped[value, shape] = self.builder.op("reshape", x=value, shape=shape)
        return self._reshaped.get((value, shape), value)

    def _operand(self, node: Node, groups: Groups) -> Any:
        return self.shaped(node, _merged(node.shape, groups) if node.shape else (1,) * len(groups))

    def _group(self, shape: Shape, joins: Callable[[int, int], bool], first: Groups | None = None) -> Groups:
        """Merges neighbours that `joins` allows, from the front, and the last axis only if there is no other way."""
        groups = [[axis] for axis, n in enumerate(shape) if n > 1 or axis == len(shape) - 1]
        if first:
            groups = [group for group in groups if group not in first]
        for rank, spared in ((2 if first else 3, 1), (2 if first else 4, 0)):
            i = 0
            while len(groups) > rank and i + 1 < len(groups) - spared:
                both = groups[i] + groups[i + 1]
                if joins(groups[i][-1], groups[i + 1][0]) and _merged(shape, [both])[0] <= self.max_extent:
                    groups[i : i + 2] = [both]
                else:
                    i += 1
        if first:
            groups = [[], *first, *([] for _ in range(2 - len(groups))), *groups]
        if len(groups) > MAX_RANK:
            raise UnsupportedError(f"\n  an operation on shape {shape} needs more than the engine's {MAX_RANK} axes")
        return [*([] for _ in range(4 - len(groups))), *groups]

    def _group_alike(self, shape: Shape, kinds: Sequence[Any]) -> Groups:
        return self._group(shape, lambda i, j: kinds[i] == kinds[j])

    def compute(self, node: Node) -> Any:
        if node.op in REDUCTIONS:
            return self._reduce(node, *node.operands)
        return _RULES.get(node.op, _Emitter._elementwise)(self, node, *node.operands)

    def _elementwise(self, node: Node, *operands: Node) -> Any:
        broadcasts = list(zip(node.shape, *(x.shape for x in operands if x.shape)))
        groups = self._group_alike(node.shape, [[n == sizes[0] for n in sizes] for sizes in broadcasts])
        values = [self._operand(x, groups) for x in operands]
        if node.op == "select":
            condition = self._conditions.get(operands[0])
            if condition is None or condition.shape != values[0].shape:
                condition = self.builder.op("greater", x=values[0], y=0.0)
            if np.broadcast_shapes(operands[1].shape, operands[2].shape) != node.shape:
                # Apple's tools take the result's shape from the two choices alone.
                values[1] = self.builder.op("mul", x=values[0], y=values[1])
            return self.builder.op("select", cond=condition, a=values[1], b=values[2])
        if node.op == "to_int8":
            rounded = self.builder.op("quantize", input=values[0], scale=1.0, output_dtype="int8")
            return self.builder.op("dequantize", input=rounded, scale=1.0)
        extra = {"epsilon": 0.0} if node.op == "log" else {}
        value = self.builder.op(node.op, **dict(zip("xy", values)), **extra)
        if node.op in COMPARISONS:
            self._conditions[node] = value
            return self.builder.op("cast", x=value, dtype="fp16")
        return value

    def _reduce(self, node: Node, x: Node) -> Any:
        groups = self._group_alike(x.shape, [axis in node.attribute for axis in range(len(x.shape))])
        axes = [i for i, group in enumerate(groups) if group and group[0] in node.attribute]
        return self.builder.op(node.op, x=self._operand(x, groups), axes=axes, keep_dims=True)

    def softmax(self, node: Node, x: Node) -> Any:
        groups = self._group(x.shape, lambda _, j: j < len(x.shape) - 1)
        return self.builder.op("softmax", x=self._operand(x, groups), axis=-1)

    def matmul(self, node: Node, a: Node, b: Node) -> Any:
        batch = len(node.shape) - 2
        kinds = [(m > 1, n > 1) for m, n in zip(a.shape[:batch], b.shape)]
        # Two rows, so that the axis is kept whatever its size.
        groups = self._group_alike((*node.shape[:batch], 2, 2), [*kinds, "rows", "columns"])
        x, y = self._operand(a, groups), self._operand(b, groups)
        return self.builder.op("matmul", x=x, y=y, transpose_x=node.attribute[0], transpose_y=node.attribute[1])

    def transpose(self, node: Node, x: Node) -> Any:
        order = [axis for axis in node.attribute if x.shape[axis] > 1 or axis == len(x.shape) - 1]
        groups = self._group(x.shape, lambda i, j: order.index(j) == order.index(i) + 1)
        perm = sorted(range(len(groups)), key=lambda i: order.index(groups[i][0]) if groups[i] else -1)
        return self.builder.op("transpose", x=self._operand(x, groups), perm=perm)

    def slice(self, node: Node, x: Node) -> Any:
        groups = self._group(x.shape, lambda i, j: x.shape[i] == node.shape[i] and x.shape[j] == node.shape[j])
        begin = [node.attribute[group[0]] if group else 0 for group in groups]
        value, size = self._operand(x, groups), _merged(node.shape, groups)
        if begin[-1]:  # A vector: it goes on the channel axis (C12).
            value, begin, size = self.shaped(x, (1, x.size, 1, 1)), [0, begin[-1], 0, 0], (1, node.size, 1, 1)
        return self.builder.op("slice_by_size", x=value, begin=begin, size=size)

    def concat(self, node: Node, *parts: Node) -> Any:
        groups = self._group(node.shape, lambda i, j: True, first=[[0]])
        return self.builder.op("concat", values=[self._operand(x, groups) for x in parts], axis=1, interleave=False)


_RULES: dict[str, Callable[..., Any]] = {
    op: getattr(_Emitter, op) for op in ("concat", "matmul", "slice", "softmax", "transpose")
}
