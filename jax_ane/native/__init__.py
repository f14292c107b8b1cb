"""The one door to the extension: settings, the device and its counters."""

from jax_ane import _native as extension
from jax_ane._native import bridge, hardware, mil
from jax_ane.native.state import (
    Device,
    Stats,
    backoff_seconds,
    device,
    needs_restart,
    openblas_path,
    register,
    stats,
    system_root,
)

ROW_MULTIPLE = 32  # float16 elements in the 64 bytes to which a surface's rows are padded (C5).

__all__ = [
    "ROW_MULTIPLE",
    "Device",
    "Stats",
    "backoff_seconds",
    "bridge",
    "device",
    "extension",
    "hardware",
    "mil",
    "needs_restart",
    "openblas_path",
    "register",
    "stats",
    "system_root",
]
