"""Frozen matrices in 16, 8 or 4 bits, of which no float32 copy is kept.

At 16 bits the JAX array's memory is the surface that the device reads. At 8 or 4 bits the matrix is quantized, and each
call dequantizes it into a surface.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane import native
from jax_ane.compiler import jax_internals, packing
from jax_ane.native import extension

# A matrix whose largest magnitude lies outside this range would underflow or overflow in float16, and is left as it is.
_LEAST_PEAK, _LARGEST_PEAK = 2.0**-10, 2.0**14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CompressedArray:
    """Stands in for a float32 array in `x @ w`, `w[rows]` and the functions of `jax.numpy`. It is a pytree.

    A kernel that uses it reads `data` itself, so the float32 array is never formed.
    """

    data: jax.Array  # Float16 values, or the quantized blocks that `packing.pack` makes.
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})  # Whether `data` is, of a matrix.

    dtype = jnp.dtype(jnp.float32)

    @property
    def _is_packed(self) -> bool:
        return self.data.dtype == jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        shape = packing.unpacked_shape(self.data.shape) if self._is_packed else self.data.shape
        return shape[::-1] if self.is_transposed else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> jax.Array:
        return self.__jax_array__().T

    def astype(self, dtype: Any) -> jax.Array:
        return self.__jax_array__().astype(dtype)

    def reshape(self, *shape: Any) -> jax.Array:
        return self.__jax_array__().reshape(*shape)

    def __jax_array__(self) -> jax.Array:
        values = packing.unpack(self.data) if self._is_packed else self.data.astype(self.dtype)
        return values.T if self.is_transposed else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> jax.Array:
        """A lookup along the first axis converts only the rows that it selects."""
        is_lookup = not isinstance(index, tuple) and getattr(index, "dtype", None) != np.bool_
        if is_lookup and self.ndim > 1 and not self.is_transposed:
            return CompressedArray(self.data[index]).__jax_array__()
        return self.__jax_array__()[index]

    def __matmul__(self, x: Any) -> jax.Array:
        return self.__jax_array__() @ x

    def __rmatmul__(self, x: Any) -> jax.Array:
        return jnp.matmul(x, self.__jax_array__())


def quantized(codes: Any, scales: Any, offsets: Any, bits: int, *, transposed: bool = False) -> CompressedArray:
    """Makes a frozen matrix, like those of `resident`, from weights that are quantized already. Nothing is rounded.

    Args:
      codes: [M, N] integers from 0 to 2**bits - 1.
      scales: [M, groups]. Each row falls into equal groups of a multiple of 32 values, `scale * code + offset`.
      offsets: [M, groups].
      bits: 4 or 8.
      transposed: whether the matrix is the [N, M] transpose of those values.
    """
    codes, heads = np.asarray(codes), np.stack([scales, offsets], -1).astype(np.float32)
    if bits not in (4, 8) or codes.dtype.kind not in "iu" or codes.min() < 0 or codes.max() >= 2**bits:
        raise ValueError(f"quantized: bits must be 4 or 8, and the codes integers that fit them; got {bits!r} bits.")
    if codes.ndim != 2 or heads.shape[:-2] != codes.shape[:1] or codes.shape[1] % (32 * heads.shape[1]):
        raise ValueError(f"quantized: scales {heads.shape[:-1]} do not cut codes {codes.shape} into multiples of 32.")
    group = codes.shape[1] // heads.shape[1]
    block = math.gcd(group, packing.GROUP)  # A larger group becomes several blocks with the same head.
    codes, heads = codes.astype(np.uint8, copy=False).reshape(len(codes), -1, block), heads.repeat(group // block, 1)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return CompressedArray(packing.pack(jnp.asarray(codes), jnp.asarray(heads), bits), transposed)


def compress_leaf(leaf: Any, bits: int) -> Any:
    """Compresses a floating matrix or stack of matrices. Any other array is copied to a JAX array on the CPU."""
    if isinstance(leaf, jax_internals.Tracer):
        raise TypeError("resident: the weights are being traced. Call ane.resident outside jit, grad and vmap.")
    if not hasattr(leaf, "__array__") or isinstance(leaf, CompressedArray):
        return leaf
    values, cpu = np.asarray(leaf), jax.local_devices(backend="cpu")[0]
    if values.ndim >= 2 and values.size and jnp.issubdtype(values.dtype, jnp.floating):
        if bits == 16 or values.shape[-1] % packing.GROUP:
            halves, peak = _in_surface(values)
            if _fits_float16(peak):
                return CompressedArray(jax.device_put(halves, cpu, may_alias=True))
        else:
            with jax.default_device(cpu):
                (codes, heads), peak = _quantize_with_peak(values, bits)
                if _fits_float16(peak):
                    return CompressedArray(packing.pack(codes, heads, bits))
    return jax.device_put(np.array(values, getattr(leaf, "dtype", None), order="C"), cpu)


def _fits_float16(peak: Any) -> bool:
    return peak == 0 or _LEAST_PEAK <= peak <= _LARGEST_PEAK


@functools.partial(jax.jit, static_argnames="bits")
def _quantize_with_peak(w: jax.Array, bits: int) -> tuple[Any, jax.Array]:
    return packing.quantize(w, bits), jnp.abs(w).max().astype(jnp.float32)


def _in_surface(values: np.ndarray) -> tuple[np.ndarray, float]:
    """A float16 copy whose buffer is a surface, and the largest magnitude among the values."""
    native.register()
    matrix = values.reshape(-1, values.shape[-1])
    is_transposed = matrix.flags.f_contiguous  # As it is when it comes from a file of PyTorch's.
    dtype = matrix.dtype if matrix.dtype in (jnp.float16, jnp.bfloat16) else np.dtype(np.float32)
    stored = np.require(matrix.T if is_transposed else matrix, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    halves, peak = extension.in_surface(stored.view(f"u{dtype.itemsize}"), dtype.name, is_transposed)
    return halves.view(np.float16).reshape(values.shape), peak
