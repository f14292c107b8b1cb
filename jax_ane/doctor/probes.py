"""Small programs that settle, for one device, the constraints on which others' reports differ (docs/hardware.md).

They go to the device as they are, and several break the rules that the compiler keeps. NumPy gives the right answers.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jax_ane.native import hardware, mil

_ROW_BYTES = 64  # C5
_DTYPES: dict[str, np.dtype] = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}

Op = Callable[..., mil.Value]


@dataclasses.dataclass(frozen=True)
class Probe:
    """A program and what it should compute.

    Attributes:
      build: `build(op, *inputs)` returns the outputs, where `op` is `mil.Builder.op`.
      reference: The same in NumPy.
      tolerance: The largest relative L2 error that counts as right.
    """

    name: str
    inputs: list[np.ndarray]
    build: Callable[..., list[mil.Value]]
    reference: Callable[..., list[np.ndarray]]
    dialect: Literal["1.3", "1.0"] = "1.3"
    tolerance: float = 1e-2

    def error_on(self, device: hardware.RawDevice, route: int) -> float:
        """Returns the largest relative L2 error of any output. Raises RuntimeError if the device refuses."""
        builder = mil.Builder()
        names = {dtype: name for name, dtype in _DTYPES.items()}
        # Declared backwards, so that binding by declaration and binding by name differ (C8).
        backwards = list(enumerate(self.inputs))[::-1]
        values = [builder.input(f"in{i:02}", x.shape, names[x.dtype]) for i, x in backwards][::-1]
        outputs = self.build(builder.op, *values)
        for i, output in enumerate(outputs):
            builder.output(f"out{i:02}", output)

        blanks = [_padded(np.zeros(output.shape, _DTYPES[output.dtype])) for output in outputs]
        surfaces = [_padded(x).tobytes() for x in self.inputs]
        results = device.run(route, builder.text(self.dialect), builder.weights(), surfaces, [b.nbytes for b in blanks])
        errors = []
        for result, blank, expected in zip(results, blanks, self.reference(*map(np.float64, self.inputs))):
            found = np.frombuffer(result, blank.dtype).reshape(blank.shape)[..., : expected.shape[-1]]
            errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        return float(max(errors)) if np.all(np.isfinite(errors)) else math.inf


def _padded(x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (_ROW_BYTES // x.itemsize))])


def _random(rows: int, columns: int, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    """Values from `scale` to twice that, so that sums do not cancel."""
    return (scale * np.random.default_rng(seed).uniform(1, 2, (1, 1, rows, columns))).astype(np.float16)


def _square(name: str, x: np.ndarray, **options: Any) -> Probe:
    return Probe(name, [x], lambda op, x: [op("mul", x=x, y=x)], lambda x: [x * x], **options)


def _gram(name: str, x: np.ndarray) -> Probe:
    """A product with one input, so that its outcome does not depend on C8."""
    return Probe(
        name,
        [x],
        lambda op, x: [op("matmul", x=x, y=x, transpose_x=False, transpose_y=True)],
        lambda x: [x @ x.swapaxes(-1, -2)],
    )


def _concat(name: str, axis: int) -> Probe:
    return Probe(
        name,
        [_random(32, 32)],
        lambda op, x: [op("concat", values=[op("mul", x=x, y=x), op("add", x=x, y=x)], axis=axis, interleave=False)],
        lambda x: [np.concatenate([x * x, x + x], axis)],
    )


def simplest() -> Probe:
    """What no report disputes. Where it fails, the others say nothing."""
    return _square("one input and one output", _random(32, 32))


def disputed() -> list[Probe]:
    x, y, gain, bias = _random(32, 32), _random(32, 32, 1, 3), _random(1, 32, 2), _random(1, 32, 3)

    def through_fp16(op: Op, x: mil.Value) -> list[mil.Value]:
        half = op("cast", x=x, dtype="fp16")
        return [op("cast", x=op("mul", x=half, y=half), dtype="fp32")]

    def product(op: Op, x: mil.Value, y: mil.Value) -> list[mil.Value]:
        return [op("matmul", x=x, y=y, transpose_x=False, transpose_y=False)]

    def subnormal_product(op: Op, x: mil.Value) -> list[mil.Value]:
        return product(op, x, op("add", x=x, y=1024.0))

    return [
        Probe("C1 float32 inputs and outputs", [x.astype(np.float32)], through_fp16, lambda x: [x * x]),
        _square("C3 a width of 32768", _random(1, 32768)),
        _square("C5 a width of 40, in padded rows", _random(7, 40)),
        Probe("C7 surfaces of unequal size", [x, _random(32, 4096)], product, lambda x, y: [x @ y]),
        Probe("C8 two inputs, in sorted order", [x, y], lambda op, x, y: [op("sub", x=x, y=y)], lambda x, y: [x - y]),
        Probe(
            "C8 two outputs, in sorted order",
            [x],
            lambda op, x: [op("mul", x=x, y=x), op("add", x=x, y=5.0)],
            lambda x: [x * x, x + 5],
        ),
        _concat("C9 concat on axis 1", 1),
        _concat("C9 concat on the last axis", 3),
        Probe(
            "C12 values above 4094 in a slice of the last axis",
            [_random(32, 64, scale=5000)],
            lambda op, x: [op("slice_by_size", x=x, begin=[0, 0, 0, 32], size=[1, 1, 32, 32])],
            lambda x: [x[..., 32:]],
        ),
        _gram("C13 sums above 32768", _random(32, 32, scale=24)),
        _gram("C14 a contraction of 12", _random(32, 12)),
        Probe(
            "C16 two blobs in one file",
            [x],
            lambda op, x: [op("add", x=op("mul", x=x, y=gain), y=bias)],
            lambda x: [x * gain + bias],
        ),
        Probe(
            "C18 rsqrt after a reduction",
            [x],
            lambda op, x: [op("rsqrt", x=op("reduce_sum", x=x, axes=[2], keep_dims=True), epsilon=2.0**-14)],
            lambda x: [x.sum(2, keepdims=True) ** -0.5],
        ),
        _square("the 1.0 dialect", x, dialect="1.0"),
        Probe("subnormals in a product", [_random(32, 32, scale=2e-5)], subnormal_product, lambda x: [x @ (x + 1024)]),
        Probe(
            "ties that round away from zero",
            [np.full_like(x, 2048)],
            lambda op, x: [op("add", x=x, y=1.0)],
            lambda x: [x + 2],
            tolerance=0,
        ),
    ]
