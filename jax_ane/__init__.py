"""JAX training on Apple's Neural Engine."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "SurfaceArray",
    "device",
    "explain",
    "freeze",
    "kernel",
    "matmul",
    "models",
    "offload",
    "resident",
    "runtime",
    "schedule",
    "stats",
    "testing",
]

if TYPE_CHECKING:
    from jax_ane import models, runtime, testing
    from jax_ane._api import kernel, matmul, offload, schedule
    from jax_ane._explain import explain
    from jax_ane._freeze import freeze
    from jax_ane._resident import resident
    from jax_ane._runtime import device, stats
    from jax_ane._surface_array import SurfaceArray
else:
    # Names load on first use, so that `jax-ane --help` answers without importing JAX.
    _SUBMODULES = ("models", "runtime", "testing")
    _HOMES = {
        "SurfaceArray": "_surface_array",
        "device": "_runtime",
        "explain": "_explain",
        "freeze": "_freeze",
        "kernel": "_api",
        "offload": "_api",
        "schedule": "_api",
        "matmul": "_api",
        "resident": "_resident",
        "stats": "_runtime",
    }

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
