"""Cuts causal attention into blocks of queries, each with only the keys that it can see."""

import math
from typing import NamedTuple

from jax_ane.models.config import Config

LONGEST_IN_ONE_KERNEL = 1024  # In a longer sequence each block is a call of its own, and keeps no tape.

_SHORT_BLOCK, _LONG_BLOCK = 256, 512
_MOST_SHAPES = 8  # Each number of keys needs programs of its own.


class Span(NamedTuple):
    queries: slice
    keys: slice

    @property
    def lead(self) -> int:
        """How many of the keys come before the first query."""
        return self.queries.start - self.keys.start


def spans(config: Config, length: int) -> list[Span]:
    block = _SHORT_BLOCK if length <= LONGEST_IN_ONE_KERNEL else _LONG_BLOCK
    reach = min(length, block + (config.sliding_window or length) - 1)
    stride = block * math.ceil(reach / block / _MOST_SHAPES)

    def span(start: int) -> Span:
        stop = min(start + block, length)
        count = min(stride * math.ceil(min(stop, reach) / stride), length)
        first = max(stop - count, 0)
        return Span(slice(start, stop), slice(first, first + count))

    return [span(start) for start in range(0, length, block)]
