"""Cuts the attention of a long sequence into spans of queries, each with only the keys that it can see.

The compiler cuts attention into much smaller blocks. Spans only limit the size of one program, and of one mask.
"""

import math
from typing import NamedTuple

from jax_ane.models.config import Config

LONGEST_IN_ONE_KERNEL = 1536  # Tokens. In a longer sequence, each span is dispatched by itself.

_LONGEST_IN_HALVES = 2048  # Tokens. Fewer spans are faster, but beyond this their programs would be too large.
_QUERIES = 512  # In a span of a longer sequence.
_MOST_SHAPES = 8  # Each number of keys compiles its own programs, so that number is rounded up to one of so many.


class Span(NamedTuple):
    """A block of queries, and a range of keys that includes all those that they see."""

    queries: range
    keys: range


def queries_in_a_span(length: int) -> int:
    if length <= LONGEST_IN_ONE_KERNEL:
        return length
    return 32 * math.ceil(length / 64) if length <= _LONGEST_IN_HALVES else _QUERIES  # The engine pads rows to 32.


def spans(config: Config, length: int) -> list[Span]:
    block = queries_in_a_span(length)
    most_keys = min(length, block + (config.sliding_window or length) - 1)
    key_multiple = block * math.ceil(most_keys / block / _MOST_SHAPES)

    def span(start: int) -> Span:
        stop = min(start + block, length)
        key_count = min(key_multiple * math.ceil(min(stop, most_keys) / key_multiple), length)
        first_key = max(stop - key_count, 0)
        return Span(range(start, stop), range(first_key, first_key + key_count))

    return [span(start) for start in range(0, length, block)]
