"""Compiles kernels for the device of this process."""

from collections.abc import Callable
from dataclasses import replace

from jax_ane import native
from jax_ane.compiler.autodiff.kernel import Kernel
from jax_ane.compiler.backend.compile import Compiled
from jax_ane.compiler.driver import compile_kernel
from jax_ane.compiler.placement.notices import FAULT, PlacementWarning, warn_once, why_it_fails


def compiled(kernel: Kernel) -> Compiled:
    """`is_returned` concerns only the checks, so kernels that differ in it share their programs."""
    return compile_kernel(replace(kernel, is_returned=False), native.device().chip)


def why_not_compiled(name: str, make_kernel: Callable[[], Kernel], consequence: str) -> str | None:
    """Tries to compile a kernel that `vmap` or `grad` has derived from a region of the function `name`.

    Returns None on success. Otherwise it returns the reason, and warns once that the region suffers the
    `consequence`, a phrase such as "goes to XLA under vmap".
    """
    reason = why_it_fails(name, lambda: compiled(make_kernel()))
    if reason and reason != FAULT:  # A fault of the compiler has had a warning of its own.
        warn_once(PlacementWarning(f"A part of {name!r} {consequence}, because {reason}."))
    return reason
