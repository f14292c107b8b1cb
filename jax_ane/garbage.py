"""Tunes Python's garbage collector, which by default takes a quarter of the time of tracing a deep model."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    earlier = gc.get_threshold()
    gc.set_threshold(earlier[0] and max(earlier[0], _OBJECTS_BETWEEN_COLLECTIONS))  # Zero turns it off.
    try:
        yield
    finally:
        gc.set_threshold(*earlier)
