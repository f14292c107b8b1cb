"""Tunes Python for tracing a deep model, which makes many small objects in deeply nested calls."""

import gc
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # By default the garbage collector takes a quarter of the time.
_STACK_SLOTS = 1 << 15


def run_tuned(function: Callable[[], Result]) -> Result:
    """Calls `function` with rarer garbage collections, and with room for a deep stack of Python frames."""
    earlier = gc.get_threshold()
    gc.set_threshold(earlier[0] and max(earlier[0], _OBJECTS_BETWEEN_COLLECTIONS))  # Zero turns it off.
    try:
        return function()
    finally:
        gc.set_threshold(*earlier)


# CPython keeps frames in blocks of 16 KiB, and maps and unmaps one each time a call crosses into it. That can take a
# fifth of the time. A huge frame gets a block of twice its size, and the frames above it fit into the rest.
run_tuned.__code__ = run_tuned.__code__.replace(co_stacksize=_STACK_SLOTS)
