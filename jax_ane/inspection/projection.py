"""A roofline projection of the engine's time. Nothing here was measured by us; docs/projection.md has the sources.

time = dispatches * floor + max(FLOP / throughput, bytes / bandwidth)
"""

import statistics
from typing import NamedTuple


class Work(NamedTuple):
    dispatches: float
    flop: float
    size_bytes: float  # Of all the surfaces that the programs read and write.


class _Chip(NamedTuple):
    floor_ms: float
    peak_tflops: float  # Of a deep chain of baked convolutions.
    gigabytes_per_second: float


# Where nobody has published a figure, it lies on the line between the nearest chips that have one.
_CHIPS = {
    "m1": _Chip(0.21, 12.0, 51),
    "m2": _Chip(0.10, 14.4, 74),
    "m3": _Chip(0.10, 16.8, 98),
    "m4": _Chip(0.095, 18.6, 121),
    "m5": _Chip(0.10, 19.4, 145),
}

# The one published breakdown: maderix/ANE's Qwen3-0.6B step on an M5 Max, 125.1 ms on the engine out of 320.
_QWEN = Work(280, 503.6e9, 2892e6)
_QWEN_ENGINE_MS, _QWEN_STEP_MS = 125.1, 320
_EFFICIENCY = _QWEN.flop / (
    _CHIPS["m5"].peak_tflops * 1e9 * (_QWEN_ENGINE_MS - _QWEN.dispatches * _CHIPS["m5"].floor_ms)
)


def engine_ms(work: Work, chip_name: str) -> float:
    chip = _CHIPS[chip_name]
    compute_ms, memory_ms = (
        work.flop / (_EFFICIENCY * chip.peak_tflops * 1e9),
        work.size_bytes / chip.gigabytes_per_second / 1e6,
    )
    return work.dispatches * chip.floor_ms + max(compute_ms, memory_ms)


def project(work: Work) -> dict[str, float]:
    return {chip: engine_ms(work, chip) for chip in _CHIPS}


def validation() -> dict[str, tuple[float, float]]:
    """Projected and published milliseconds, for runs that played no part in the calibration."""
    whole_step = _QWEN_STEP_MS / _QWEN_ENGINE_MS  # Only totals are published for two of them.
    convolutions = Work(1, 128 * 2 * 512 * 512 * 64 * 64, 2 * (128 * 512 * 512 + 2 * 512 * 64 * 64))
    return {
        "Stories110M step, M5 Max": (whole_step * engine_ms(Work(120, 95.4e9, 628e6), "m5"), 73.5),
        "Qwen3-0.6B step, M4": (whole_step * engine_ms(_QWEN, "m4"), 412),
        "masked attention, M3 Pro": (engine_ms(Work(1, 4 * 12 * 256 * 256 * 64, 8 * 12 * 256 * 64), "m3"), 0.300),
        "128 baked convolutions, M4": (engine_ms(convolutions, "m4"), 14.8),
        "128 baked convolutions, M3 Pro": (engine_ms(convolutions, "m3"), 16.2),
        "one baked convolution, M5": (engine_ms(Work(1, 2 * 256 * 256 * 64, 2 * 256 * (256 + 128)), "m5"), 0.07),
    }


def median_error() -> float:
    return statistics.median(abs(projected / published - 1) for projected, published in validation().values())
