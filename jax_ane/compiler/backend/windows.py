"""Where a tile lies in its dense host buffer."""

import math

from jax_ane.compiler.ir.graph import Part, UnsupportedError
from jax_ane.compiler.passes.pad import slot_shape
from jax_ane.native import mil, plan


def window(slot: int, part: Part, chip: mil.Chip) -> plan.Window:
    _, rows, columns = slot_shape(part.shape, chip)
    whole, origin, tile = (1, 1, 1, *part.whole), (0, 0, 0, *part.origin), (1, 1, 1, *part.shape)
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    last = len(tile) - 1
    first_row_axis = max(axis for axis in range(1, last) if math.prod(tile[axis:last]) == rows)
    # One stride serves the axes that merge into the channels, and one those of the rows. So only the first may be cut.
    for merged in (range(first_row_axis), range(first_row_axis, last)):
        long_axes = [axis for axis in merged if whole[axis] > 1]
        if any(tile[axis] != whole[axis] for axis in long_axes[1:]):
            raise UnsupportedError(f"\n  an array of shape {part.whole} has too long an axis among its leading ones")
    return plan.Window(
        slot=slot,
        offset=sum(start * stride for start, stride in zip(origin, strides)),
        channel_stride=strides[first_row_axis - 1],
        row_stride=strides[-2],
        rows=rows,
        columns=columns,
    )
