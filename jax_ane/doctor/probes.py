"""Small programs that settle, for one device, the constraints on which others' reports differ (docs/hardware.md).

They go to the device as they are, and several break the rules that the compiler keeps. NumPy gives the right answers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_ane import runtime
from jax_ane.doctor.report import Finding
from jax_ane.doctor.trial import Build, Op, Trial, examples, product
from jax_ane.native import mil

Reference = Callable[..., list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Probe:
    """A program and what it should compute.

    Attributes:
      reference: The same in NumPy.
      tolerance: The largest relative L2 error that counts as right.
    """

    name: str
    trial: Trial
    reference: Reference
    tolerance: float = 1e-2

    def judge(self, outputs: list[np.ndarray]) -> Finding:
        for i, (found, expected) in enumerate(zip(outputs, self.reference(*map(np.float64, self.trial.inputs)))):
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            if not error <= self.tolerance:
                return Finding(self.name, "wrong", f"output {i} is off by {error:.1e}: {examples(found, expected)}")
        return Finding(self.name, "ok")


def _probe(name: str, inputs: list[np.ndarray], build: Build, reference: Reference, tolerance: float = 1e-2) -> Probe:
    return Probe(name, Trial.of(inputs, build), reference, tolerance)


def _random(rows: int, columns: int, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    """Values from `scale` to twice that, so that sums do not cancel."""
    return (scale * np.random.default_rng(seed).uniform(1, 2, (1, 1, rows, columns))).astype(np.float16)


def _square(name: str, x: np.ndarray, **options: Any) -> Probe:
    return Probe(name, Trial.of([x], lambda op, x: [op("mul", x=x, y=x)], **options), lambda x: [x * x])


def _gram(name: str, x: np.ndarray) -> Probe:
    """A product with one input, so that its outcome does not depend on C8."""
    return _probe(
        name,
        [x],
        lambda op, x: [product(op, x, x, transpose_y=True)],
        lambda x: [x @ x.swapaxes(-1, -2)],
    )


def _concat(name: str, axis: int) -> Probe:
    return _probe(
        name,
        [_random(32, 32)],
        lambda op, x: [op("concat", values=[op("mul", x=x, y=x), op("add", x=x, y=x)], axis=axis, interleave=False)],
        lambda x: [np.concatenate([x * x, x + x], axis)],
    )


def simplest() -> Probe:
    """What no report disputes. Where it fails, the others say nothing."""
    return _square("one input and one output", _random(32, 32))


def disputed(on_engine: bool) -> list[Probe]:
    return [
        *_bindings_and_limits(),
        *_graphs(),
        *_attention(),
        *_wide_conv() * on_engine,
        *_without_precedent(),
    ]


def _bindings_and_limits() -> list[Probe]:
    x, y, gain, bias = _random(32, 32), _random(32, 32, 1, 3), _random(1, 32, 2), _random(1, 32, 3)

    def through_fp16(op: Op, x: mil.Value) -> list[mil.Value]:
        half = op("cast", x=x, dtype="fp16")
        return [op("cast", x=op("mul", x=half, y=half), dtype="fp32")]

    def subnormal_product(op: Op, x: mil.Value) -> list[mil.Value]:
        return [product(op, x, op("add", x=x, y=1024.0))]

    return [
        _probe("C1 float32 inputs and outputs", [x.astype(np.float32)], through_fp16, lambda x: [x * x]),
        _square("C3 a width of 32768", _random(1, 32768)),
        _square("C5 a width of 40, in padded rows", _random(7, 40)),
        _probe(
            "C7 surfaces of unequal size",
            [x, _random(32, 4096)],
            lambda op, x, y: [product(op, x, y)],
            lambda x, y: [x @ y],
        ),
        _probe("C8 two inputs, in sorted order", [x, y], lambda op, x, y: [op("sub", x=x, y=y)], lambda x, y: [x - y]),
        _probe(
            "C8 two outputs, in sorted order",
            [x],
            lambda op, x: [op("mul", x=x, y=x), op("add", x=x, y=5.0)],
            lambda x: [x * x, x + 5],
        ),
        _concat("C9 concat on axis 1", 1),
        _concat("C9 concat on the last axis", 3),
        _probe(
            "C12 values above 4094 in a slice of the last axis",
            [_random(32, 64, scale=5000)],
            lambda op, x: [op("slice_by_size", x=x, begin=[0, 0, 0, 32], size=[1, 1, 32, 32])],
            lambda x: [x[..., 32:]],
        ),
        _gram("C13 sums above 32768", _random(32, 32, scale=24)),
        _gram("C14 a contraction of 12", _random(32, 12)),
        _probe(
            "C16 two blobs in one file",
            [x],
            lambda op, x: [op("add", x=op("mul", x=x, y=gain), y=bias)],
            lambda x: [x * gain + bias],
        ),
        _probe(
            "C18 rsqrt after a reduction",
            [x],
            lambda op, x: [op("rsqrt", x=op("reduce_sum", x=x, axes=[2], keep_dims=True), epsilon=2.0**-14)],
            lambda x: [x.sum(2, keepdims=True) ** -0.5],
        ),
        _square("the 1.0 dialect", x, dialect="1.0"),
        _probe("subnormals in a product", [_random(32, 32, scale=2e-5)], subnormal_product, lambda x: [x @ (x + 1024)]),
        _probe(
            "ties that round away from zero",
            [np.full_like(x, 2048)],
            lambda op, x: [op("add", x=x, y=1.0)],
            lambda x: [x + 2],
            tolerance=0,
        ),
    ]


def _graphs() -> list[Probe]:
    x, y = _random(32, 32), _random(32, 32, 1)

    def read_output(op: Op, x: mil.Value) -> list[mil.Value]:
        square = op("mul", x=x, y=x)
        return [square, op("add", x=square, y=x)]

    def narrow_inside(op: Op, x: mil.Value) -> list[mil.Value]:
        narrow = product(op, x, op("slice_by_size", x=x, begin=[0] * 4, size=[1, 1, 8, 32]), transpose_y=True)
        return [op("mul", x=x, y=op("reduce_mean", x=narrow, axes=[3], keep_dims=True))]

    def two_products(op: Op, x: mil.Value, y: mil.Value) -> list[mil.Value]:
        shared = op("add", x=x, y=y)
        return [op("add", x=product(op, shared, x), y=product(op, shared, y))]

    return [
        _probe(
            "C23 tile",
            [x],
            lambda op, x: [op("tile", x=x, reps=[1, 4, 1, 1])],
            lambda x: [np.tile(x, (1, 4, 1, 1))],
        ),
        _probe("C24 an output that is also read", [x], read_output, lambda x: [x * x, x * x + x]),
        _square("C25 a width of 8", _random(32, 8)),
        _probe(
            "C25 an inner matrix of width 8",
            [x],
            narrow_inside,
            lambda x: [x * (x @ x[0, 0, :8].T).mean(3, keepdims=True)],
        ),
        _probe(
            "C26 a transposed input",
            [x],
            lambda op, x: [product(op, op("transpose", x=x, perm=[0, 1, 3, 2]), x)],
            lambda x: [x.swapaxes(2, 3) @ x],
        ),
        _probe("C26 two products of one value", [x, y], two_products, lambda x, y: [(x + y) @ (x + y)]),
    ]


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _attention() -> list[Probe]:
    def inputs(keys: int) -> list[np.ndarray]:
        return [_random(rows, 32, seed) - np.float16(1.5) for seed, rows in enumerate([32, keys, keys])]

    def whole(op: Op, q: mil.Value, k: mil.Value, v: mil.Value) -> list[mil.Value]:
        return [product(op, op("softmax", x=product(op, q, k, transpose_y=True), axis=-1), v)]

    def streamed(op: Op, q: mil.Value, k: mil.Value, v: mil.Value) -> list[mil.Value]:
        def chunk(start: int) -> tuple[mil.Value, mil.Value]:
            keys, values = (op("slice_by_size", x=x, begin=[0, 0, start, 0], size=[1, 1, 64, 32]) for x in (k, v))
            weights = op("exp", x=product(op, q, keys, transpose_y=True))
            return product(op, weights, values), op("reduce_sum", x=weights, axes=[3], keep_dims=True)

        total, weight = (op("add", x=first, y=second) for first, second in zip(chunk(0), chunk(64)))
        return [op("real_div", x=total, y=weight)]

    def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        return [_softmax(q @ k.swapaxes(2, 3)) @ v]

    def long_softmax(columns: int) -> Probe:
        name, x = f"C28 softmax over {columns} columns", _random(4, columns, scale=4)
        return _probe(name, [x], lambda op, x: [op("softmax", x=x, axis=-1)], lambda x: [_softmax(x)])

    return [
        _probe("C26 attention over chunks of keys", inputs(128), streamed, reference),
        # Its products are small enough for the accumulator to lose some.
        _probe("C27 attention over 512 keys", inputs(512), whole, reference, tolerance=3e-2),
        long_softmax(2048),
        long_softmax(16000),
    ]


def _wide_conv() -> list[Probe]:
    x, kernel = _random(32, 46), _random(1, 15, 1)
    weights, [offset] = runtime.pack_weights([kernel])
    blob = f'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({offset}))'
    header = simplest().trial.text.partition("func main")[0]
    text = f"""{header}func main<ios18>(tensor<fp16, [1, 1, 32, 46]> x) {{
        tensor<fp16, [1, 1, 1, 15]> w = const()[name = string("w"), val = tensor<fp16, [1, 1, 1, 15]>({blob})];
        tensor<fp16, [1, 1, 32, 32]> y = conv(x = x, weight = w, groups = int32(1), pad_type = string("valid"),
            strides = tensor<int32, [2]>([1, 1]), dilations = tensor<int32, [2]>([1, 1]),
            pad = tensor<int32, [4]>([0, 0, 0, 0]))[name = string("y")];
    }} -> (y);\n}}"""

    def reference(x: np.ndarray) -> list[np.ndarray]:
        return [np.lib.stride_tricks.sliding_window_view(x, 15, axis=3) @ kernel.ravel()]

    return [Probe("C29 a conv 15 wide", Trial(text, [x], weights), reference)]


def _without_precedent() -> list[Probe]:
    """Forms that nobody has been seen to run on the in-memory route."""
    x, many = _random(32, 32), [_random(1, 32, seed) for seed in range(40)]
    return [
        _probe(
            "select with a scalar branch",
            [x],
            lambda op, x: [op("select", cond=op("greater", x=x, y=1.5), a=x, b=-3.0)],
            lambda x: [np.where(x > 1.5, x, -3)],
        ),
        _probe("a constant numerator of 3", [x], lambda op, x: [op("real_div", x=3.0, y=x)], lambda x: [3 / x]),
        _probe(
            "mul broadcast along N",
            [x.reshape(4, 1, 8, 32)],
            lambda op, x: [op("mul", x=x, y=op("slice_by_size", x=x, begin=[0] * 4, size=[1, 1, 8, 32]))],
            lambda x: [x * x[:1]],
        ),
        _probe(
            "40 inputs",
            many,
            lambda op, *xs: [functools.reduce(lambda x, y: op("sub", x=y, y=x), xs)],
            lambda *xs: [functools.reduce(lambda x, y: y - x, xs)],
        ),
    ]
