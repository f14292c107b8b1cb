"""The parts of JAX that promise no compatibility, gathered in one place."""

from pathlib import Path
from typing import Any

import jax
from jax.core import ShapedArray, Tracer, eval_context
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir, partial_eval

__all__ = [
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "eval_context",
    "jaxprs_in_params",
    "mlir",
    "open_jaxpr",
    "partial_eval",
    "source_info_util",
    "vary_like",
]

# Source lines in our messages, and in JAX's, should be the user's.
for _internal in ("compiler", "_"):
    source_info_util.register_exclusion(str(Path(__file__).parent / _internal))


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Returns a jaxpr and its constants. Older versions of JAX have open and closed jaxprs, newer ones one class."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def vary_like(x: Any, aval: ShapedArray) -> Any:
    """Marks `x` as varying over the same `shard_map` axes as `aval`."""
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x
