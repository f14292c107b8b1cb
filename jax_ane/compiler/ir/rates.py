"""The cost model: how long counted work takes on each chip. Every rate is other people's, and none is fitted.

docs/projection.md has the sources, says which figures are assumed, and compares the model with published runs.
"""

from typing import NamedTuple

from jax_ane.compiler.ir.work import Work

# Only an M6's are published, so every chip gets them.
_OPERATION_MS = 0.35e-3
_SWEPT_PER_MS, _JOINED_PER_MS, _ON_CHIP_BYTES_PER_MS = 61e6, 29e6, 243e6

# For each float16 in a surface, the host also reads or writes a float32.
_HOST_BYTES_PER_SURFACE_BYTE = 3


class Rates(NamedTuple):
    """One chip's: of its engine, and then of its CPU."""

    dispatch_ms: float
    engine_tflops: float
    surface_gb_per_second: float
    sgemm_tflops: float
    memory_gb_per_second: float

    def engine_parts_ms(self, work: Work) -> dict[str, float]:
        """The engine overlaps none of these. Intermediate tensors are assumed to stay on chip."""
        product_ms = (work.flop - work.thin_flop) / (1e9 * self.engine_tflops) + work.thin_bytes / _ON_CHIP_BYTES_PER_MS
        return {
            "dispatches": work.dispatches * self.dispatch_ms,
            "surfaces": work.surface_bytes / (1e6 * self.surface_gb_per_second),
            "products": product_ms + (work.operations - work.passes) * _OPERATION_MS,
            "passes": work.swept / _SWEPT_PER_MS + work.joined / _JOINED_PER_MS + work.passes * _OPERATION_MS,
        }

    def engine_ms(self, work: Work) -> float:
        return sum(self.engine_parts_ms(work).values())

    def sgemm_ms(self, flop: float) -> float:
        """Of float32 products on the CPU."""
        return flop / (1e9 * self.sgemm_tflops)

    def memory_ms(self, size_bytes: float) -> float:
        """Of whatever the CPU does at the speed of memory, given the bytes that it reads and writes."""
        return size_bytes / (1e6 * self.memory_gb_per_second)

    def staging_ms(self, surface_bytes: float) -> float:
        """Of the CPU's conversions into and out of surfaces."""
        return self.memory_ms(_HOST_BYTES_PER_SURFACE_BYTE * surface_bytes)


RATES = {
    "m1": Rates(0.21, 10.0, 51, 0.90, 60),
    "m2": Rates(0.10, 12.5, 56, 1.09, 80),
    "m3": Rates(0.10, 15.0, 62, 1.38, 90),
    "m4": Rates(0.095, 15.5, 67, 1.4, 100),
    "m5": Rates(0.10, 16.2, 145, 1.6, 130),
    "m6": Rates(0.16, 16.2, 150, 1.6, 130),
}
REFERENCE_CHIP = "m4"  # The one of which most is known.


def chip_with_rates(chip_name: str) -> str:
    """`portable`, and a chip too new to have figures, count as the reference chip."""
    return chip_name if chip_name in RATES else REFERENCE_CHIP


def rates_of(chip_name: str) -> Rates:
    return RATES[chip_with_rates(chip_name)]
