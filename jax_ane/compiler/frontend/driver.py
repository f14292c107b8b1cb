"""Compiles a kernel for a chip."""

from functools import lru_cache

from jax_ane.compiler.backend.compile import Compiled, compile_graph
from jax_ane.compiler.frontend.dump import recorder
from jax_ane.compiler.frontend.kernel import Kernel
from jax_ane.compiler.frontend.lowering import lower
from jax_ane.native import mil


@lru_cache(maxsize=128)
def compile_kernel(kernel: Kernel, chip_name: str) -> Compiled:
    chip, record = mil.chip(chip_name), recorder(kernel.name)
    graph = lower(kernel.function, kernel.is_weight, kernel.num_outputs, chip.max_extent)
    record("lower.ir", graph)
    return compile_graph(graph, chip, record)
