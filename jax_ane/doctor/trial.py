"""A small program with its inputs, which goes to a device as it is: with no checker, no proof and no fallback."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from jax_ane.native import hardware, mil

_ROW_BYTES = 64  # C5
_DTYPES: dict[str, np.dtype] = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}

Op = Callable[..., mil.Value]
Build = Callable[..., list[mil.Value]]


@dataclasses.dataclass(frozen=True)
class Trial:
    text: str
    inputs: Sequence[np.ndarray]  # In binding order.
    weights: bytes = b""

    @classmethod
    def of(cls, inputs: Sequence[np.ndarray], build: Build, dialect: Literal["1.3", "1.0"] = "1.3") -> "Trial":
        """`build(op, *inputs)` returns the outputs, where `op` is `mil.Builder.op`."""
        builder = mil.Builder()
        names = {dtype: name for name, dtype in _DTYPES.items()}
        # Declared backwards, so that binding by declaration and binding by name differ (C8).
        backwards = list(enumerate(inputs))[::-1]
        values = [builder.input(f"in{i:02}", x.shape, names[x.dtype]) for i, x in backwards][::-1]
        for i, output in enumerate(build(builder.op, *values)):
            builder.output(f"out{i:02}", output)
        return cls(builder.text(dialect), inputs, builder.weights())

    def run(self, device: hardware.RawDevice, route: int = 0) -> list[np.ndarray]:
        """Returns the outputs. Raises RuntimeError if the device refuses."""
        ports = mil.parse(self.text).outputs
        blanks = [_padded(np.zeros(port.shape, _DTYPES[port.dtype])) for port in ports]
        surfaces = [_padded(x).tobytes() for x in self.inputs]
        results = device.run(route, self.text, self.weights, surfaces, [blank.nbytes for blank in blanks])
        return [
            np.frombuffer(result, blank.dtype).reshape(blank.shape)[..., : port.shape[-1]]
            for result, blank, port in zip(results, blanks, ports)
        ]


def product(op: Op, x: mil.Value, y: mil.Value, *, transpose_y: bool = False) -> mil.Value:
    return op("matmul", x=x, y=y, transpose_x=False, transpose_y=transpose_y)


def examples(found: np.ndarray, expected: np.ndarray, count: int = 3) -> str:
    """The elements that are furthest off."""
    with np.errstate(invalid="ignore"):
        distances = np.where(found == expected, 0, np.nan_to_num(abs(np.float64(found) - expected), nan=np.inf))
    worst = [i for i in np.argsort(-distances, axis=None, kind="stable")[:count] if distances.flat[i]]
    return ", ".join(f"[{i}] {found.flat[i]:.6g} for {expected.flat[i]:.6g}" for i in worst)


def _padded(x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (_ROW_BYTES // x.itemsize))])
