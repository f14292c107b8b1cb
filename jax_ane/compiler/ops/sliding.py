"""Windows that slide along an axis, from slices and concatenations.

A *tap* is one place in the window. Over all the window's positions it reads evenly spaced elements, which is one slice
once the axis is split by the stride. If the array is dilated, the positions fall into *phases* by the taps that meet
its elements, and no zero is ever multiplied.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax_ane.compiler.ops.layout import extend
from jax_ane.compiler.ops.tiling import round_up
from jax_ane.compiler.ops.view import View, concatenate

MAX_TAPS = 256  # Each is three operations in the program.


class Slide(NamedTuple):
    """A window of `window` taps at `positions` places, the first of which starts `before` the dilated array."""

    window: int
    positions: int
    stride: int = 1
    before: int = 0
    window_dilation: int = 1
    base_dilation: int = 1

    @property
    def phases(self) -> int:
        return min(self.positions, self.base_dilation // math.gcd(self.stride, self.base_dilation))

    @property
    def run(self) -> int:
        """The positions in each phase. The last ones may lie beyond the end."""
        return round_up(self.positions, self.phases) // self.phases

    @property
    def step(self) -> int:
        """The elements from one position of a phase to the next."""
        return self.stride // math.gcd(self.stride, self.base_dilation) if self.run > 1 else 1

    def starts(self, phase: int = 0) -> dict[int, int]:
        """For each tap that meets elements in this phase, the first of them. Those of the padding are negative."""
        places = (phase * self.stride + tap * self.window_dilation - self.before for tap in range(self.window))
        return {tap: at // self.base_dilation for tap, at in enumerate(places) if at % self.base_dilation == 0}

    @property
    def span(self) -> range:
        """The elements that any tap reads, in whole steps."""
        starts = [start for phase in range(self.phases) for start in self.starts(phase).values()] or [0]
        length = max(starts) + (self.run - 1) * self.step + 1 - min(starts)
        return range(min(starts), min(starts) + round_up(length, self.step))

    def exchanged(self) -> "Slide":
        """The same elements are read, with taps as positions and positions as taps."""
        return Slide(self.positions, self.window, self.window_dilation, self.before, self.stride, self.base_dilation)


def spanned(x: View, axis: int, slide: Slide) -> View:
    """The slide's span of `x`, with zeros around the elements."""
    return extend(x, axis, -slide.span.start, slide.span.stop - x.shape[axis], x.full(0))


def read(x: View, taps: Mapping[int, tuple[Slide, int]]) -> View:
    """What one tap reads. `taps` gives a slide and one of its starts for each axis along which `x` is spanned."""
    ranges = {}
    for axis, (slide, start) in taps.items():
        first, remainder = divmod(start - slide.span.start, slide.step)
        x = x.split(axis, slide.step).box({axis + 1: range(remainder, remainder + 1)}).merge(axis)
        ranges[axis] = range(first, first + slide.run)
    return x.box(ranges)


def interleave(parts: Sequence[View], axis: int, length: int) -> View:
    """Takes an element from each part in turn, until there are `length`."""
    if len(parts) == 1:
        return parts[0].slice(axis, 0, length)
    return concatenate([x.split(axis, 1) for x in parts], axis + 1).merge(axis).slice(axis, 0, length)


def in_pairs(join: Callable[[View, View], View], terms: Sequence[View]) -> View:
    """Joins the terms as a tree, which rounds less than a chain does."""
    half = len(terms) // 2
    return join(in_pairs(join, terms[:half]), in_pairs(join, terms[half:])) if half else terms[0]
