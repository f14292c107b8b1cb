"""The types of the graph's tensors."""

import enum
import math
from typing import NamedTuple

Shape = tuple[int, ...]

MAX_RANK = 5  # C2


class DType(enum.Enum):
    """The engine stores every tensor in float16. The narrower types promise more about its elements."""

    F16 = "f16"
    BOOL = "bool"  # Zeros and ones.
    I8 = "i8"  # Integers from -128 to 127, which the engine multiplies faster.


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.value}[{','.join(map(str, self.shape))}]"


class IllTypedError(ValueError):
    """A graph that breaks the IR's rules. It is the compiler's fault, or that of a user's lowering rule."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise IllTypedError(otherwise)


def common_dtype(*types: Type) -> DType:
    """The narrowest type that holds the elements of them all."""
    dtypes = {x.dtype for x in types}
    return dtypes.pop() if len(dtypes) == 1 else DType.F16


def broadcast_shape(*types: Type) -> Shape:
    """Operands have the result's rank, with unit axes that broadcast, or no axes at all."""
    shapes = [x.shape for x in types if x.shape]
    result = tuple(map(max, zip(*shapes)))
    fits = all(len(shape) == len(result) and all(n in (1, m) for n, m in zip(shape, result)) for shape in shapes)
    require(fits, "the shapes do not broadcast")
    return result


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape turns into each other. Axes of size one are left out."""
    old_axes, new_axes = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    groups = []
    while old_axes and new_axes:
        a, b = [old_axes.pop(0)], [new_axes.pop(0)]
        while excess := math.prod(old[axis] for axis in a) - math.prod(new[axis] for axis in b):
            (b if excess > 0 else a).append((new_axes if excess > 0 else old_axes).pop(0))
        groups.append((a, b))
    return groups
