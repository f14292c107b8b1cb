"""A small program that uses every part of a request, and its check against the emulator."""

import contextlib
import struct

import numpy as np

# By name: NumPy loads these on first use, and threads that do so together can end in a RecursionError.
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal

from . import CHIP, driver

# Declared out of sorted order, with rows that need padding and a constant from the blob file.
MIL = """program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "3505.4.1"}})]
{
    func main<ios18>(tensor<fp16, [1, 2, 32, 40]> in01, tensor<fp16, [1, 2, 5, 32]> in00) {
        bool no = const()[name = string("no"), val = bool(false)];
        tensor<fp16, [1, 1, 1, 40]> gain = const()[name = string("gain"), val = tensor<fp16, [1, 1, 1, 40]>(
            BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 2, 5, 40]> out01 = matmul(x = in00, y = in01, transpose_x = no, transpose_y = no)[
            name = string("out01")];
        tensor<fp16, [1, 2, 5, 40]> out00 = mul(x = out01, y = gain)[name = string("out00")];
    } -> (out01, out00);
}
"""
INPUT_SHAPES = [(1, 2, 5, 32), (1, 2, 32, 40)]
OUTPUT_SHAPES = [(1, 2, 5, 40)] * 2
GAIN = np.linspace(1, 3, 40).astype(np.float16)


def load(device, gain=GAIN, route=0):
    blobs = struct.pack("<II56xIIQQ40x", 1, 2, 0xDEADBEEF, 1, gain.nbytes, 128) + gain.tobytes()
    return driver.Program(device, MIL, blobs, route)


def check(program, gain=GAIN, seed=0):
    """Requires the emulator's bits, and NumPy's values to within a few float16 roundings."""
    x, w = (default_rng(seed).normal(size=shape).astype(np.float16) for shape in INPUT_SHAPES)
    results = program([x, w], OUTPUT_SHAPES)
    assert_array_equal(results, load(driver.open_emulator(CHIP), gain)([x, w], OUTPUT_SHAPES))
    product = x.astype(np.float32) @ w.astype(np.float32)
    assert_allclose(results, [product * gain, product], rtol=2e-3, atol=1e-3)


@contextlib.contextmanager
def fails(step, *texts):
    """Requires a DeviceError of that step, whose message holds all of `texts`."""
    try:
        yield
    except driver.DeviceError as error:
        assert str(error).startswith(f"{step} (") and all(text in str(error) for text in texts), error
    else:
        raise AssertionError(f"no failure to {step}")
